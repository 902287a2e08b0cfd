"""A weight in any of its three forms, as the products read it."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxbf16._linear.prequantize import Prequantized, both_orientations
from jaxbf16._linear.recipe import Recipe
from jaxbf16._ops.checks import DType
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.quantized import Quantized
from jaxbf16._ops.sharding.sums import as_bits

Weight = jax.Array | Quantized | Prequantized


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factor:
    """An FP8 weight that a product contracts along its last axis, or if `swapped`, the other."""

    q: Quantized
    dtype: DType = dataclasses.field(metadata={"static": True})  # q may hold its bits.
    swapped: bool = dataclasses.field(default=False, metadata={"static": True})


def factors(
    w: Weight, recipe: Recipe, *, transposed: bool, may_be_gathered: bool, for_dx: bool
) -> tuple[Factor, Factor | jax.Array | None]:
    """`w[..., K, N]`, or if `transposed` `w[..., N, K]`, for the forward product and for dx."""
    along_last, along_other = _orientations(w, recipe, may_be_gathered)
    forward, backward = (along_last, along_other) if transposed else (along_other, along_last)
    if not for_dx:
        return forward, None
    return forward, _in_bf16(w) if recipe.dgrad == "bf16" else backward


def _orientations(w: Weight, recipe: Recipe, may_be_gathered: bool) -> tuple[Factor, Factor]:
    if isinstance(w, Quantized):
        as_is, swapped = w, w.mT
    elif isinstance(w, Prequantized):
        as_is, swapped = w._as_is, w._swapped
    else:
        as_is, swapped = both_orientations(w, recipe)
    dtype = as_is.values.dtype
    if not may_be_gathered:
        return Factor(as_is, dtype), Factor(swapped, dtype)
    # One orientation travels for both products, and is transposed where it arrives.
    bits = jax.tree.map(as_bits, as_is)
    return Factor(bits, dtype), Factor(bits, dtype, swapped=True)


def _in_bf16(w: Weight) -> jax.Array:
    if isinstance(w, Prequantized):
        return _in_bf16(w._as_is if w._wide is None else w._wide)
    return dequantize(w, jnp.bfloat16) if isinstance(w, Quantized) else w.astype(jnp.bfloat16)
