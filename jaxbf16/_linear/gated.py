"""The passes of a SwiGLU: three linear layers, between which the wide arrays are never stored."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from jaxbf16._linear import products
from jaxbf16._linear.blocked import Blocked, in_blocks
from jaxbf16._linear.factors import Weight
from jaxbf16._linear.recipe import Recipe, quantizer
from jaxbf16._linear.weight_gradient import X_BLOCKS
from jaxbf16._ops.checks import F32, FP8S
from jaxbf16._ops.cuda_gemm import FEW_ROWS
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantize_swiglu import QuantizeSwiglu, swiglu_terms
from jaxbf16._ops.quantized import COLUMN, ROW, Block, Quantized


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
        linear, recipe, token_ndim = self._linear, self.recipe, x.ndim - len(w.gate.shape) + 1
        for_dw, for_down = any(for_dws[:2]), any(for_dws[2:])
        gate, of_gate = linear.forward(x, w.gate, for_dx, for_dw)
        up, of_up = linear.forward(x, w.up, for_dx, for_dw)

        h: jax.Array | Quantized | Blocked
        if for_down and linear.keeps_blocks(gate, w.down):
            [h] = self._blocked(
                (gate, up), recipe.forward_dtype, X_BLOCKS[recipe.wgrad], token_ndim
            )
        elif not for_down and math.prod(x.shape[-token_ndim - 1 : -1]) > FEW_ROWS:
            [h] = QuantizeSwiglu.like(quantizer(recipe, recipe.forward_dtype, ROW), 1).apply(
                gate, up
            )
        else:
            [h] = swiglu_terms(gate, up)
        y, of_down = linear.forward(h, w.down, for_dx or for_dw, for_down)
        return y, Saved(
            of_gate, of_up._replace(x=None), of_down, (gate, up) if for_dx or for_dw else None
        )

    def backward(
        self, saved: Saved, dy: jax.Array, x_type: Any, *w_types: Any
    ) -> tuple[jax.Array | None, ...]:
        linear, recipe = self._linear, self.recipe
        if saved.hidden is None:  # Only the last weight has a gradient.
            return None, None, None, linear.backward(saved.of_down, dy, x_type, w_types[2])[1]
        dh, d_down = linear.backward(saved.of_down, dy, jax.typeof(saved.hidden[0]), w_types[2])
        assert dh is not None

        terms: Sequence[Blocked | jax.Array]
        if isinstance(saved.of_gate.x, tuple) and recipe.dgrad == "fp8":
            token_ndim = x_type.ndim - w_types[0].ndim + 1
            terms = self._blocked((*saved.hidden, dh), recipe.gradient_dtype, COLUMN, token_ndim)
        else:
            terms = swiglu_terms(*saved.hidden, dh)

        def through(own: products.Saved, term: Any, w_type: Any) -> tuple[Any, Any]:
            is_stored = w_type.dtype in FP8S  # Then it gets no gradient, though the other may.
            own = own._replace(x=None if is_stored else saved.of_gate.x)
            return linear.backward(own, term, x_type, w_type)

        of_gate, d_gate = through(saved.of_gate, terms[0], w_types[0])
        of_up, d_up = through(saved.of_up, terms[1], w_types[1])
        if of_gate is None:
            return None, d_gate, d_up, d_down
        return (of_gate.astype(F32) + of_up.astype(F32)).astype(x_type.dtype), d_gate, d_up, d_down

    def _blocked(
        self, arrays: tuple[jax.Array, ...], dtype: DTypeLike, block: Block, token_ndim: int
    ) -> list[Blocked]:
        op = QuantizeSwiglu.like(quantizer(self.recipe, dtype, ROW, block), len(arrays) - 1)
        return in_blocks(op, arrays, token_ndim)
