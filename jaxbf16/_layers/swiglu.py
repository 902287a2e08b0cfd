"""`swiglu`: a gated feed-forward layer, whose hidden activation is only ever stored in FP8."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxbf16._core.checks import check_array
from jaxbf16._core.dtypes import F32, FLOATS, FP8S
from jaxbf16._core.quantized import COLUMN, ROW
from jaxbf16._layers.layer import Layer
from jaxbf16._layers.matmul import (
    Matmul,
    Operand,
    Residuals,
    TokenBlocks,
    has_few_tokens,
    quantize_both_ways,
)
from jaxbf16._layers.recipe import DEFAULT_RECIPE, X_BLOCKS, Recipe, check_recipe, quantizer
from jaxbf16._layers.weights import Weight, WeightLike, check_weight
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantize_swiglu import QuantizeSwiglu, swiglu_terms


def swiglu(
    x: ArrayLike,
    w_gate: WeightLike,
    w_up: WeightLike,
    w_down: WeightLike,
    *,
    recipe: Recipe = DEFAULT_RECIPE,
) -> jax.Array:
    """Computes `(silu(x @ w_gate) * (x @ w_up)) @ w_down`, with each product as in `matmul`.

    The hidden activation and its two gradients are computed in float32, rounded to x's dtype, and
    quantized, without being stored wide. Only the two products are kept wide for the backward pass.

    Args:
        x: `[..., K]`, in bfloat16, float16 or float32.
        w_gate: `[K, H]`, in any of the forms that `matmul` takes.
        w_up: `[K, H]`.
        w_down: `[H, N]`.
        recipe: How to quantize.

    Returns:
        `[..., N]`, in x's dtype.

    >>> swiglu(jnp.ones(32), jnp.ones((32, 1)), jnp.ones((32, 1)), jnp.ones((1, 2)))
    Array([1024., 1024.], dtype=float32)
    """
    x = check_array("swiglu: x", x, FLOATS, min_ndim=1)
    given = {"w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    weights = [check_weight(f"swiglu: {name}", w) for name, w in given.items()]
    check_recipe("swiglu", recipe)
    gate, up, down = (w.shape for w in weights)
    if not (len(gate) == len(down) == 2 and gate == up == (x.shape[-1], down[0])):
        raise ValueError(
            "swiglu: needs x[..., K], w_gate[K, H], w_up[K, H] and w_down[H, N], got shapes "
            f"{x.shape}, {gate}, {up} and {down}. Pass w.mT for a weight stored [out, in]."
        )
    [y] = Swiglu(recipe, Output(x.dtype))(x[None] if x.ndim == 1 else x, *weights)
    return y[0] if x.ndim == 1 else y


class SwigluResiduals(NamedTuple):
    of_gate: Residuals
    of_up: Residuals  # It lacks x, which the gate's holds.
    of_down: Residuals
    hidden: tuple[jax.Array, jax.Array] | None  # The gate's product, and up's.


@dataclasses.dataclass(frozen=True)
class Swiglu(Layer):
    """Takes `x[*batch, *tokens, K]`, and then the weights of the gate, up and down projections."""

    name = "swiglu"
    weight_positions = (1, 2, 3)

    @property
    def _matmul(self) -> Matmul:
        return Matmul(self.recipe, self.output)

    def forward(
        self, perturbed: Sequence[bool], x: jax.Array, w_gate: Weight, w_up: Weight, w_down: Weight
    ) -> tuple[list[jax.Array], SwigluResiduals]:
        matmul, (for_dx, for_gate, for_up, for_down) = self._matmul, perturbed
        for_dh = for_dx or for_gate or for_up
        shared = matmul.prepare_x(x, w_gate, for_gate or for_up)
        gate, of_gate = matmul.multiply(shared, w_gate, for_dx)
        up, of_up = matmul.multiply(shared._replace(for_dw=None), w_up, for_dx)
        hidden = self._prepare_hidden(gate, up, w_down, for_down)
        y, of_down = matmul.multiply(hidden, w_down, for_dh)
        return [y], SwigluResiduals(of_gate, of_up, of_down, (gate, up) if for_dh else None)

    def backward(
        self,
        residuals: SwigluResiduals,
        cotangents: Sequence[jax.Array],
        types: Sequence[ShapedArray],
    ) -> tuple[jax.Array | None, ...]:
        matmul, (x_type, gate_type, up_type, down_type) = self._matmul, types
        of_gate, of_up, of_down, hidden = residuals
        if hidden is None:  # Only the last weight has a gradient.
            return None, None, None, matmul.backward(of_down, cotangents, [x_type, down_type])[1]
        dh, d_down = matmul.backward(of_down, cotangents, [jax.typeof(hidden[0]), down_type])
        assert dh is not None
        token_ndim = x_type.ndim - gate_type.ndim + 1
        dy_gate, dy_up = self._prepare_gradients(of_gate, (*hidden, dh), token_ndim)

        def pull_back(
            own: Residuals, dy: Operand, w_type: ShapedArray
        ) -> tuple[jax.Array | None, jax.Array | None]:
            is_stored = w_type.dtype in FP8S  # Then it gets no gradient, though the other may.
            own = own._replace(x=None if is_stored else of_gate.x)
            return matmul.pull_back(own, dy, x_type, w_type)

        dx_gate, d_gate = pull_back(of_gate, dy_gate, gate_type)
        dx_up, d_up = pull_back(of_up, dy_up, up_type)
        if dx_gate is None or dx_up is None:
            return None, d_gate, d_up, d_down
        return (dx_gate.astype(F32) + dx_up.astype(F32)).astype(x_type.dtype), d_gate, d_up, d_down

    def jvp(
        self,
        residuals: SwigluResiduals,
        tangents: Sequence[jax.Array | None],
        types: Sequence[ShapedArray],
    ) -> list[jax.Array]:
        matmul, (x_type, gate_type, up_type, down_type) = self._matmul, types
        (of_gate, of_up, of_down, hidden), (dx, d_gate, d_up, d_down) = residuals, tangents

        def moved(own: Residuals, dw: jax.Array | None, like: jax.Array) -> jax.Array:
            if dx is None and dw is None:
                return jnp.zeros_like(like)
            return matmul.jvp(own._replace(x=of_gate.x), [dx, dw], [x_type, up_type])[0]

        dh = None
        if hidden:
            moving = moved(of_gate, d_gate, hidden[0]), moved(of_up, d_up, hidden[1])
            _, [dh] = jax.jvp(swiglu_terms, hidden, moving)
        h_type = x_type.update(shape=(*x_type.shape[:-1], gate_type.shape[-1]))
        return matmul.jvp(of_down, [dh, d_down], [h_type, down_type])

    def _prepare_hidden(
        self, gate: jax.Array, up: jax.Array, down: Weight, for_dw: bool
    ) -> Operand:
        """`Matmul.prepare_x` for `silu(gate) * up`. It takes one pass if only FP8 is needed."""
        recipe, dtype = self.recipe, self.recipe.forward_dtype
        if for_dw and self._matmul.keeps_blocks(gate, down):
            op = QuantizeSwiglu.like(quantizer(recipe, dtype, ROW, X_BLOCKS[recipe.wgrad]))
            return quantize_both_ways(op, (gate, up), gate.ndim - len(down.shape) + 1)[0]
        if for_dw or has_few_tokens(gate, down):
            return self._matmul.prepare_x(swiglu_terms(gate, up)[0], down, for_dw)
        return Operand(QuantizeSwiglu.like(quantizer(recipe, dtype, ROW)).apply(gate, up)[0], None)

    def _prepare_gradients(
        self, of_gate: Residuals, arrays: Sequence[jax.Array], token_ndim: int
    ) -> list[Operand]:
        """`Matmul.prepare_dy` for the gate and for up. It takes one pass if only FP8 is needed.

        `arrays` holds the results of those two products, and the hidden activation's gradient.
        """
        recipe = self.recipe
        if isinstance(of_gate.x, TokenBlocks) and recipe.dgrad == "fp8":
            op = QuantizeSwiglu.like(quantizer(recipe, recipe.gradient_dtype, ROW, COLUMN), terms=2)
            return quantize_both_ways(op, arrays, token_ndim)
        terms = swiglu_terms(*arrays)
        return [self._matmul.prepare_dy(of_gate, term, token_ndim) for term in terms]
