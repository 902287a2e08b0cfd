"""The sums from which an operand's statistics follow, in a form that can be merged."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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

    def shared_among(self, shape: tuple[int, ...]) -> "Totals":
        """Gives each element of `shape` an equal share of the whole."""
        amax, *sums = self.merged()
        shares = (x / max(math.prod(shape), 1) for x in sums)
        return Totals(*(jnp.full(shape, x) for x in (amax, *shares)))


COUNT = len(Totals._fields)  # An op gives each `Totals` as so many separate results.


@jax.jit(static_argnums=1)
def _merged_along(totals: Totals, axis: int | None) -> Totals:
    amax = totals.amax.max(axis, initial=0, keepdims=True)
    return _merged(totals, amax.squeeze(axis), amax, lambda x: x.sum(axis))


def _merged(totals: Totals, amax: jax.Array, of_each: jax.Array, add: Reduce) -> Totals:
    """`of_each` is `amax` again, in a shape that broadcasts against `totals`."""
    weight = squared_ratio(totals.amax, of_each)
    return Totals(
        amax, add(totals.error * weight), add(totals.norm * weight), *map(add, totals[3:])
    )


def squared_ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """`(a / b) ** 2`. XLA would divide by way of `1 / b`, which vanishes for the largest b."""
    return jnp.exp2(2 * (jnp.log2(jnp.maximum(a, TINY)) - jnp.log2(jnp.maximum(b, TINY))))
