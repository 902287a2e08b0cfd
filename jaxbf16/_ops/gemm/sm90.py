"""The "cuda" back end of the FP8 GEMMs: our own kernel, in xla_ffi/kernels/sm90_gemm."""

import dataclasses

import jax

from jaxbf16._core.dtypes import F32, FLOATS, DType
from jaxbf16._core.quantized import COLUMN_MAJOR, ROW_MAJOR, Quantized
from jaxbf16._core.symbolic import is_symbolic
from jaxbf16._ops.gemm.problem import K_MULTIPLE, Problem, custom_call, pad_to, padded
from jaxbf16._ops.quantize import Quantize

LONGEST_AXIS = 2**31 - 1025  # The kernel counts in 32 bits, to the end of its last tile.


def gemm(stacked: Problem) -> jax.Array:
    check_sizes("fp8_gemm", stacked.a.shape, stacked.b.shape)
    bias = stacked.epilogue.bias
    if bias is not None and bias.dtype not in FLOATS:
        epilogue = dataclasses.replace(stacked.epilogue, bias=bias.astype(F32))
        stacked = dataclasses.replace(stacked, epilogue=epilogue)
    return custom_call(_target("cuda", stacked.batch_invariant), stacked)


def quantize_and_multiply(
    quantizer: Quantize, x: jax.Array, b: Quantized, dtype: DType, batch_invariant: bool
) -> jax.Array:
    """`x[G, M, K]` in 1x128 blocks times `b[G, N, K].mT` in tiles, as one custom call."""
    check_sizes("fp8_gemm", x.shape, b.shape)
    x, b = pad_to(x, 1, 1, K_MULTIPLE), padded(b, 1, K_MULTIPLE)
    out = jax.ShapeDtypeStruct((*x.shape[:2], b.shape[1]), dtype)
    scratch = [jax.ShapeDtypeStruct(*result) for result in quantizer.results(x)]
    return jax.ffi.ffi_call(
        _target("quantizing", batch_invariant),
        [out, *scratch],
        output_layouts=[ROW_MAJOR, ROW_MAJOR, COLUMN_MAJOR],
    )(x, b.values, b.scales, power_of_two=quantizer.power_of_two)[0]


def _target(kind: str, batch_invariant: bool) -> str:
    """A new attribute on the old targets would break the programs that have been exported."""
    return f"jaxbf16_fp8_gemm_{kind}" + ("_invariant" if batch_invariant else "")


def check_sizes(op: str, a: tuple[int, ...], b: tuple[int, ...]) -> None:
    if any(size > LONGEST_AXIS for size in (*a, *b) if not is_symbolic(size)):
        raise ValueError(
            f"{op}: with batch axes folded into rows, no axis may be over {LONGEST_AXIS}, got "
            f"a of shape {a} and b of shape {b}; multiply them in pieces"
        )
