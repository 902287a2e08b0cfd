"""The "cuda" back end of `fp8_gemm`: our own kernel, and where it is the faster."""

import math

import jax
import jax.numpy as jnp

from jaxbf16._ops import cublaslt
from jaxbf16._ops.checks import F32, FLOATS, DType
from jaxbf16._ops.epilogue import Epilogue
from jaxbf16._ops.gemm_call import K_MULTIPLE, call, pad_to, padded
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.quantized import BLOCK, COLUMN_MAJOR, ROW, ROW_MAJOR, TILE, Quantized

FEW_ROWS = 128  # Up to here, a product costs about as much as reading b.
LONG_K = 4096  # From here, adding to the result costs little beside the product.
LONGEST_AXIS = 2**31 - 1025  # The kernel counts in 32 bits, to the end of its last tile.
WAVE = 132  # The multiprocessors of an H100.


def fp8_gemm(a: Quantized, b: Quantized, epilogue: Epilogue, sm_count: int | None) -> jax.Array:
    check_sizes("fp8_gemm", a.shape, b.shape)
    if epilogue.bias is not None and epilogue.bias.dtype not in FLOATS:
        epilogue = epilogue._replace(bias=epilogue.bias.astype(jnp.float32))
    return call("jaxbf16_fp8_gemm_cuda", a, b, epilogue, sm_count)


def quantize_and_multiply(
    quantizer: Quantize, x: jax.Array, b: Quantized, dtype: DType
) -> jax.Array:
    """`x[G, M, K]` in 1x128 blocks times `b[G, N, K].mT` in tiles, as one custom call."""
    check_sizes("fp8_gemm", x.shape, b.shape)
    x, b = pad_to(x, 1, 1, K_MULTIPLE), padded(b, 1, K_MULTIPLE)
    out = jax.ShapeDtypeStruct((*x.shape[:2], b.shape[1]), dtype)
    scratch = [jax.ShapeDtypeStruct(*result) for result in quantizer.results(x)]
    return jax.ffi.ffi_call(
        "jaxbf16_fp8_gemm_quantizing",
        [out, *scratch],
        output_layouts=[ROW_MAJOR, ROW_MAJOR, COLUMN_MAJOR],
    )(x, b.values, b.scales, power_of_two=quantizer.power_of_two)[0]


def check_sizes(op: str, a: tuple[int, ...], b: tuple[int, ...]) -> None:
    if max(*a, *b) > LONGEST_AXIS:
        raise ValueError(
            f"{op}: with batch axes folded into rows, no axis may be over {LONGEST_AXIS}, got "
            f"a of shape {a} and b of shape {b}; multiply them in pieces"
        )


def is_faster(a: Quantized, b: Quantized, epilogue: Epilogue) -> bool:
    """Than cuBLASLt. This is the rule of "auto", which docs/gemm.md sets out."""
    if not cublaslt.takes_as_it_is(a, b, epilogue):
        return True
    m, n = a.shape[1], b.shape[1]
    waves = math.ceil(m / BLOCK) * math.ceil(n / BLOCK) / WAVE
    if min(m, n) <= FEW_ROWS and TILE in (a.block, b.block):
        return True
    if a.block == b.block == ROW:
        adds_well = epilogue.accumulate is None or (epilogue.dtype == F32 and a.shape[2] >= LONG_K)
        return waves > 1 and adds_well and epilogue.bias is None and not epilogue.gelu
    if epilogue.accumulate is not None:
        return False
    if epilogue.bias is not None or epilogue.gelu:
        return waves <= 0.5
    # Where its 128x128 tiles nearly fill one wave or two, cuBLASLt starts and ends sooner.
    return not (0.5 < waves <= 1 or 1.5 < waves <= 2)
