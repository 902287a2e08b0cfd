"""The sums from which an operand's statistics follow, in a form that can be merged."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._core.dtypes import F32
from jaxbf16._sharding.specs import MeshAxes

Reduce = Callable[[jax.Array], jax.Array]

TINY = np.finfo(np.float32).tiny


class Totals(NamedTuple):
    """Float32 arrays of one shape.

    Attributes:
        amax: The largest finite magnitude.
        error: The sum of the errors' squares. Its unit is amax squared, so it cannot overflow.
        norm: The sum of the elements' squares, in that unit. Both skip blocks that became NaN.
    """

    amax: jax.Array
    error: jax.Array
    norm: jax.Array
    nonzero: jax.Array
    underflow: jax.Array
    nonfinite: jax.Array

    def merged(self, axis: int | None = None) -> "Totals":
        return _merged_along(self, axis)

    def merged_with(self, other: "Totals") -> "Totals":
        return jax.tree.map(lambda *pair: jnp.stack(pair), self, other).merged(0)

    def merged_across(self, axes: MeshAxes) -> "Totals":
        amax = lax.pmax(self.amax, axes)
        return _merged(self, amax, amax, lambda x: lax.psum(x, axes))

    def merged_by(self, rows: np.ndarray, count: int) -> "Totals":
        """Gives `count` entries. `rows` says which one each of these goes to."""
        amax = jax.ops.segment_max(self.amax, rows, count)
        return _merged(self, amax, amax[rows], lambda x: jax.ops.segment_sum(x, rows, count))

    def shared_among(self, scales: jax.Array) -> "Totals":
        """Gives each block an equal share of its matrix's totals, so that they can move alike."""
        zeros, blocks = jnp.zeros_like(scales), max(scales.shape[-2] * scales.shape[-1], 1)
        amax, *sums = (x[..., None, None] for x in self)
        return Totals(zeros + amax, *(zeros + x / blocks for x in sums))


def measure(
    source: jax.Array, decoded: jax.Array, scales: jax.Array | None = None, ndim: int = 0
) -> Totals:
    """Compares an array with what was made of it, and keeps the first `ndim` axes apart.

    Args:
        scales: Those of its blocks. With them, one pass over the array is enough.
    """
    return _measure(*lax.stop_gradient((source, decoded, scales)), ndim)


@jax.jit(static_argnums=3)
def _measure(source: jax.Array, decoded: jax.Array, scales: jax.Array | None, ndim: int) -> Totals:
    def largest(x: jax.Array) -> jax.Array:
        axes = tuple(range(ndim, x.ndim))
        return jnp.where(jnp.isfinite(x), abs(x), 0).max(axes, initial=0)

    def total(x: jax.Array) -> jax.Array:
        return x.astype(F32).sum(tuple(range(ndim, x.ndim)))

    x = source.astype(F32)
    amax = largest(x)
    # The reciprocal of any number in this range is normal.
    unit = jnp.clip(amax if scales is None else largest(scales), TINY, 1 / TINY)
    factor = jnp.expand_dims(1 / unit, range(ndim, x.ndim))
    exact, rounded = (jnp.where(jnp.isfinite(decoded), a * factor, 0) for a in (x, decoded))
    to_amax = _squared_ratio(unit, amax)
    return Totals(
        amax,
        error=total((exact - rounded) ** 2) * to_amax,
        norm=total(exact**2) * to_amax,
        nonzero=total(x != 0),
        underflow=total((x != 0) & (decoded == 0)),
        nonfinite=total(~jnp.isfinite(x)),
    )


@jax.jit(static_argnums=1)
def _merged_along(totals: Totals, axis: int | None) -> Totals:
    amax = totals.amax.max(axis, initial=0, keepdims=True)
    return _merged(totals, amax.squeeze(axis), amax, lambda x: x.sum(axis))


def _merged(totals: Totals, amax: jax.Array, of_each: jax.Array, add: Reduce) -> Totals:
    """`of_each` is `amax` again, in a shape that broadcasts against `totals`."""
    weight = _squared_ratio(totals.amax, of_each)
    return Totals(
        amax, add(totals.error * weight), add(totals.norm * weight), *map(add, totals[3:])
    )


def _squared_ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA would multiply by `1 / b`, which vanishes near the top of float32's range."""
    return jnp.exp2(2 * (jnp.log2(jnp.maximum(a, TINY)) - jnp.log2(jnp.maximum(b, TINY))))
