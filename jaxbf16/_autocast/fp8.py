"""Matmuls with a weight, in FP8, under `autocast`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxbf16._autocast.values import Leaf, Stored, Value
from jaxbf16._core.checks import check_indices
from jaxbf16._core.dtypes import DType
from jaxbf16._layers.dot_general import Contraction, contraction
from jaxbf16._layers.ragged_dot import RaggedDot
from jaxbf16._layers.recipe import Recipe
from jaxbf16._layers.weights import Prequantized, Weight, prequantize
from jaxbf16._ops.grouped.gemm import GroupedGemm
from jaxbf16._ops.op import Output
from jaxbf16._runtime.backends import check_backend
from jaxbf16._runtime.compat import Eqn
from jaxbf16._sharding.specs import as_partition_spec, is_reduced, spec_of

REQUANTIZED = "its stored blocks do not fit this use, so it is quantized again"


def weight_side(eqn: Eqn, values: Sequence[Value]) -> int | None:
    """Which operand is the weight: a parameter that has an axis to contract and one to keep."""

    def rank(side: int) -> tuple[bool, bool]:
        leaf = values[side].leaf
        return values[side].stored is not None, leaf is not None and not leaf.altered

    sides = (1, 0) if eqn.primitive.name == "dot_general" else (1,)
    candidates = [i for i in sides if values[i].leaf and eqn.invars[i].aval.ndim > 1]
    candidates = [i for i in candidates if values[i].unrepeated] or [
        i for i in candidates if not _holds_a_batch(eqn, i, values[i])
    ]
    # Both are activations, to which a parameter such as a position was added.
    leaves = {values[i].leaf for i in candidates}
    if len(candidates) == 2 and all(leaf and leaf.altered for leaf in leaves):
        return None
    return max(candidates, key=rank, default=None)


def _holds_a_batch(eqn: Eqn, side: int, repeated: Value) -> bool:
    """Whether a parameter may have been repeated for each example, as learned queries are."""
    if eqn.primitive.name != "dot_general" or repeated.leaf is None:
        return False
    # A batch axis may have been sliced or merged with the heads, so its size tells nothing.
    batch = eqn.params["dimension_numbers"][1][side]
    return bool(batch) or eqn.invars[side].aval.shape[0] in repeated.leaf.copies


def obstacle(eqn: Eqn) -> str:
    """Why no FP8 layer computes this product, or nothing."""
    if eqn.primitive.name == "conv_general_dilated":
        return "it is a convolution"
    if any(is_reduced(v.aval) for v in eqn.invars + eqn.outvars):
        return "an array is typed as reduced or unreduced"
    if eqn.primitive.name == "ragged_dot_general" and _contracted_in_ragged_dot(eqn) is None:
        return "it is not a plain ragged_dot of x[M, K]"
    return ""


def matrix_shape(eqn: Eqn, side: int, leaf: Leaf) -> tuple[int, int]:
    """The weight's contracted size and its other one, as they were before any `shard_map`."""
    shape = [size * dict(leaf.cuts).get(size, 1) for size in eqn.invars[side].aval.shape]
    if eqn.primitive.name == "ragged_dot_general":
        return shape[1], shape[2]
    contracted, batch = (axes[side] for axes in eqn.params["dimension_numbers"])
    free = [axis for axis in range(len(shape)) if axis not in (*contracted, *batch)]
    return math.prod(shape[i] for i in contracted), math.prod(shape[i] for i in free)


def stored_form(weight: Value) -> Stored | None:
    """The weight's `Quantized` or `Prequantized`, if it has one."""
    if isinstance(weight.stored, Prequantized):  # Its gradient goes back through the array.
        return dataclasses.replace(weight.stored, _source=weight.array)
    return weight.stored


def weight_of(eqn: Eqn, side: int, weight: Value, recipe: Recipe) -> Weight:
    """The weight in the form that its layer should take."""
    if eqn.primitive.name == "dot_general":
        contracted, batch = (axes[side] for axes in eqn.params["dimension_numbers"])
        if len(contracted) != 1 or sorted(batch) != list(range(weight.array.ndim - 2)):
            return weight.array
    return stored_form(weight) or _before_its_cast(weight, recipe)


def _before_its_cast(weight: Value, recipe: Recipe) -> Weight:
    """A weight that the program casts to 16 bits is quantized from float32, which spares a pass."""
    if (wide := weight.uncast) is None:
        return weight.array
    fixed = prequantize(lax.stop_gradient(wide), recipe=recipe)
    return dataclasses.replace(fixed, _source=weight.array)


def grouped_product(
    eqn: Eqn, x: jax.Array, w: Any, sizes: jax.Array, dtype: DType, recipe: Recipe
) -> jax.Array:
    w = w if _contracted_in_ragged_dot(eqn) == 1 else w.mT
    check_backend("ragged_dot", recipe.backend, GroupedGemm.native_backends)
    spec = spec_of(eqn.outvars[0].aval) if _is_explicit(eqn) else None
    layer = RaggedDot(recipe, Output(dtype, spec, gradients_on_mesh=x.dtype))
    return layer(x, w, check_indices("ragged_dot: group_sizes", sizes))[0]


def dense_product(
    eqn: Eqn,
    side: int,
    w: Weight,
    x_dtype: DType,
    dtype: DType,
    recipe: Recipe,
    least_folds: int = 0,
) -> Contraction:
    """A `dot_general` as an FP8 layer, whose weight is the operand on that `side`.

    Between devices, dw travels in `x_dtype`, as that of a product without FP8 would.
    """
    spec = spec_of(eqn.outvars[0].aval)
    contracted, batch = eqn.params["dimension_numbers"]
    order = list(range(len(spec)))
    if side == 0:  # Our result has x's free axes before the weight's.
        contracted, batch = contracted[::-1], batch[::-1]
        of_x = len(w.shape) - len(contracted[0])
        order = order[: len(batch[0])] + order[of_x:] + order[len(batch[0]) : of_x]
    sharding = as_partition_spec(tuple(spec[i] for i in order)) if _is_explicit(eqn) else None
    x_type, back = eqn.invars[1 - side].aval, np.argsort(order).tolist()
    # `jnp.einsum` lists these by the alphabet, which can put an element of each head in one block.
    pairs = sorted(zip(*contracted, strict=True))
    numbers = ([of_x for of_x, _ in pairs], [of_w for _, of_w in pairs]), batch
    ours = contraction("autocast", x_type, w, numbers, dtype, sharding, recipe, least_folds)
    layer = ours.layer.with_outputs(lambda own: dataclasses.replace(own, gradients_on_mesh=x_dtype))
    return ours._replace(layer=layer, restore=lambda y: ours.restore(y).transpose(back))


def _is_explicit(eqn: Eqn) -> bool:
    return bool(eqn.outvars[0].aval.sharding.mesh.explicit_axes)


def _contracted_in_ragged_dot(eqn: Eqn) -> int | None:
    """The weight's axis, if this is `ragged_dot` on `w[G, K, N]` or `w[G, N, K]`."""
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (of_x, of_w), (batch, _) = numbers.dot_dimension_numbers
    plain = (
        [v.aval.ndim for v in eqn.invars] == [2, 3, 1]
        and eqn.params["group_offset"] is None
        and (list(of_x), list(batch)) == ([1], [])
        and list(numbers.lhs_ragged_dimensions) == list(numbers.rhs_group_dimensions) == [0]
    )
    return of_w[0] if plain else None
