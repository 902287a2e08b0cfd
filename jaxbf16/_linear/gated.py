"""The passes of a SwiGLU: three linear layers, between which the wide arrays are never stored."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jaxbf16._linear import products
from jaxbf16._linear.factors import Weight
from jaxbf16._linear.operands import Operand, in_blocks
from jaxbf16._linear.recipe import Recipe, quantizer
from jaxbf16._linear.weight_gradient import X_BLOCKS
from jaxbf16._ops.checks import F32, FP8S
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantize_swiglu import QuantizeSwiglu, swiglu_terms
from jaxbf16._ops.quantized import COLUMN, ROW


class GatedWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


class Saved(NamedTuple):
    of_gate: products.Saved
    of_up: products.Saved  # It lacks x, which the gate's holds.
    of_down: products.Saved
    hidden: tuple[jax.Array, jax.Array] | None  # The gate's product, and up's.


@dataclasses.dataclass(frozen=True)
class Gated:
    """`x[*batch, *tokens, K]` through `GatedWeights`. Its methods are those of `Linear`."""

    recipe: Recipe
    output: Output

    @property
    def _linear(self) -> products.Linear:
        return products.Linear(self.recipe, False, self.output)

    def forward(
        self, x: jax.Array, w: GatedWeights, for_dx: bool = False, *for_dws: bool
    ) -> tuple[jax.Array, Saved]:
        linear, for_gate_or_up, for_down = self._linear, any(for_dws[:2]), any(for_dws[2:])
        for_dh = for_dx or for_gate_or_up
        shared = linear.activation(x, w.gate, for_gate_or_up)
        gate, of_gate = linear.multiply(shared, w.gate, for_dx)
        up, of_up = linear.multiply(shared._replace(for_dw=None), w.up, for_dx)
        y, of_down = linear.multiply(self._hidden(gate, up, w.down, for_down), w.down, for_dh)
        return y, Saved(of_gate, of_up, of_down, (gate, up) if for_dh else None)

    def backward(
        self, saved: Saved, dy: jax.Array, x_type: Any, *w_types: Any
    ) -> tuple[jax.Array | None, ...]:
        linear, (gate_type, up_type, down_type) = self._linear, w_types
        if saved.hidden is None:  # Only the last weight has a gradient.
            return None, None, None, linear.backward(saved.of_down, dy, x_type, down_type)[1]
        dh, d_down = linear.backward(saved.of_down, dy, jax.typeof(saved.hidden[0]), down_type)
        assert dh is not None
        token_ndim = x_type.ndim - gate_type.ndim + 1
        of_gate, of_up = self._hidden_gradients(saved.of_gate, (*saved.hidden, dh), token_ndim)

        def pulled_back(own: products.Saved, gradient: Operand, w_type: Any) -> tuple[Any, Any]:
            is_stored = w_type.dtype in FP8S  # Then it gets no gradient, though the other may.
            own = own._replace(x=None if is_stored else saved.of_gate.x)
            return linear.pull_back(own, gradient, x_type, w_type)

        dx_gate, d_gate = pulled_back(saved.of_gate, of_gate, gate_type)
        dx_up, d_up = pulled_back(saved.of_up, of_up, up_type)
        if dx_gate is None:
            return None, d_gate, d_up, d_down
        return (dx_gate.astype(F32) + dx_up.astype(F32)).astype(x_type.dtype), d_gate, d_up, d_down

    def _hidden(self, gate: jax.Array, up: jax.Array, down: Weight, for_dw: bool) -> Operand:
        """`Linear.activation` of `silu(gate) * up`, in one pass where it gives FP8 alone."""
        recipe, dtype = self.recipe, self.recipe.forward_dtype
        if for_dw and self._linear.keeps_blocks(gate, down):
            op = QuantizeSwiglu.like(quantizer(recipe, dtype, ROW, X_BLOCKS[recipe.wgrad]))
            return in_blocks(op, (gate, up), gate.ndim - len(down.shape) + 1)[0]
        if for_dw or products.has_few_tokens(gate, down):
            return self._linear.activation(swiglu_terms(gate, up)[0], down, for_dw)
        return Operand(QuantizeSwiglu.like(quantizer(recipe, dtype, ROW)).apply(gate, up)[0], None)

    def _hidden_gradients(
        self, saved: products.Saved, arrays: tuple[jax.Array, ...], token_ndim: int
    ) -> list[Operand]:
        """`Linear.gradient` for the gate and for up, from their products and dh. Likewise."""
        recipe = self.recipe
        if isinstance(saved.x, tuple) and recipe.dgrad == "fp8":
            op = QuantizeSwiglu.like(quantizer(recipe, recipe.gradient_dtype, ROW, COLUMN), terms=2)
            return in_blocks(op, arrays, token_ndim)
        return [self._linear.gradient(saved, term, token_ndim) for term in swiglu_terms(*arrays)]
