"""`linear_cross_entropy`: a language model's head with its loss, which never holds all logits."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxbf16._core.checks import check_array, check_indices
from jaxbf16._core.dtypes import BF16, F32, FLOATS, DType
from jaxbf16._core.symbolic import check_not_symbolic
from jaxbf16._layers.cross_entropy.chunks import ChunkedCrossEntropy
from jaxbf16._layers.cross_entropy.heads import Needed
from jaxbf16._layers.layer import Layer
from jaxbf16._layers.recipe import DEFAULT_RECIPE, Recipe, check_recipe
from jaxbf16._layers.weights import Weight, WeightLike, check_weight, in_bf16
from jaxbf16._ops.op import Output
from jaxbf16._runtime import compat
from jaxbf16._sharding.specs import spec_of, with_spec

NAME = "linear_cross_entropy"
REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    x: ArrayLike,
    w: WeightLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    softcap: float | None = None,
    z_loss: float = 0.0,
    recipe: Recipe | None = None,
) -> jax.Array:
    """Computes the softmax cross-entropy of the logits `x @ w`, without storing them all.

    This is a language model's head together with its loss. It takes at most 4096 tokens at a time,
    so its memory does not grow with the logits. No logit is rounded: the loss comes from the
    products' float32 sums. The logits' gradient is rounded to bf16. With a recipe it is then
    quantized, by scales that are never powers of two, for those would round every label's entry in
    one direction. Each class has its own scale in w's gradient, so small probabilities survive.

    It has first derivatives in reverse mode only, for x, w and `weights`. For a mean or a sum, the
    forward pass computes the gradients while it has the logits, so both passes take three GEMMs.
    `reduction="none"` takes four, and so does a loss for each example under `vmap`. Where you can,
    pass `weights` to a mean instead.

    Args:
        x: `[..., K]`, in bfloat16, float16 or float32.
        w: `[K, V]`, in any of the forms that `matmul` takes. `embedding.mT` costs no copy if the
            transpose is in the same traced function as the call. If V is sharded evenly, neither w
            nor the logits are gathered.
        labels: Integers `[...]`. A negative label is ignored, whatever x holds there. One of V or
            more gives NaN.
        weights: Multiplies each token's loss. It broadcasts to the shape of `labels`. A weight of
            zero does not hide a NaN, as a negative label does.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean divides by the total weight of the
            labels that count, and gives 0 if there is none.
        softcap: With a positive number c, the logits are `c * tanh(x @ w / c)`.
        z_loss: Adds this many times the squared log of the softmax's normalizer to each loss.
        recipe: How to quantize. Without one, the products take bf16 operands. A head in FP8 can
            raise the loss, so compare your model with and without one.

    Returns:
        A float32 scalar, or for `"none"`, a float32 array in the shape of `labels`.

    Raises:
        TypeError: If an operand has another dtype, or for forward mode or a second derivative.
        ValueError: If the shapes do not fit or are symbolic, or if the recipe is `batch_invariant`.

    Examples:
        >>> features, embedding, labels = jnp.ones((2, 8)), jnp.zeros((5, 8)), jnp.array([3, -1])
        >>> loss = jaxbf16.linear_cross_entropy(features, embedding.mT, labels)
        >>> round(float(jnp.exp(loss)), 4)
        5.0
    """
    x, w = check_array(f"{NAME}: x", x, FLOATS, min_ndim=1), check_weight(f"{NAME}: w", w)
    if len(w.shape) != 2 or w.shape[0] != x.shape[-1] or w.shape[1] == 0:
        raise ValueError(
            f"{NAME}: w must have shape ({x.shape[-1]}, V) for x of shape {x.shape}, with V at "
            f"least 1, got {w.shape}. Pass w.mT for an embedding, which is stored [V, K]."
        )
    if reduction not in REDUCTIONS:
        raise ValueError(f"{NAME}: reduction must be one of {REDUCTIONS}, got {reduction!r}")
    if softcap is not None and not _check_number("softcap", softcap) > 0:
        raise ValueError(f"{NAME}: softcap must be positive or None, got {softcap}")
    if recipe is not None:
        check_recipe(NAME, recipe)
        if recipe.batch_invariant:
            raise ValueError(
                f"{NAME}: a token's loss is not batch invariant, so the recipe must not ask for "
                "that. Pass one without batch_invariant, or take the logits from matmul."
            )
    labels, tokens = check_indices(f"{NAME}: labels", labels), x.shape[:-1] or (1,)
    if labels.shape != x.shape[:-1]:
        raise ValueError(
            f"{NAME}: labels must have shape {x.shape[:-1]}, like x's, got {labels.shape}"
        )

    # An ignored token may hold anything, and must reach neither the loss nor dw.
    counts = labels >= 0
    x, coefficients = jnp.where(counts[..., None], x, 0), _coefficients(weights, counts)
    if reduction == "mean":
        total = coefficients.sum()
        coefficients = jnp.where(total == 0, 0, coefficients / jnp.where(total == 0, 1, total))
    coefficients *= jnp.where(labels >= w.shape[1], np.float32("nan"), 1)

    # The kernels take either orientation, but only the one that is in memory without a copy.
    transposed = compat.is_transpose(jax.tree.leaves(w)[0])
    layer = CrossEntropy(
        recipe or DEFAULT_RECIPE,
        Output(F32),
        has_recipe=recipe is not None,
        transposed=transposed,
        summed_axes=0 if reduction == "none" else len(tokens),
        softcap=None if softcap is None else float(softcap),
        z_loss=_check_number("z_loss", z_loss),
    )
    of_tokens = [labels, coefficients, x]
    [loss] = layer(*(a if labels.ndim else a[None] for a in of_tokens), w.mT if transposed else w)
    # What is done with an ignored token's loss may give it a cotangent that is not finite.
    return jnp.where(counts, loss.reshape(labels.shape), 0) if reduction == "none" else loss


def _check_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{NAME}: {name} must be a static number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{NAME}: {name} must be finite, got {value}")
    return float(value)


def _coefficients(weights: ArrayLike | None, counts: jax.Array) -> jax.Array:
    if weights is None:
        return counts.astype(F32)
    array = check_array(
        f"{NAME}: weights", np.float32(weights) if isinstance(weights, int | float) else weights
    )
    if jnp.iscomplexobj(array):
        raise TypeError(f"{NAME}: weights must be real, got {array.dtype}")
    sizes = zip(array.shape[::-1], counts.shape[::-1], strict=False)
    if array.ndim > counts.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{NAME}: weights must broadcast to the labels' shape {counts.shape}, got {array.shape}"
        )
    return jnp.where(counts, lax.broadcast_to_rank(array.astype(F32), counts.ndim), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    """`arrays` holds the needed gradients, or if the op `repeats_forward`, its operands."""

    losses: jax.Array
    arrays: Sequence[jax.Array]
    op: ChunkedCrossEntropy = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Layer):
    """Takes labels, coefficients, x and w. Sums the losses times the coefficients.

    If that sum is over all token axes, its cotangent can only scale the gradients. So the forward
    pass computes them, while it has the logits.

    Attributes:
        transposed: As for `Matmul`.
        summed_axes: How many of the last token axes are summed.
    """

    name = NAME
    weight_positions = (3,)
    blocks_shards = True

    has_recipe: bool
    transposed: bool
    summed_axes: int
    softcap: float | None
    z_loss: float

    @property
    def in_fp8(self) -> bool:
        return self.has_recipe

    def forward(
        self,
        perturbed: Sequence[bool],
        labels: jax.Array,
        coefficients: jax.Array,
        x: jax.Array,
        w: Weight,
    ) -> tuple[list[jax.Array], Residuals]:
        check_not_symbolic(self.name, x, *jax.tree.leaves(w))
        dtypes = zip(perturbed[2:], (x, jax.tree.leaves(w)[0]), strict=True)
        needed = Needed(*(_before_scaling(a.dtype) if moves else None for moves, a in dtypes))
        leaves, structure = jax.tree.flatten(w if self.in_fp8 else in_bf16(w))
        token_ndim = x.ndim - len(w.shape) + 1
        op = ChunkedCrossEntropy(
            self.recipe.backend,
            self.output,
            self.recipe if self.in_fp8 else None,
            structure,
            self.transposed,
            token_ndim,
            self.softcap,
            self.z_loss,
        )
        classes = jnp.arange(w.shape[-2 if self.transposed else -1], dtype=jnp.int32)
        operands = [x, labels, coefficients, lax.broadcast_to_rank(classes, len(w.shape) - 1)]
        operands += leaves
        if self.summed_axes == token_ndim or not needed.any:
            op = dataclasses.replace(op, needed=needed)
            losses, *arrays = op(*operands)
        else:
            [losses], arrays = op(*operands), operands
            op = dataclasses.replace(op, needed=needed, repeats_forward=True)
        total = (coefficients * losses).sum(range(losses.ndim - self.summed_axes, losses.ndim))
        return [total], Residuals(losses, arrays, op)

    def backward(
        self, residuals: Residuals, cotangents: Sequence[jax.Array], types: Sequence[ShapedArray]
    ) -> list[jax.Array | None]:
        op, arrays, losses = residuals.op, residuals.arrays, residuals.losses

        def scaled(array: jax.Array) -> jax.Array:
            trailing = range(cotangents[0].ndim, array.ndim)
            return array.astype(F32) * lax.expand_dims(cotangents[0], trailing)

        if op.repeats_forward:
            x, labels, coefficients, *rest = arrays
            found = iter(op(x, labels, scaled(coefficients), *rest)[1:])
        else:
            found = iter(map(scaled, arrays))
        gradients: list[Any] = [
            scaled(losses),
            *(None if d is None else next(found) for d in op.needed),
        ]
        return [None] + [
            None if g is None else with_spec(g.astype(like.dtype), spec_of(like))
            for g, like in zip(gradients, types[1:], strict=True)
        ]


def _before_scaling(dtype: DType) -> DType:
    """A gradient's dtype until it meets the cotangent. In float16 it could underflow there."""
    return BF16 if dtype == BF16 else F32
