"""`swiglu`: a gated feed-forward layer, whose hidden activation is only ever stored in FP8."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jaxbf16._core.checks import check_array
from jaxbf16._core.dtypes import BF16, FLOATS, DType, Shaped
from jaxbf16._core.quantized import BLOCK, COLUMN, ROW, Block, Quantized
from jaxbf16._layers import few_tokens
from jaxbf16._layers.layer import Layer
from jaxbf16._layers.matmul import (
    Matmul,
    Operand,
    Residuals,
    TokenBlocks,
    for_token_gemms,
    has_few_tokens,
    quantize_both_ways,
    quantize_tokens,
)
from jaxbf16._layers.matmuls import Matmuls, SharedResiduals
from jaxbf16._layers.recipe import DEFAULT_RECIPE, X_BLOCKS, Recipe, check_recipe, in_fp8, quantizer
from jaxbf16._layers.weights import GemmWeight, Weight, WeightLike, check_weight
from jaxbf16._ops.gemm.swiglu import SwigluGemm
from jaxbf16._ops.gemm.swiglu_gradient import SwigluGradientGemm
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
    """Computes a gated feed-forward layer, `(silu(x @ w_gate) * (x @ w_up)) @ w_down`.

    Each product has the precision and the derivatives of `matmul`. The hidden activation and the
    gradients of the first two products are computed in float32, rounded to x's dtype, and
    quantized.

    It takes less memory than three `matmul`s. The backward pass keeps x once, keeps the first two
    products, and recomputes the hidden activation from them. With x in bfloat16, that activation
    and those gradients are only ever stored in FP8, unless the recipe has a `"bf16"` product or
    shards may cut the blocks of tokens. Where the shapes allow, a GEMM's epilogue quantizes them.

    For decoding, the layer is two kernel launches that overlap, on the conditions of `matmuls`.

    Args:
        x: `[..., K]`, in bfloat16, float16 or float32.
        w_gate: `[K, H]`. Each weight may have any of the forms that `matmul` takes.
        w_up: `[K, H]`.
        w_down: `[H, N]`.
        recipe: How to quantize.

    Returns:
        `[..., N]`, in x's dtype.

    Raises:
        TypeError: If an operand has another dtype.
        ValueError: If the shapes do not fit.

    Examples:
        >>> jaxbf16.swiglu(jnp.ones(32), jnp.ones((32, 1)), jnp.ones((32, 1)), jnp.ones((1, 2)))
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SwigluResiduals:
    """What the forward pass keeps.

    Attributes:
        products: The gate's product and up's, unless only the last weight has a gradient. The
            hidden activation follows from them, and so is not kept beside them.
        hidden_for_dw: The form in which the backward pass recomputes that activation, if it does.
    """

    of_products: SharedResiduals
    of_down: Residuals
    products: Sequence[jax.Array] | None
    hidden_for_dw: Literal["blocks", "array", None] = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Swiglu(Layer):
    """Takes `x[*batch, *tokens, K]`, and then the weights of the gate, up and down projections.

    Attributes:
        transposed: For each weight, as for `Matmul`.
    """

    name = "swiglu"
    weight_positions = (1, 2, 3)

    transposed: tuple[bool, ...] = (False, False, False)

    @property
    def _down(self) -> Matmul:
        return Matmul(self.recipe, self.output, self.transposed[2])

    def _first_two(self, dtype: DType) -> Matmuls:
        output = dataclasses.replace(self.output, dtype=dtype, spec=None)
        parts = [Matmul(self.recipe, output, own) for own in self.transposed[:2]]
        return Matmuls.of(parts, places=(-3, -2))

    def one_call(self, x: Shaped, *weights: Weight) -> Callable[..., list[jax.Array]] | None:
        parts = [*self._first_two(x.dtype).parts, self._down]
        if not few_tokens.serves(x, parts, weights):
            return None
        return functools.partial(few_tokens.gated, parts)

    def forward(
        self, perturbed: Sequence[bool], x: jax.Array, w_gate: Weight, w_up: Weight, w_down: Weight
    ) -> tuple[list[jax.Array], SwigluResiduals]:
        first_two, (for_dx, for_gate, for_up, for_down) = self._first_two(x.dtype), perturbed
        for_dh = for_dx or for_gate or for_up
        keeps_hidden = for_down and not for_dh
        shared = first_two.parts[0].prepare_x(x, w_gate, for_gate or for_up)
        # `_prepare_hidden` may leave the sigmoid to XLA, whose last bits are not our kernels'.
        if self.recipe.batch_invariant or (
            isinstance(shared.for_weight, Quantized) and not keeps_hidden
        ):
            products, hidden, of_products = self._fused(first_two, shared, (w_gate, w_up), for_dx)
            if keeps_hidden:
                hidden = hidden._replace(for_dw=self._prepare_hidden(products, w_down, True).for_dw)
        else:
            products, of_products = first_two.multiply(shared, (w_gate, w_up), for_dx)
            hidden = self._prepare_hidden(products, w_down, keeps_hidden)
        y, of_down = self._down.multiply(hidden, w_down, for_dh)
        if not for_dh:
            return [y], SwigluResiduals(of_products, of_down, None, None)
        in_blocks = self._down.keeps_blocks(products[0], w_down)
        hidden_for_dw: Any = ("blocks" if in_blocks else "array") if for_down else None
        return [y], SwigluResiduals(of_products, of_down, products, hidden_for_dw)

    def backward(
        self,
        residuals: SwigluResiduals,
        cotangents: Sequence[jax.Array],
        types: Sequence[ShapedArray],
    ) -> list[jax.Array | None]:
        down, products, (x_type, *_, down_type) = self._down, residuals.products, types
        if products is None:  # Only the last weight has a gradient.
            _, d_down = down.backward(residuals.of_down, cotangents, [x_type, down_type])
            return [None, None, None, d_down]
        first_two, h_type = self._first_two(x_type.dtype), jax.typeof(products[0])
        token_ndim = first_two.token_ndim(types)
        dy = down.prepare_dy(cotangents[0], residuals.hidden_for_dw == "blocks", token_ndim)
        dys, hidden = self._prepare_gradients(residuals, dy, down_type, token_ndim)
        d_down = None if hidden is None else down.dw(hidden, dy, h_type, down_type)
        others = first_two.pull_back(residuals.of_products, dict(enumerate(dys)), types[:3])
        return [*others, d_down]

    def jvp(
        self,
        residuals: SwigluResiduals,
        tangents: Sequence[jax.Array | None],
        types: Sequence[ShapedArray],
    ) -> list[jax.Array]:
        x_type, gate_type, _, down_type = types
        of_down, dh = residuals.of_down, None
        if residuals.products:
            first_two = self._first_two(x_type.dtype)
            moving = first_two.jvp(residuals.of_products, tangents[:3], types[:3])
            [h], [dh] = jax.jvp(swiglu_terms, list(residuals.products), moving)
            of_down = of_down._replace(x=h)
        width = gate_type.shape[-2 if self.transposed[0] else -1]
        h_type = x_type.update(shape=(*x_type.shape[:-1], width))
        return self._down.jvp(of_down, [dh, tangents[3]], [h_type, down_type])

    def _fused(
        self, first_two: Matmuls, x: Operand, weights: Sequence[Weight], for_dx: bool
    ) -> tuple[list[jax.Array], Operand, SharedResiduals]:
        """The two products and the hidden activation in 1x128 blocks, from one GEMM."""
        recipe, parts, output = self.recipe, first_two.parts, first_two.output
        rows = in_fp8(x.for_weight, recipe)
        forward, backward = zip(
            *(part.prepare_w(x, w, for_dx) for part, w in zip(parts, weights, strict=True)),
            strict=True,
        )
        gemms = tuple(parts[0].forward_gemm(rows, w) for w in forward)
        op = SwigluGemm(recipe.backend, output, gemms, self._to_hidden(ROW))
        with first_two.scope(0, 1):
            *products, values, scales = op(*jax.tree.leaves((rows, forward)))
        hidden = Operand(Quantized(values, scales, ROW), None)
        return products, hidden, SharedResiduals(x.for_dw, list(backward))

    def _to_hidden(self, rows: Block | None, columns: Block | None = None) -> QuantizeSwiglu:
        return QuantizeSwiglu.like(quantizer(self.recipe, self.recipe.forward_dtype, rows, columns))

    def _prepare_hidden(self, products: Sequence[jax.Array], down: Weight, for_dw: bool) -> Operand:
        """`Matmul.prepare_x` for `silu(gate) * up`. It takes one pass if only FP8 is needed."""
        gate = products[0]
        if for_dw and self._down.keeps_blocks(gate, down):
            op = self._to_hidden(ROW, X_BLOCKS[self.recipe.wgrad])
            return quantize_both_ways(op, products, gate.ndim - len(down.shape) + 1)[0]
        if for_dw or has_few_tokens(gate, down):
            return self._down.prepare_x(swiglu_terms(*products)[0], down, for_dw)
        return Operand(self._to_hidden(ROW).apply(*products)[0], None)

    def _prepare_gradients(
        self, residuals: SwigluResiduals, dy: Operand, w_type: ShapedArray, token_ndim: int
    ) -> tuple[list[Operand], TokenBlocks | jax.Array | None]:
        """`Matmul.prepare_dy` for the gate and for up, and the hidden activation for its dw.

        If only FP8 is needed, the two products are read once.
        """
        recipe, x_in_blocks = self.recipe, isinstance(residuals.of_products.x, TokenBlocks)
        products, w, hidden, to_blocks = residuals.products, residuals.of_down.w, None, None
        assert products
        assert w is not None
        if residuals.hidden_for_dw == "blocks":
            to_blocks = self._to_hidden(None, X_BLOCKS[recipe.wgrad])
        elif residuals.hidden_for_dw:
            [hidden] = swiglu_terms(*products)
            hidden = hidden.astype(BF16) if recipe.wgrad == "bf16" else hidden
        if x_in_blocks and isinstance(w, GemmWeight):
            both_ways = quantizer(recipe, recipe.gradient_dtype, ROW, COLUMN)
            op = QuantizeSwiglu.like(both_ways, terms=2, of_product=to_blocks and to_blocks.plain())
            results = self._quantize_gradients(op, products, dy, w, w_type, token_ndim)
            if to_blocks:
                hidden = results[4]
            return [Operand(*results[:2]), Operand(*results[2:4])], hidden
        if to_blocks:
            [hidden] = quantize_tokens(to_blocks, products, token_ndim)
        terms = swiglu_terms(*products, self._down.dx(dy, w, jax.typeof(products[0]), w_type))
        return [self._down.prepare_dy(term, x_in_blocks, token_ndim) for term in terms], hidden

    def _quantize_gradients(
        self,
        op: QuantizeSwiglu,
        products: Sequence[jax.Array],
        dy: Operand,
        w: GemmWeight,
        w_type: ShapedArray,
        token_ndim: int,
    ) -> list[Any]:
        """`quantize_tokens` for the products and dh, if possible in the epilogue of dh's GEMM."""
        h_type = jax.typeof(products[0])
        if not isinstance(dy.for_weight, Quantized) or h_type.shape[-2] % BLOCK:
            dh = self._down.dx(dy, w, h_type, w_type)
            return quantize_tokens(op, (*products, dh), token_ndim)
        op = dataclasses.replace(op, row_ndim=token_ndim)
        gemm = self._down.weight_gemm(dy.for_weight, w, Output(h_type.dtype))
        fused = SwigluGradientGemm(
            self.recipe.backend, self.output.of_gradient(h_type), (gemm,), op
        )
        results = fused(*jax.tree.leaves((dy.for_weight, w)), *products)
        return for_token_gemms(op.paired(results), h_type.shape, token_ndim)
