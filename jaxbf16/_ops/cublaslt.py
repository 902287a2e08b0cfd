"""Recasts any blockwise FP8 product as one that cuBLASLt takes, and makes the custom call.

Every step is exact, and does nothing to a product that cuBLASLt takes as it is.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf16._ops.checks import E4M3, E5M2
from jaxbf16._ops.epilogue import Epilogue
from jaxbf16._ops.quantized import (
    BLOCK,
    COLUMN,
    COLUMN_MAJOR,
    ROW,
    ROW_MAJOR,
    TILE,
    Quantized,
    blocking_code,
    scales_shape,
    spread,
)

M_MULTIPLE, N_MULTIPLE, K_MULTIPLE = 4, 8, 16
WORKSPACE_BYTES = 4 << 20


def fp8_gemm(a: Quantized, b: Quantized, epilogue: Epilogue, sm_count: int | None) -> jax.Array:
    """`epilogue(a @ b.mT)`, for operands of one rank whose batch axes broadcast."""
    a, b = _with_one_batch_shape(a), _with_one_batch_shape(b)
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, n = a.shape[-2], b.shape[-2]

    # A batch axis that only one operand has adds to its rows, so that it costs no further GEMM.
    only_a = [i for i, size in enumerate(batch) if b.shape[i] != size]
    only_b = [i for i, size in enumerate(batch) if a.shape[i] != size]
    shared = [i for i in range(len(batch)) if i not in only_a + only_b]
    a, b = _stack(a, shared, only_a), _stack(b, shared, only_b)
    shape = (*batch, m, n)
    order = [*shared, *only_a, len(batch), *only_b, len(batch) + 1]

    def product(fused: Epilogue) -> jax.Array:
        stacked = _call(*_accepted_pairing(a, b), fused, sm_count)
        return stacked.reshape([shape[i] for i in order]).transpose(np.argsort(order))

    if not _can_fuse(epilogue, shape):
        return epilogue(product(Epilogue(jnp.dtype(jnp.float32))))
    bias, accumulate = epilogue.bias, epilogue.accumulate
    if bias is not None:
        bias = jnp.tile(bias.reshape(n), b.shape[1] // n)
    if accumulate is not None:
        accumulate = accumulate.transpose(order).reshape(*a.shape[:2], b.shape[1])
    return product(epilogue._replace(bias=bias, accumulate=accumulate))


def _can_fuse(epilogue: Epilogue, shape: tuple[int, ...]) -> bool:
    """cuBLASLt takes one bias for the whole batch, in one dtype. A cast would round it."""
    bias, accumulate = epilogue.bias, epilogue.accumulate
    bias_dtype = jnp.float16 if epilogue.dtype == jnp.float16 else jnp.bfloat16
    bias_fits = bias is None or (bias.dtype == bias_dtype and bias.size == shape[-1])
    return bias_fits and (accumulate is None or accumulate.shape == shape)


def _with_one_batch_shape(q: Quantized) -> Quantized:
    """`vmap` can map the values without the scales, or the reverse."""
    batch = jnp.broadcast_shapes(q.values.shape[:-2], q.scales.shape[:-2])
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, *x.shape[-2:])), q)


def _in_row_blocks(q: Quantized) -> Quantized:
    if q.block == ROW:
        return q
    return Quantized(q.values, spread(q.scales, COLUMN, scales_shape(q.shape, ROW)), ROW)


def _stack(q: Quantized, shared: Sequence[int], own: Sequence[int]) -> Quantized:
    """Gives `[matrices, rows, K]`, with the `own` batch axes among the rows."""
    if own and q.shape[-2] % BLOCK:
        q = _in_row_blocks(q)  # A tile must not span two matrices.
    matrices = math.prod(q.shape[i] for i in shared)
    in_front = range(len(shared))
    return jax.tree.map(
        lambda x: jnp.moveaxis(x, shared, in_front).reshape(matrices, -1, x.shape[-1]), q
    )


def _pad_to(x: jax.Array, *multiples: int) -> jax.Array:
    edges = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, edges) if any(after for _, after in edges) else x


def _padded(q: Quantized, rows: int, columns: int) -> Quantized:
    """Pads with zeros to multiples that divide 128, which adds no tile."""
    scales = _pad_to(q.scales, 1, rows if q.block == ROW else 1, 1)
    return Quantized(_pad_to(q.values, 1, rows, columns), scales, q.block)


def _accepted_pairing(a: Quantized, b: Quantized) -> tuple[Quantized, Quantized]:
    """cuBLASLt refuses two operands in tiles, and two in e5m2."""
    if a.block == b.block == TILE:
        a = _in_row_blocks(a)
    if not a.values.dtype == b.values.dtype == E5M2:
        return a, b

    # e4m3 holds half of e5m2's exponents, so a = large + small, and a @ b.mT takes twice the K.
    a, b = _padded(a, 1, BLOCK), _padded(b, 1, BLOCK)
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
    a, b = _padded(a, M_MULTIPLE, K_MULTIPLE), _padded(b, N_MULTIPLE, K_MULTIPLE)
    operands = [a.values, a.scales, b.values, b.scales]
    layouts: list[tuple[int, ...]] = []
    for q in (a, b):
        layouts += [ROW_MAJOR, COLUMN_MAJOR if q.block == ROW else ROW_MAJOR]
    if epilogue.bias is not None:
        operands.append(_pad_to(epilogue.bias, N_MULTIPLE))
        layouts.append((0,))
    aliases = {}
    if epilogue.accumulate is not None:
        aliases[len(operands)] = 0
        operands.append(_pad_to(epilogue.accumulate, 1, M_MULTIPLE, N_MULTIPLE))
        layouts.append(ROW_MAJOR)

    results = [
        jax.ShapeDtypeStruct((*a.shape[:2], b.shape[1]), epilogue.dtype),
        jax.ShapeDtypeStruct((_workspace_bytes(a, b),), jnp.uint8),
    ]
    out, _ = jax.ffi.ffi_call(
        "jaxbf16_fp8_gemm", results, input_layouts=layouts, input_output_aliases=aliases
    )(
        *operands,
        a_blocking=blocking_code(a.block),
        b_blocking=blocking_code(b.block),
        has_bias=epilogue.bias is not None,
        accumulates=epilogue.accumulate is not None,
        gelu=epilogue.gelu,
        sm_count=np.int64(sm_count or 0),
    )
    return out[:, :m, :n]
