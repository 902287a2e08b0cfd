"""`dot_general`: brings any contraction to the form of `matmul`'s layer."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jaxbf16._core.checks import check_array, check_dtype, is_int
from jaxbf16._core.dtypes import FLOATS
from jaxbf16._core.quantized import Quantized
from jaxbf16._layers.matmul import Matmul
from jaxbf16._layers.recipe import DEFAULT_RECIPE, Recipe, check_recipe
from jaxbf16._layers.weights import Prequantized, Weight, WeightLike, check_weight
from jaxbf16._ops.op import Output
from jaxbf16._runtime.warn import warn_once
from jaxbf16._sharding.specs import (
    OutSharding,
    as_spec,
    check_out_sharding,
    mesh_of_types,
    on_mesh_of,
    reshape,
    shard_count,
    spec_of,
)


def dot_general(
    lhs: ArrayLike,
    rhs: WeightLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    recipe: Recipe = DEFAULT_RECIPE,
) -> jax.Array:
    """`lax.dot_general` in blockwise FP8, with `rhs` as the weight. Fits Flax's `dot_general=`.

    Several contracted or free axes are flattened before they are put in blocks.

    Args:
        lhs: The activation, in bfloat16, float16 or float32.
        rhs: The weight, in any of the forms that `matmul` takes.
        dimension_numbers: `((lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch))`.
        precision: Ignored.
        preferred_element_type: The result's dtype. The default is that of `lhs`.
        out_sharding: The result's sharding over explicit mesh axes.
        recipe: How to quantize.

    Returns:
        `[*batch, *free axes of lhs, *free axes of rhs]`.
    """
    lhs, rhs = check_array("dot_general: lhs", lhs, FLOATS), check_weight("dot_general: rhs", rhs)
    lhs = on_mesh_of(lhs, out_sharding)
    options = dimension_numbers, preferred_element_type, out_sharding, recipe
    return contraction("dot_general", jax.typeof(lhs), rhs, *options)(lhs)


class Axes(NamedTuple):
    """The axes of one operand, by their part in the contraction."""

    batch: list[int]
    free: list[int]
    contracted: list[int]


class Contraction(NamedTuple):
    """A `dot_general` as `restore(*layer(regroup(x), w))`."""

    layer: Matmul
    w: Weight
    regroup: Callable[[jax.Array], jax.Array]
    restore: Callable[[jax.Array], jax.Array]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.restore(*self.layer(self.regroup(x), self.w))


def contraction(
    op: str,
    x: ShapedArray,
    w: Weight,
    dimension_numbers: lax.DotDimensionNumbers,
    out_dtype: DTypeLike | None,
    out_sharding: OutSharding,
    recipe: Recipe,
) -> Contraction:
    """`dot_general` on checked operands, of which the first has the type `x`. Errors name `op`."""
    check_recipe(op, recipe)
    out_dtype = x.dtype if out_dtype is None else out_dtype
    out_dtype = check_dtype(f"{op}: preferred_element_type", out_dtype, FLOATS)
    x_axes, w_axes = _sort_axes(op, x.shape, w.shape, dimension_numbers)

    # A weight stored [N, K] stays so: the quantize kernel transposes for nothing.
    transposed = min(w_axes.contracted, default=-1) > max(w_axes.free, default=-1)
    matrix = [w_axes.free, w_axes.contracted] if transposed else [w_axes.contracted, w_axes.free]
    features = [w.shape[axis] for axis in w_axes.free]
    if isinstance(w, Quantized | Prequantized):
        w = _order_batch(op, w, w_axes)
    else:
        w = _regroup(w, w_axes.batch, matrix)
    kept = x_axes.batch + x_axes.free
    shape = (*(x.shape[axis] for axis in kept), *features)
    lone_token: list[list[int]] = [] if x_axes.free else [[]]
    regroup = functools.partial(_regroup, kept=kept, groups=[*lone_token, x_axes.contracted])

    spec = flat_spec = None
    mesh = mesh_of_types(x, *map(jax.typeof, jax.tree.leaves(w)))
    if out_sharding is not None:
        spec = check_out_sharding(op, out_sharding, shape, mesh)
        flat_spec = (*spec[: len(kept)], *(() for _ in lone_token), sum(spec[len(kept) :][:1], ()))

    def restore(y: jax.Array) -> jax.Array:
        *of_tokens, of_n = spec_of(jax.typeof(y))
        fits = features and features[0] % shard_count(mesh, of_n) == 0
        followed = as_spec([*of_tokens[: len(kept)], *([of_n] if fits else [])], len(shape))
        return reshape(y, shape, followed if spec is None else spec)

    layer = Matmul(recipe, Output(out_dtype, flat_spec), transposed)
    return Contraction(layer, w, regroup, restore)


def _sort_axes(
    op: str,
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    dimension_numbers: lax.DotDimensionNumbers,
) -> tuple[Axes, Axes]:
    given = f"got {dimension_numbers!r} for shapes {x_shape} and {w_shape}"
    try:
        (x_contracted, w_contracted), (x_batch, w_batch) = (
            [list(axes) for axes in pair] for pair in dimension_numbers
        )
    except (TypeError, ValueError):
        raise TypeError(
            f"{op}: dimension_numbers must be ((lhs_contracted, rhs_contracted), "
            f"(lhs_batch, rhs_batch)), {given}"
        ) from None

    def sort(ndim: int, batch: list[int], contracted: list[int]) -> Axes:
        named = batch + contracted
        if not all(is_int(i) and 0 <= i < ndim for i in named) or len(set(named)) < len(named):
            raise ValueError(f"{op}: axes must be distinct and in range, {given}")
        return Axes(batch, [i for i in range(ndim) if i not in named], contracted)

    axes = sort(len(x_shape), x_batch, x_contracted), sort(len(w_shape), w_batch, w_contracted)
    for part, of_x, of_w in ("batch", x_batch, w_batch), ("contracted", x_contracted, w_contracted):
        if [x_shape[i] for i in of_x] != [w_shape[i] for i in of_w]:
            raise ValueError(f"{op}: the {part} axes must have the same sizes, {given}")
    return axes


def _regroup(x: jax.Array, kept: list[int], groups: list[list[int]]) -> jax.Array:
    """Puts the `kept` axes first, and then one flattened axis for each group."""
    shape = [x.shape[i] for i in kept] + [math.prod(x.shape[i] for i in group) for group in groups]
    # Flattening can keep the sharding of a group's first axis only.
    of_x = spec_of(jax.typeof(x))
    if lost := [i for group in groups for i in group[1:] if of_x[i]]:
        warn_once(
            f"axis {lost[0]} of {jax.typeof(x)} is flattened with the axes before it, so its "
            "sharding is gathered. Put the sharded axis first among them."
        )
    spec = (*(of_x[i] for i in kept), *(of_x[group[0]] if group else () for group in groups))
    return reshape(x.transpose(kept + [i for group in groups for i in group]), shape, spec)


def _order_batch(op: str, w: Quantized | Prequantized, axes: Axes) -> Weight:
    matrix = [len(w.shape) - 2, len(w.shape) - 1]
    if len(axes.contracted) != 1 or sorted(axes.contracted + axes.free) != matrix:
        raise ValueError(
            f"{op}: a quantized weight must contract one of its last two axes and keep the other, "
            f"with only batch axes before them; got shape {w.shape} with contracted axes "
            f"{axes.contracted} and batch axes {axes.batch}"
        )
    return jax.tree.map(lambda leaf: leaf.transpose(axes.batch + matrix), w)
