"""`moe`, and the layer that quantizes its operands and exchanges its tokens."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxbf16._core.checks import check_array, check_indices
from jaxbf16._core.dtypes import BF16, F32, FLOATS
from jaxbf16._core.quantized import ROW
from jaxbf16._core.symbolic import check_not_symbolic
from jaxbf16._layers.layer import Layer
from jaxbf16._layers.moe.operands import Backward, Forward, Inputs, Kept, Wanted
from jaxbf16._layers.moe.passes import BackwardPass, ForwardPass
from jaxbf16._layers.recipe import DEFAULT_RECIPE, Recipe, check_recipe, in_fp8, quantizer
from jaxbf16._layers.weights import Weight, WeightLike, check_weight, for_gemms
from jaxbf16._ops.op import Output, weights_scope
from jaxbf16._runtime.backends import check_backend
from jaxbf16._sharding.linear_maps import Gather, Scatter, vary
from jaxbf16._sharding.specs import (
    AxisName,
    MeshAxes,
    as_axes,
    is_partitioned,
    mesh_of,
    shard_count,
    spec_of,
    tracks_variance,
    with_spec,
)


def moe(
    x: ArrayLike,
    w_gate: WeightLike,
    w_up: WeightLike,
    w_down: WeightLike,
    experts: ArrayLike,
    weights: ArrayLike,
    *,
    axis_name: AxisName = None,
    recipe: Recipe = DEFAULT_RECIPE,
) -> jax.Array:
    """Computes a whole layer of experts, from your router's choices to the combined result.

    Each token's result is the sum, over its k choices j, of `weights[..., j]` times the `swiglu`
    of expert `experts[..., j]`. Each expert's result is rounded to x's dtype, and the sum is in
    float32, as is that of x's gradient. No token is dropped, however uneven the routing is. The
    routing stays on the device, so new choices compile nothing, and a CUDA graph can be replayed.

    It has first derivatives in reverse mode only, for x, the three weights and `weights`. The
    backward pass keeps x and the three weights in FP8, and each choice's gate and up products.
    For the weights' gradients, x and dy are quantized a second time from their FP8 values, along
    each expert's tokens. With power-of-two scales, that changes only elements that underflow.
    With other scales, it is a second rounding. The routing weight multiplies the hidden activation
    and its gradient, so that one quantized dy serves all of a token's choices.

    Its own kernels need x in bfloat16, D and H in multiples of 128, at most 1024 experts on a
    device, and float8_e4m3fn as the forward format. In the backward pass, they also need a recipe
    with no `"bf16"` product. Any other call gets the same arithmetic from the GEMMs of
    `ragged_dot`, more slowly and in more memory. So cast x to bfloat16, under `autocast` too.

    A call without gradients sorts nothing, and reads only the chosen experts, if it has one token
    or at most half as many choices as experts.

    Args:
        x: `[..., D]`, in bfloat16, float16 or float32.
        w_gate: `[E, D, H]`. Each weight may have any of the forms that `matmul` takes. Store a
            `Quantized` with its last two axes swapped, and pass `w.mT`.
        w_up: `[E, D, H]`.
        w_down: `[E, H, D]`.
        experts: Integers `[..., k]`, from your router. An index outside `[0, E)` adds nothing,
            whatever its weight holds. One that is repeated counts each time.
        weights: Floats `[..., k]`, the routing weights.
        axis_name: Inside `shard_map`, the mesh axis or axes of expert parallelism. Each device then
            passes its own tokens and the next E of the experts, and `experts` counts over all.
        recipe: How to quantize.

    Returns:
        `[..., D]`, in x's dtype.

    Raises:
        TypeError: If an operand has another dtype, or for forward mode or a second derivative.
        ValueError: If the shapes do not fit or are symbolic, if `axis_name` is not an axis of an
            enclosing `shard_map`, or if the recipe's back end is `"cublaslt"`.

    Examples:
        >>> up = jnp.ones((3, 32, 1))
        >>> down = jnp.arange(3.0).reshape(3, 1, 1) * jnp.ones((1, 1, 32))
        >>> experts, weights = jnp.array([2, 1]), jnp.array([0.25, 0.5])
        >>> jaxbf16.moe(jnp.ones(32), up, up, down, experts, weights)[0]
        Array(1024., dtype=float32)
    """
    x = check_array("moe: x", x, FLOATS, min_ndim=1)
    given = {"w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    matrices = [check_weight(f"moe: {name}", w) for name, w in given.items()]
    gate, up, down = (w.shape for w in matrices)
    if len(gate) != 3 or not gate == up == (gate[0], x.shape[-1], gate[2]) == _swapped(down):
        raise ValueError(
            "moe: needs x[..., D], w_gate[E, D, H], w_up[E, D, H] and w_down[E, H, D], got shapes "
            f"{x.shape}, {gate}, {up} and {down}. Pass w.mT for weights stored [E, out, in]."
        )
    experts = check_indices("moe: experts", experts, min_ndim=1)
    weights = check_array("moe: weights", weights, FLOATS)
    if experts.shape != weights.shape or experts.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"moe: for x[..., D] of shape {x.shape}, experts and weights must both be [..., k], "
            f"got shapes {experts.shape} and {weights.shape}"
        )
    check_recipe("moe", recipe)
    check_backend("moe", recipe.backend, ForwardPass.native_backends)
    axes, manual = as_axes(axis_name), jax.sharding.get_abstract_mesh().manual_axes
    if not set(axes) <= set(manual) or len(set(axes)) < len(axes):
        raise ValueError(
            f"moe: axis_name must name distinct axes of an enclosing shard_map, which has "
            f"{manual}, got {axis_name!r}. Under jit, leave it out and shard the experts' axis."
        )

    x = vary(x, axes) if axes and tracks_variance(axes) else x
    of_tokens = [a[None] if x.ndim == 1 else a for a in (experts, weights.astype(F32), x)]
    [y] = Moe(recipe, Output(x.dtype), axes)(*of_tokens, *matrices)
    return y[0] if x.ndim == 1 else y


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *shape[:-3:-1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    """The operands of the backward pass, but for dy, and which gradients it must give."""

    operands: Backward
    perturbed: tuple[bool, ...] = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Moe(Layer):
    """Takes experts, weights and x, each `[*batch, *tokens, _]`, and then the three weights.

    Attributes:
        axes: The manual mesh axes over which the experts are sharded.
    """

    name = "moe"
    weight_positions = (3, 4, 5)
    weight_ndim = 3

    axes: MeshAxes

    def forward(
        self,
        perturbed: Sequence[bool],
        experts: jax.Array,
        weights: jax.Array,
        x: jax.Array,
        *matrices: Weight,
    ) -> tuple[list[jax.Array], Residuals | None]:
        check_not_symbolic(self.name, x, experts, *jax.tree.leaves(matrices))
        recipe, (_, _, for_dx, for_gate, for_up, _) = self.recipe, perturbed
        mesh, (*batch, count, _, _) = mesh_of(x, *matrices), matrices[0].shape
        on_mesh = is_partitioned(mesh)
        (gate, of_gate), (up, of_up), (down, of_down) = (
            for_gemms(w, recipe, transposed=False, may_be_gathered=on_mesh, for_dx=needed)
            for w, needed in zip(matrices, (for_dx, for_dx, any(perturbed)), strict=True)
        )
        is_few = not (any(perturbed) or self.axes) and _are_few(experts.shape[len(batch) :], count)
        rows = x if is_few else in_fp8(x, recipe)
        inputs = Inputs(self._from_all(rows, len(batch)), gate, up)
        experts, weights = self._from_all((experts, weights), len(batch))
        if self.axes:
            experts -= lax.axis_index(self.axes) * count
        numbers = lax.broadcast_to_rank(jnp.arange(count, dtype=jnp.int32), len(batch) + 1)

        # If XLA shards the experts, the products are not kept, and the backward pass remakes them.
        of_experts = (spec_of(jax.typeof(w.q.values))[-3] for w in (gate, up, down))
        is_parallel = on_mesh and any(shard_count(mesh, axes) > 1 for axes in of_experts)
        may_be_parallel = shard_count(mesh, mesh.auto_axes) > 1
        fields = 0  # Of `Kept`.
        if any(perturbed) and not is_parallel:
            fields = 2 if may_be_parallel else 1
        leaves, structure = jax.tree.flatten(Forward(experts, weights, inputs, down, numbers))
        token_ndim = experts.ndim - len(batch) - 1
        op = ForwardPass(
            recipe.backend, self.output, recipe, structure, token_ndim, fields, any(perturbed)
        )
        with weights_scope(0, 1, 2):
            y, *kept = op(*leaves)
        y = self._to_owners(y, len(batch))
        if of_down is None:
            return [y], None

        for_dw: Any = None
        if for_gate or for_up:
            is_wide = recipe.wgrad == "bf16"
            for_dw = self._from_all(x.astype(BF16), len(batch)) if is_wide else inputs.x
        operands = Backward(
            experts,
            weights,
            dy=None,
            wide_dy=None,
            x=for_dw,
            w_gate=of_gate,
            w_up=of_up,
            w_down=of_down,
            inputs=inputs if is_parallel or may_be_parallel else None,
            kept=Kept(*kept) if kept else None,
            numbers=numbers,
        )
        return [y], Residuals(operands, tuple(perturbed))

    def backward(
        self, residuals: Residuals, cotangents: Sequence[jax.Array], types: Sequence[ShapedArray]
    ) -> list[jax.Array | None]:
        recipe, operands, [dy] = self.recipe, residuals.operands, cotangents
        pairs = zip(types[1:], residuals.perturbed[1:], strict=True)
        wanted = Wanted(*(like.dtype if moves else None for like, moves in pairs))
        batch_ndim = operands.numbers.ndim - 1

        has_dw = wanted.w_down is not None
        if recipe.dgrad == "fp8" or (has_dw and recipe.wgrad != "bf16"):
            [rows] = quantizer(recipe, recipe.gradient_dtype, ROW).apply(dy)
            operands = operands._replace(dy=self._from_all(rows, batch_ndim))
        if recipe.dgrad == "bf16" or (has_dw and recipe.wgrad == "bf16"):
            operands = operands._replace(wide_dy=self._from_all(dy.astype(BF16), batch_ndim))

        leaves, structure = jax.tree.flatten(operands)
        token_ndim, specs = operands.experts.ndim - batch_ndim - 1, tuple(map(spec_of, types[3:]))
        op = BackwardPass(recipe.backend, self.output, recipe, structure, token_ndim, wanted, specs)
        with weights_scope(*(weight for _, weight in op.products)):
            found = iter(op(*leaves))
        gradients = [None if dtype is None else next(found) for dtype in wanted]
        of_tokens = [
            None if g is None else with_spec(self._to_owners(g, batch_ndim), spec_of(like))
            for g, like in zip(gradients[:2], types[1:3], strict=True)
        ]
        return [None, *of_tokens, *gradients[2:]]

    def _from_all(self, of_tokens: Any, axis: int) -> Any:
        """With `axes`, gives each array a first token axis, along which it has every device's."""
        if not self.axes:
            return of_tokens
        return jax.tree.map(lambda x: Gather(self.axes, axis)(jnp.expand_dims(x, axis)), of_tokens)

    def _to_owners(self, parts: jax.Array, axis: int) -> jax.Array:
        """Undoes `_from_all`: each device gets the sum of all the parts of its own tokens."""
        scatter = Scatter(self.axes, axis, in_order=self.recipe.batch_invariant)
        return scatter(parts).squeeze(axis) if self.axes else parts


def _are_few(choices: tuple[int, ...], count: int) -> bool:
    """Whether so few choices seldom share an expert, so that sorting them would gain nothing."""
    return math.prod(choices) <= max(choices[-1], count // 2)
