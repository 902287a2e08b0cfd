"""The "cublaslt" back end of `fp8_gemm`: recasts a stacked product as one that cuBLASLt takes.

Every step is exact, and does nothing to a product that cuBLASLt takes as it is.
"""

import math

import jax
import jax.numpy as jnp

from jaxbf16._ops.checks import E4M3, E5M2
from jaxbf16._ops.epilogue import Epilogue
from jaxbf16._ops.gemm_call import K_MULTIPLE, call, pad_to, padded
from jaxbf16._ops.quantized import BLOCK, TILE, Quantized, in_row_blocks

M_MULTIPLE, N_MULTIPLE = 4, 8
WORKSPACE_BYTES = 4 << 20


def fp8_gemm(a: Quantized, b: Quantized, epilogue: Epilogue, sm_count: int | None) -> jax.Array:
    if not _takes_bias(epilogue):
        return epilogue(fp8_gemm(a, b, Epilogue(jnp.dtype(jnp.float32)), sm_count))
    return _call(*_accepted_pairing(a, b), epilogue, sm_count)


def takes_as_it_is(a: Quantized, b: Quantized, epilogue: Epilogue) -> bool:
    """Whether the product is one GEMM, with no pass over an operand or the result around it."""
    (matrices, m, _), n = a.shape, b.shape[1]
    paired = not (a.block == b.block == TILE or a.values.dtype == b.values.dtype == E5M2)
    aligned = m % M_MULTIPLE == n % N_MULTIPLE == 0
    return matrices == 1 and paired and aligned and _takes_bias(epilogue)


def _takes_bias(epilogue: Epilogue) -> bool:
    """cuBLASLt takes it in one dtype, and a cast would round it."""
    dtype = jnp.float16 if epilogue.dtype == jnp.float16 else jnp.bfloat16
    return epilogue.bias is None or epilogue.bias.dtype == dtype


def _accepted_pairing(a: Quantized, b: Quantized) -> tuple[Quantized, Quantized]:
    """cuBLASLt refuses two operands in tiles, and two in e5m2."""
    if a.block == b.block == TILE:
        a = in_row_blocks(a)
    if not a.values.dtype == b.values.dtype == E5M2:
        return a, b

    # e4m3 holds half of e5m2's exponents, so a = large + small, and a @ b.mT takes twice the K.
    a, b = padded(a, 1, BLOCK), padded(b, 1, BLOCK)
    values = a.values.astype(jnp.float32)
    small = jnp.abs(values) < 1
    parts = [(jnp.where(small, 0, values), 2.0**7), (jnp.where(small, values, 0), 2.0**-8)]
    halves = [Quantized((x / by).astype(E4M3), a.scales * by, a.block) for x, by in parts]

    def along_k(*arrays: jax.Array) -> jax.Array:
        return jnp.concatenate(arrays, axis=-1)

    return jax.tree.map(along_k, *halves), jax.tree.map(along_k, b, b)


def _workspace_bytes(*operands: Quantized) -> int:
    """The handler pads each row of 128x128 scales to whole vectors, at the workspace's front."""
    scales = [q.scales for q in operands if q.block == TILE and q.scales.shape[-1] % 4]
    return WORKSPACE_BYTES + sum(4 * math.prod(x.shape[:-1]) * (x.shape[-1] + 3) for x in scales)


def _call(a: Quantized, b: Quantized, epilogue: Epilogue, sm_count: int | None) -> jax.Array:
    m, n = a.shape[1], b.shape[1]
    a, b = padded(a, M_MULTIPLE, K_MULTIPLE), padded(b, N_MULTIPLE, K_MULTIPLE)
    if epilogue.bias is not None:
        epilogue = epilogue._replace(bias=pad_to(epilogue.bias, N_MULTIPLE))
    if epilogue.accumulate is not None:
        accumulate = pad_to(epilogue.accumulate, 1, M_MULTIPLE, N_MULTIPLE)
        epilogue = epilogue._replace(accumulate=accumulate)
    workspace = jax.ShapeDtypeStruct((_workspace_bytes(a, b),), jnp.uint8)
    return call("jaxbf16_fp8_gemm", a, b, epilogue, sm_count, [workspace])[:, :m, :n]
