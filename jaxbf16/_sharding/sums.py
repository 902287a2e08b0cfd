"""Sums and gathers across devices, for use where nothing is differentiated.

A safe sum sends each part in its own dtype to the device that owns that piece of the result. That
device adds in float32 and rounds once. It moves as many bytes as a ring's reduction would.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxbf16._core.dtypes import is_narrow
from jaxbf16._core.symbolic import check_not_symbolic
from jaxbf16._sharding.specs import MeshAxes, Spec, mapped_count, varying_axes

To = Literal["varying", "invarying"]


def needs_safe_sum(dtype: DTypeLike, bf16_allowed: bool) -> bool:
    return is_narrow(dtype) and not (bf16_allowed and dtype == jnp.bfloat16)


def as_bits(x: jax.Array) -> jax.Array:
    """On CPUs, XLA widens narrow floats before it moves them, which doubles the bytes."""
    return x.view(f"uint{8 * x.itemsize}") if is_narrow(x.dtype) else x


def _send(collective: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return collective(as_bits(x)).view(x.dtype)


def gather(x: jax.Array, axes: MeshAxes, axis: int, to: To) -> jax.Array:
    to = to if varying_axes(x) else "varying"  # Where types track no variance, JAX has that only.
    if x.size == 0:
        whole = jnp.repeat(x, mapped_count(axes), axis)
        return (
            whole if to == "varying" else lax.psum(whole.astype(jnp.float32), axes).astype(x.dtype)
        )
    return _send(lambda bits: lax.all_gather(bits, axes, axis=axis, tiled=True, to=to), x)


def safe_scatter(x: jax.Array, scattered: Spec, in_order: bool = False) -> jax.Array:
    """This device's piece of the sum over all the mesh axes in `scattered`, in float32.

    Unless it is `in_order`, XLA chooses the order of the terms by the shape.
    """
    counts = [mapped_count(axes) for axes in scattered]
    piece = [size // count for size, count in zip(x.shape, counts, strict=True)]
    pieces = x.reshape([n for pair in zip(counts, piece, strict=True) for n in pair])
    pieces = pieces.transpose([*range(0, pieces.ndim, 2), *range(1, pieces.ndim, 2)])
    everyone = sum(scattered, ())
    pieces = pieces.reshape(math.prod(counts), *piece)
    parts = _send(lambda bits: lax.all_to_all(bits, everyone, 0, 0, tiled=True), pieces)
    wide = parts.astype(jnp.float32)
    return functools.reduce(jnp.add, wide) if in_order else wide.sum(axis=0)


def safe_sum(x: jax.Array, axes: MeshAxes, divisor: int = 1, in_order: bool = False) -> jax.Array:
    """The sum over `axes`, divided by `divisor` and then rounded, on every device."""
    check_not_symbolic("psum", x)  # No padding would make it a known multiple.
    count = mapped_count(axes)
    whole = [i for i, size in enumerate(x.shape) if size % count == 0]
    if not whole:
        padded = jnp.pad(x.reshape(-1), (0, -x.size % count))
        return safe_sum(padded, axes, divisor, in_order)[: x.size].reshape(x.shape)
    total = safe_scatter(x, tuple(axes if i == whole[0] else () for i in range(x.ndim)), in_order)
    return gather((total / divisor).astype(x.dtype), axes, whole[0], "invarying")


def reduce(x: jax.Array, axes: MeshAxes, scattered: Spec, safe: bool) -> jax.Array:
    """Sums over `axes`, and scatters over those of them in `scattered`. It may leave float32."""
    rest = tuple(axis for axis in axes if not any(axis in on for on in scattered))
    if safe and rest == axes:
        return safe_sum(x, axes)
    if safe:
        x = safe_scatter(x, scattered)
    else:
        for axis, on in enumerate(scattered):
            x = lax.psum_scatter(x, on, scatter_dimension=axis, tiled=True) if on else x
    return lax.psum(x, rest) if rest else x


def reduce_in_order(x: jax.Array, axes: MeshAxes, scattered: Spec) -> jax.Array:
    """As `reduce`, with bits that depend neither on x's shape nor on how it is scattered."""
    x = safe_sum(x, axes, in_order=True)
    for axis, on in enumerate(scattered):
        x = own_piece(x, on, axis) if on else x
    return x


def own_piece(x: jax.Array, axes: MeshAxes, axis: int) -> jax.Array:
    size = x.shape[axis] // mapped_count(axes)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size, axis)
