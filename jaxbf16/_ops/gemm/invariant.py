"""The FP8 product in plain JAX, with bits that do not depend on its shape.

XLA adds a dot's terms in an order that suits the shape. No order can change a sum that is exact, so
the values are cut into digits whose dots are exact in float32. A loop adds those in a fixed order.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.dtypes import F32, DType
from jaxbf16._core.quantized import BLOCK, Quantized, in_row_blocks

# CHUNK products of two digits of DIGIT_BITS add up to less than 2^24, and so are exact in float32.
CHUNK, DIGIT_BITS = 64, 9

Chunk = tuple[jax.Array, jax.Array]  # Values [..., rows, CHUNK], and scales [..., rows, 1].


def invariant_product(a: Quantized, b: Quantized, dtype: DType) -> jax.Array:
    """`a[..., M, K] @ b[..., N, K].mT`, for operands of one rank that broadcast."""

    def add_chunk(total: jax.Array, chunks: tuple[Chunk, Chunk]) -> tuple[jax.Array, None]:
        (of_a, a_scales), (of_b, b_scales) = chunks
        dots = jnp.einsum(
            "i...mk,j...nk->ij...mn", _digits(of_a), _digits(of_b), precision=lax.Precision.HIGHEST
        )
        unscaled = functools.reduce(jnp.add, lax.collapse(dots, 0, 2))
        return total + unscaled * (a_scales * b_scales.mT), None

    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in jax.tree.leaves((a, b))))
    zeros = jnp.zeros((*batch, a.shape[-2], b.shape[-2]), F32)
    total, _ = lax.scan(add_chunk, zeros, (_in_chunks(a), _in_chunks(b)))
    # XLA could skip this rounding in one program and not in another.
    return lax.optimization_barrier(total.astype(dtype))


def _in_chunks(q: Quantized) -> Chunk:
    """Cuts the contracted axis into chunks, which it stacks along a new first axis."""
    scales = jnp.repeat(in_row_blocks(q).scales, BLOCK // CHUNK, axis=-1)
    *rows, k = q.values.shape
    values = jnp.pad(q.values, [(0, 0)] * len(rows) + [(0, -k % BLOCK)])
    values = values.reshape(*rows, scales.shape[-1], CHUNK)
    return jnp.moveaxis(values, -2, 0), jnp.moveaxis(scales, -1, 0)[..., None]


def _digits(values: jax.Array) -> jax.Array:
    """A stack that adds up to the values. Each entry is small integers times one power of two."""
    info, wide = jnp.finfo(values.dtype), values.astype(F32)
    least = float(info.smallest_subnormal)
    count = math.ceil(math.log2(float(info.max) / least) / DIGIT_BITS)
    units = [least * 2.0 ** (DIGIT_BITS * i) for i in range(count + 1)]
    truncated = jnp.stack([jnp.trunc(wide / unit) * unit for unit in units])
    return truncated[:-1] - truncated[1:]
