"""`dot_general`: brings any contraction to the form of `matmul`'s layer."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jaxbf16._core.checks import check_array, check_dtype, is_int
from jaxbf16._core.dtypes import FLOATS
from jaxbf16._core.quantized import BLOCK, Quantized
from jaxbf16._layers.matmul import Matmul
from jaxbf16._layers.recipe import DEFAULT_RECIPE, Recipe, check_recipe
from jaxbf16._layers.weights import Prequantized, Weight, WeightLike, check_weight
from jaxbf16._ops.gathered import Gathered
from jaxbf16._ops.op import Output
from jaxbf16._sharding.specs import (
    MeshAxes,
    OutSharding,
    Spec,
    check_out_sharding,
    is_partitioned,
    mesh_of,
    mesh_of_types,
    on_mesh_of,
    reshape,
    spec_of,
    where_it_divides,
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
    """Computes `lax.dot_general` in blockwise FP8, with `rhs` as the weight.

    It fits the `dot_general=` argument of Flax's layers. Precision and derivatives are those of
    `matmul`. Several contracted or free axes are flattened before they are put in blocks, in the
    order of `dimension_numbers`.

    Args:
        lhs: The activation, in bfloat16, float16 or float32. Its free axes count the tokens.
        rhs: The weight, in any of the forms that `matmul` takes. A `Quantized` or a `Prequantized`
            must contract one of its last two axes, and any axes before those must be batch axes.
        dimension_numbers: `((lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch))`.
        precision: Ignored.
        preferred_element_type: The result's dtype. The default is that of `lhs`.
        out_sharding: The result's sharding over explicit mesh axes.
        recipe: How to quantize.

    Returns:
        `[*batch, *free axes of lhs, *free axes of rhs]`.

    Raises:
        TypeError: If an operand has another dtype, or if `dimension_numbers` has another form.
        ValueError: If the axes are out of range, are repeated, or differ in size.

    Examples:
        >>> x, w = jnp.ones((3, 128)), jnp.ones((128, 4, 32))
        >>> jaxbf16.dot_general(x, w, (([1], [0]), ([], []))).shape
        (3, 4, 32)
    """
    lhs, rhs = check_array("dot_general: lhs", lhs, FLOATS), check_weight("dot_general: rhs", rhs)
    lhs = on_mesh_of(lhs, out_sharding)
    options = dimension_numbers, preferred_element_type, out_sharding, recipe
    return contraction("dot_general", jax.typeof(lhs), rhs, *options)(lhs)


Group = list[int]  # Axes that are flattened into one. With none, that has size 1.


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
    least_folds: int = 0,
) -> Contraction:
    """`dot_general` on checked operands, of which the first has the type `x`. Errors name `op`.

    Products that share an input must have the same folds, which `least_folds` pads them to.
    """
    check_recipe(op, recipe)
    out_dtype = x.dtype if out_dtype is None else out_dtype
    out_dtype = check_dtype(f"{op}: preferred_element_type", out_dtype, FLOATS)
    x_axes, w_axes = _sort_axes(op, x.shape, w.shape, dimension_numbers)

    mesh = mesh_of_types(x, *map(jax.typeof, jax.tree.leaves(w)))
    # With `in_shardings` alone, a program is sharded though it has no mesh while it is traced.
    may_be_sharded = jax.device_count() > 1 if mesh.empty else is_partitioned(mesh)

    def apart(axes: list[int], shape: Sequence[int]) -> list[Group]:
        return _in_whole_blocks(axes, shape) if may_be_sharded else [axes]

    *x_folds, x_k = apart(x_axes.contracted, x.shape)
    *k_folds, w_k = apart(w_axes.contracted, w.shape)
    *n_folds, w_n = apart(w_axes.free, w.shape)
    n_folds = [[]] * (least_folds - len(k_folds) - len(n_folds)) + n_folds

    # A weight stored [N, K] stays so, because the quantize kernel transposes at no cost.
    transposed = min(w_k, default=-1) > max(w_n, default=-1)
    in_y = {axis: i for i, axis in enumerate(w_axes.free, x.ndim - len(x_axes.contracted))}
    shape = (*(x.shape[i] for i in x_axes.batch + x_axes.free), *(w.shape[i] for i in w_axes.free))
    batch = range(len(x_axes.batch))
    tokens = range(len(batch), len(batch) + len(x_axes.free))
    of_x = [
        *_each(x_axes.batch),
        *x_folds,
        *([] for _ in n_folds),
        *(_each(x_axes.free) or [[]]),
        x_k,
    ]
    of_w = [*_each(w_axes.batch), *k_folds, *n_folds, *([w_n, w_k] if transposed else [w_k, w_n])]
    *y_folds, y_n = ([in_y[axis] for axis in group] for group in (*n_folds, w_n))
    of_y = [*_each(batch), *([] for _ in k_folds), *y_folds, *(_each(tokens) or [[]]), y_n]

    spec = None if out_sharding is None else check_out_sharding(op, out_sharding, shape, mesh)
    output = Output(out_dtype, None if spec is None else _grouped_spec(spec, shape, of_y))
    folds = ("k",) * len(k_folds) + ("n",) * len(n_folds)
    if isinstance(w, Quantized | Prequantized):
        w = _order_batch(op, w, w_axes, len(folds))
    else:
        w = _regroup(w, of_w, may_be_sharded)
    return Contraction(
        Matmul(recipe, output, transposed, folds),
        w,
        functools.partial(_regroup, groups=of_x, may_be_sharded=may_be_sharded),
        functools.partial(_restore, groups=of_y, shape=shape, spec=spec),
    )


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


def _each(axes: Sequence[int]) -> list[Group]:
    return [[axis] for axis in axes]


def _in_whole_blocks(axes: list[int], shape: Sequence[int]) -> list[Group]:
    """Flattens the fewest last axes that make several whole blocks, and leaves the others apart."""
    for start in reversed(range(len(axes))):
        before, size = (math.prod(shape[i] for i in part) for part in (axes[:start], axes[start:]))
        if before > 1 and size > BLOCK and size % BLOCK == 0:
            return [*_each(axes[:start]), axes[start:]]
    return [axes]


def _major(group: Group, shape: Sequence[int]) -> int | None:
    """The one axis whose sharding outlasts flattening."""
    return next((axis for axis in group if shape[axis] != 1), None)


def _grouped_spec(spec: Spec, shape: Sequence[int], groups: Sequence[Group]) -> Spec:
    majors = (_major(group, shape) for group in groups)
    return tuple(() if axis is None else spec[axis] for axis in majors)


def _regroup(x: jax.Array, groups: Sequence[Group], may_be_sharded: bool) -> jax.Array:
    """Flattens each group into one axis."""
    majors = [_major(group, x.shape) for group in groups]
    minors = tuple(size != 1 and axis not in majors for axis, size in enumerate(x.shape))
    if may_be_sharded and any(minors):
        [x] = Gathered("xla", minors)(x)
    spec = _grouped_spec(spec_of(jax.typeof(x)), x.shape, groups)
    shape = [math.prod(x.shape[i] for i in group) for group in groups]
    return reshape(x.transpose([i for group in groups for i in group]), shape, spec)


def _restore(
    y: jax.Array, groups: Sequence[Group], shape: Sequence[int], spec: Spec | None
) -> jax.Array:
    """Undoes `_regroup`. Without a `spec`, a group's sharding goes to its major axis."""
    order = [i for group in groups for i in group]
    given: dict[int | None, MeshAxes] = dict(enumerate(spec or ()))
    if spec is None:
        given = dict(zip((_major(g, shape) for g in groups), spec_of(jax.typeof(y)), strict=True))
    sizes = [shape[i] for i in order]
    fitting = where_it_divides([given.get(i, ()) for i in order], sizes, mesh_of(y))
    return reshape(y, sizes, fitting).transpose(np.argsort(order).tolist())


def _order_batch(op: str, w: Quantized | Prequantized, axes: Axes, folds: int) -> Weight:
    """`_regroup` for a weight in FP8, whose last two axes hold its blocks and so must stay."""
    matrix = [len(w.shape) - 2, len(w.shape) - 1]
    if len(axes.contracted) != 1 or sorted(axes.contracted + axes.free) != matrix:
        raise ValueError(
            f"{op}: a quantized weight must contract one of its last two axes and keep the other, "
            f"with only batch axes before them; got shape {w.shape} with contracted axes "
            f"{axes.contracted} and batch axes {axes.batch}"
        )
    units = range(len(axes.batch), len(axes.batch) + folds)
    return jax.tree.map(lambda leaf: lax.expand_dims(leaf.transpose(axes.batch + matrix), units), w)
