"""The three forms of a weight (an array, `Prequantized` and `Quantized`), and how GEMMs read it."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxbf16._core.checks import check_array
from jaxbf16._core.dtypes import FLOATS, DType
from jaxbf16._core.quantized import TILE, Quantized, check_quantized
from jaxbf16._layers.recipe import DEFAULT_RECIPE, Recipe, check_recipe, quantizer
from jaxbf16._layers.step_mark import with_mark
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.op import no_second_derivative
from jaxbf16._sharding.folds import Folds
from jaxbf16._sharding.plan import Labels
from jaxbf16._sharding.specs import is_partitioned, mesh_of
from jaxbf16._sharding.sums import as_bits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prequantized:
    """A weight in FP8, in both orientations, as `prequantize` gives it. Its fields are private.

    This is a pytree, so its leading axes can be mapped and scanned. It is made from a parameter,
    and is not one itself. Its gradient can be added up and pulled back to the array, but an
    optimizer's step on it raises a `ValueError`.
    """

    _source: jax.Array  # Receives dw. No product reads it.
    _as_is: Quantized
    _swapped: Quantized
    _wide: jax.Array | None  # For dgrad="bf16".
    _matrix: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # Its last two sizes.

    def __post_init__(self) -> None:
        if _was_stepped(self):
            raise ValueError(
                "a Prequantized was updated, as by an optimizer, but its FP8 values cannot follow. "
                "Keep the array as the parameter, and call prequantize inside the loss."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it was made from."""
        return self._source.shape

    @property
    def mT(self) -> "Prequantized":
        """The same weight with its last two axes swapped."""
        wide = None if self._wide is None else self._wide.mT
        return Prequantized(self._source.mT, self._swapped, self._as_is, wide, self._matrix[::-1])


Weight = jax.Array | Quantized | Prequantized
Form = TypeVar("Form", bound=Weight)
WeightLike = ArrayLike | Quantized | Prequantized


def prequantize(w: ArrayLike, *, recipe: Recipe = DEFAULT_RECIPE) -> Prequantized:
    """Quantizes a weight once, for many calls of a layer, or to send it through `all_gather`.

    Those calls give what they would give on `w` with the same recipe, and dw flows back to `w`. So
    keep `w` as the parameter, and call this inside the loss. `accumulate_gradients` prequantizes
    each weight by itself.

    Args:
        w: `[..., K, N]`, in bfloat16, float16 or float32.
        recipe: How to quantize. The weight stays in this format, whatever the calls' recipe is.

    Returns:
        A `Prequantized` of w's shape, which every layer takes as a weight.

    Raises:
        TypeError: If w is not an array of one of those dtypes.
        ValueError: If w has fewer than two axes.

    Examples:
        >>> def loss(w, x):
        ...     w = jaxbf16.prequantize(w)
        ...     return jaxbf16.matmul(x, w).sum() + jaxbf16.matmul(2 * x, w).sum()
        >>> jax.grad(loss)(jnp.ones((1, 2)), jnp.ones((3, 1)))
        Array([[9., 9.]], dtype=float32)
    """
    w = check_array("prequantize: w", w, FLOATS, min_ndim=2)
    check_recipe("prequantize", recipe)
    fixed = lax.stop_gradient(w)
    wide = fixed.astype(jnp.bfloat16) if recipe.dgrad == "bf16" else None
    return Prequantized(w, *_both_orientations(fixed, recipe), wide, w.shape[-2:])


def _both_orientations(
    w: jax.Array, recipe: Recipe, folds: Folds = ()
) -> tuple[Quantized, Quantized]:
    """w and its transpose in 128x128 blocks. The compiler drops one that goes unused."""
    op = dataclasses.replace(quantizer(recipe, recipe.forward_dtype, TILE), folds=folds)
    if is_partitioned(mesh_of(w)):
        # Products on a mesh read one orientation only, so that only one is ever gathered.
        [as_is] = op.apply(w)
        return as_is, as_is.mT
    as_is, column_major = dataclasses.replace(op, column_major=TILE).apply(w)
    return as_is, column_major.mT


def _was_stepped(w: Prequantized) -> bool:
    """Whether its two copies of the scales have parted, as `marked` makes a step do to them.

    Gradients and an optimizer's moments have this class too. Their second copy is zeros.
    """
    scales = [getattr(q, "scales", None) for q in (w._as_is, w._swapped)]
    if not all(map(_is_readable, scales)) or np.shape(w._source)[-2:] != w._matrix:
        return False
    first, second = jax.device_get(scales)
    if first.ndim < 2 or first.shape != second.mT.shape:
        return False
    return bool(((second.mT > 0) & (first != second.mT)).any())


def _is_readable(x: object) -> bool:
    """Whether it is an array whose values this process can fetch."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array):
        return False
    return x.is_fully_addressable and not x.is_deleted()


def marked(w: Form) -> Form:
    """The same weight. If a `Prequantized` is itself differentiated, its scales get a gradient.

    That is dropped on the way back to the array, and shows if an optimizer applies it.
    """
    if not isinstance(w, Prequantized) or not isinstance(w._as_is.scales, jax.core.Tracer):
        return w
    return dataclasses.replace(w, _source=with_mark(w._source, w._as_is.scales))


def first_order_only(layer: str, w: Weight) -> Weight:
    """The same weight, for a derivative's rule. Differentiating that rule again raises an error.

    No product reads the source of a `Prequantized`, so a second derivative would silently be zero.
    This ties the source to the arrays that the products do read.
    """
    if not isinstance(w, Prequantized) or not isinstance(w._source, jax.core.Tracer):
        return w
    first, second, wide = _tied(layer, w._source, (w._as_is.scales, w._swapped.scales, w._wide))
    as_is, swapped = (
        Quantized(w._as_is.values, first, TILE),
        Quantized(w._swapped.values, second, TILE),
    )
    return Prequantized(w._source, as_is, swapped, wide, w._matrix)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tied(layer: str, source: jax.Array, arrays: Any) -> Any:
    return arrays


@_tied.defjvp
def _tied_jvp(layer: str, primals: Any, tangents: Any) -> Any:
    raise no_second_derivative(layer)


def labels_of_leaves(w: Weight, labels: Labels) -> list[Labels]:
    """The labels of the last two axes of each leaf, if those of the weight are `labels`."""
    if not isinstance(w, Prequantized):
        return [labels] * len(jax.tree.leaves(w))
    return [labels] * 3 + [labels[::-1]] * 2 + [labels] * (w._wide is not None)


def is_quantized(node: object) -> bool:
    return isinstance(node, Quantized | Prequantized)


def check_prequantized(what: str, w: Prequantized) -> Prequantized:
    if w.shape[-2:] != w._matrix:  # Its two orientations would hold different parts.
        raise ValueError(
            f"{what} was prequantized as {w._matrix} matrices, and now has shape {w.shape}. Only "
            "the leading axes of a Prequantized can be mapped or split: pass the array into "
            "shard_map, and prequantize it there."
        )
    for q in (w._as_is, w._swapped):
        check_quantized(what, q, [TILE])
    return w


def check_weight(what: str, w: object) -> Weight:
    if isinstance(w, Quantized):
        return check_quantized(what, w, [TILE])
    if isinstance(w, Prequantized):
        return check_prequantized(what, w)
    return check_array(what, w, FLOATS)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GemmWeight:
    """An FP8 weight that a product contracts along its last axis, or if `swapped`, the other."""

    q: Quantized
    dtype: DType = dataclasses.field(metadata={"static": True})  # `q.values` may be integer bits.
    swapped: bool = dataclasses.field(default=False, metadata={"static": True})


def for_gemms(
    w: Weight,
    recipe: Recipe,
    *,
    transposed: bool,
    may_be_gathered: bool,
    for_dx: bool,
    folds: Folds = (),
) -> tuple[GemmWeight, GemmWeight | jax.Array | None]:
    """The weight as the forward product reads it, and as dx does if that is needed.

    Args:
        w: `[..., K, N]`, or if `transposed`, `[..., N, K]`.
        may_be_gathered: Whether XLA may send it between devices.
        folds: As for `Quantize`.
    """
    along_last, along_other = _orientations(w, recipe, may_be_gathered, folds)
    forward, backward = (along_last, along_other) if transposed else (along_other, along_last)
    if not for_dx:
        return forward, None
    return forward, in_bf16(w) if recipe.dgrad == "bf16" else backward


def _orientations(
    w: Weight, recipe: Recipe, may_be_gathered: bool, folds: Folds
) -> tuple[GemmWeight, GemmWeight]:
    if isinstance(w, Quantized):
        as_is, swapped = w, w.mT
    elif isinstance(w, Prequantized):
        as_is, swapped = w._as_is, w._swapped
    else:
        as_is, swapped = _both_orientations(w, recipe, folds)
    dtype = as_is.values.dtype
    if not may_be_gathered:
        return GemmWeight(as_is, dtype), GemmWeight(swapped, dtype)
    # One orientation travels for both products, and is transposed where it arrives.
    bits = jax.tree.map(as_bits, as_is)
    return GemmWeight(bits, dtype), GemmWeight(bits, dtype, swapped=True)


def in_bf16(w: Weight) -> jax.Array:
    if isinstance(w, Prequantized):
        return in_bf16(w._as_is if w._wide is None else w._wide)
    return dequantize(w, jnp.bfloat16) if isinstance(w, Quantized) else w.astype(jnp.bfloat16)
