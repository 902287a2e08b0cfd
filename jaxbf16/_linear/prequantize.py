"""`prequantize`: a weight that is quantized once, and still gets its gradient."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxbf16._linear.recipe import DEFAULT_RECIPE, Recipe, check_recipe, quantizer
from jaxbf16._ops.checks import FLOATS, check_array
from jaxbf16._ops.quantized import TILE, Quantized, check_quantized
from jaxbf16._ops.sharding.types import is_partitioned, mesh_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prequantized:
    """A weight in FP8, in both orientations: see `prequantize`. Its fields are private.

    This is a pytree, so its leading axes can be mapped and scanned.
    """

    _source: jax.Array  # Receives dw. No product reads it.
    _as_is: Quantized
    _swapped: Quantized
    _wide: jax.Array | None  # For dgrad="bf16".
    _matrix: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # Its last two sizes.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._source.shape

    @property
    def mT(self) -> "Prequantized":
        """The same weight with its last two axes swapped."""
        wide = None if self._wide is None else self._wide.mT
        return Prequantized(self._source.mT, self._swapped, self._as_is, wide, self._matrix[::-1])


def prequantize(w: ArrayLike, *, recipe: Recipe = DEFAULT_RECIPE) -> Prequantized:
    """Quantizes `w[..., K, N]` for many calls of `matmul`, or to send it through `all_gather`.

    Those calls give what they would give on `w` with the same recipe, and dw flows back to `w`.
    The weight stays in the format of this recipe, whatever theirs is.

    >>> from jaxbf16 import matmul
    >>> jax.grad(lambda w: matmul(jnp.ones((3, 1)), prequantize(w)).sum())(jnp.ones((1, 2)))
    Array([[3., 3.]], dtype=float32)
    """
    w = check_array("prequantize: w", w, FLOATS, min_ndim=2)
    check_recipe("prequantize", recipe)
    fixed = lax.stop_gradient(w)
    wide = fixed.astype(jnp.bfloat16) if recipe.dgrad == "bf16" else None
    return Prequantized(w, *both_orientations(fixed, recipe), wide, w.shape[-2:])


def both_orientations(w: jax.Array, recipe: Recipe) -> tuple[Quantized, Quantized]:
    """w and its transpose in 128x128 blocks. The compiler drops one that goes unused."""
    if is_partitioned(mesh_of(w)):
        # Products on a mesh read one orientation only, so that only one is ever gathered.
        [as_is] = quantizer(recipe, recipe.forward_dtype, TILE).apply(w)
        return as_is, as_is.mT
    as_is, column_major = quantizer(recipe, recipe.forward_dtype, TILE, TILE).apply(w)
    return as_is, column_major.mT


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized | Prequantized)


def check_prequantized(what: str, w: Any) -> Prequantized:
    if w.shape[-2:] != w._matrix:  # Its two orientations would hold different parts.
        raise ValueError(
            f"{what} was prequantized as {w._matrix} matrices, and now has shape {w.shape}. Only "
            "the leading axes of a Prequantized can be mapped or split: pass the array into "
            "shard_map, and prequantize it there."
        )
    for q in (w._as_is, w._swapped):
        check_quantized(what, q, [TILE])
    return w
