"""The "cublaslt" back end of the FP8 GEMMs: recasts a stacked problem as one that cuBLASLt takes.

Every step is exact, and does nothing to a product that cuBLASLt takes as it is.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxbf16._core.dtypes import E4M3, E5M2, F32
from jaxbf16._core.quantized import BLOCK, TILE, Quantized, in_row_blocks
from jaxbf16._ops.gemm.problem import K_MULTIPLE, Epilogue, Problem, custom_call, pad_to, padded

M_MULTIPLE, N_MULTIPLE = 4, 8
WORKSPACE_BYTES = 4 << 20


def gemm(stacked: Problem) -> jax.Array:
    if not _rounds_once(stacked.epilogue):
        return stacked.epilogue(gemm(dataclasses.replace(stacked, epilogue=Epilogue(F32))))
    return _call(*_accepted_pairing(stacked.a, stacked.b), stacked.epilogue, stacked.sm_count)


def takes_as_it_is(stacked: Problem) -> bool:
    """Whether the product is one launch, with no pass over an operand or the result around it."""
    a, b = stacked.a, stacked.b
    (matrices, m, _), n = a.shape, b.shape[1]
    paired = not (a.block == b.block == TILE or a.values.dtype == b.values.dtype == E5M2)
    aligned = m % M_MULTIPLE == n % N_MULTIPLE == 0
    return matrices == 1 and paired and aligned and _rounds_once(stacked.epilogue)


def _rounds_once(epilogue: Epilogue) -> bool:
    """Whether cuBLASLt's own epilogue would round only the final result.

    It rounds the product to 16 bits before it adds an accumulator of that dtype. And it takes a
    bias in one dtype only, to which a cast would round it.
    """
    if epilogue.accumulate is not None and epilogue.dtype != F32:
        return False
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
        epilogue = dataclasses.replace(epilogue, bias=pad_to(epilogue.bias, N_MULTIPLE))
    if epilogue.accumulate is not None:
        accumulate = pad_to(epilogue.accumulate, 1, M_MULTIPLE, N_MULTIPLE)
        epilogue = dataclasses.replace(epilogue, accumulate=accumulate)
    workspace = jax.ShapeDtypeStruct((_workspace_bytes(a, b),), jnp.uint8)
    result = custom_call("jaxbf16_fp8_gemm", Problem(a, b, epilogue, sm_count), [workspace])
    return result[:, :m, :n]
