"""The three products of a linear layer, and what the forward one keeps for the other two."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from jaxbf16._linear.factors import Factor, Weight, factors
from jaxbf16._linear.operands import ByToken, Operand, in_blocks
from jaxbf16._linear.recipe import Recipe, quantizer
from jaxbf16._linear.weight_gradient import X_BLOCKS, QuantizedWeightGradient, WeightGradient
from jaxbf16._linear.weight_product import WeightProduct
from jaxbf16._ops.bf16_gemm import Bf16Gemm, Labels
from jaxbf16._ops.checks import BF16
from jaxbf16._ops.cuda_gemm import FEW_ROWS
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantized import BLOCK, COLUMN, ROW, Quantized
from jaxbf16._ops.sharding.plan import numbered
from jaxbf16._ops.sharding.types import is_partitioned, mesh_of, shard_count, spec_of

# Automatic axes are taken to shard a sequence no finer than this, or else in whole blocks. So a
# sequence of 2048 is kept in FP8 on a mesh of any size.
MOST_SEQUENCE_SHARDS = 16


class Saved(NamedTuple):
    """Operands of the backward products. None where one is not needed."""

    x: ByToken | jax.Array | None
    w: Factor | jax.Array | None


@dataclasses.dataclass(frozen=True)
class Linear:
    """`x[*batch, *tokens, K] @ w[*batch, K, N]`, or with `transposed`, `w[*batch, N, K].mT`.

    There is at least one token axis.
    """

    recipe: Recipe
    transposed: bool
    output: Output

    def forward(
        self, x: jax.Array, w: Weight, for_dx: bool = False, for_dw: bool = False
    ) -> tuple[jax.Array, Saved]:
        return self.multiply(self.activation(x, w, for_dw), w, for_dx)

    def backward(
        self, saved: Saved, dy: jax.Array, x_type: Any, w_type: Any
    ) -> tuple[jax.Array | None, jax.Array | None]:
        """dx and dw, each with the dtype and sharding of its operand's type."""
        gradient = self.gradient(saved, dy, x_type.ndim - w_type.ndim + 1)
        return self.pull_back(saved, gradient, x_type, w_type)

    # Each pass has two steps, so that a layer can share the first, or fuse it with other work.

    def activation(self, x: jax.Array, w: Weight, for_dw: bool) -> Operand:
        recipe, token_ndim = self.recipe, x.ndim - len(w.shape) + 1
        if for_dw and self.keeps_blocks(x, w):
            op = quantizer(recipe, recipe.forward_dtype, ROW, X_BLOCKS[recipe.wgrad])
            return in_blocks(op, [x], token_ndim)[0]
        if for_dw:  # For FP8, each device blocks its own tokens in the backward pass.
            return Operand(x, x.astype(BF16) if recipe.wgrad == "bf16" else x)
        if has_few_tokens(x, w):
            return Operand(x, None)
        return Operand(quantizer(recipe, recipe.forward_dtype, ROW).apply(x)[0], None)

    def multiply(self, x: Operand, w: Weight, for_dx: bool) -> tuple[jax.Array, Saved]:
        on_mesh = is_partitioned(mesh_of(x, w))
        factor, saved_w = factors(
            w, self.recipe, transposed=self.transposed, may_be_gathered=on_mesh, for_dx=for_dx
        )
        y = self._product(x.for_weight, self.recipe.forward_dtype, factor, self.output)
        return y, Saved(x.for_dw, saved_w)

    def gradient(self, saved: Saved, dy: jax.Array, token_ndim: int) -> Operand:
        """dy in the forms that match what was saved."""
        if not isinstance(saved.x, tuple):
            return Operand(dy, dy)
        op = quantizer(self.recipe, self.recipe.gradient_dtype, ROW, COLUMN)
        [blocked] = in_blocks(op, [dy], token_ndim)
        return blocked._replace(for_weight=dy) if self.recipe.dgrad == "bf16" else blocked

    def pull_back(
        self, saved: Saved, dy: Operand, x_type: Any, w_type: Any
    ) -> tuple[jax.Array | None, jax.Array | None]:
        dw = None if saved.x is None else self._dw(saved.x, dy.for_dw, x_type, w_type)
        dx = None if saved.w is None else self._dx(dy.for_weight, saved.w, x_type, w_type)
        return dx, dw

    def keeps_blocks(self, x: jax.Array, w: Weight) -> bool:
        """Whether x is kept for dw in FP8. It is not if shards may cut its blocks of tokens.

        Automatic shardings are not known yet, so this takes the worst that they could be.
        """
        if self.recipe.wgrad == "bf16":
            return False
        mesh = mesh_of(x, w)
        if not (is_partitioned(mesh) or mesh.explicit_axes):
            return True
        length = x.shape[-2]
        automatic = math.gcd(length, shard_count(mesh, mesh.auto_axes))
        if x.ndim > len(w.shape):
            automatic = min(automatic, MOST_SEQUENCE_SHARDS)
        explicit = {*spec_of(jax.typeof(x))[-2], *(self.output.spec or [(), ()])[-2]}
        return length % (BLOCK * automatic * shard_count(mesh, explicit)) == 0

    def _dw(self, x: Any, dy: Any, x_type: Any, w_type: Any) -> jax.Array:
        """x and dy are both `ByToken`, or both arrays."""
        recipe, output = self.recipe, self.output.of_gradient(w_type)
        if isinstance(x, tuple):
            token_ndim = x[0].ndim - w_type.ndim + 1
            op = QuantizedWeightGradient("xla", output, recipe, token_ndim, self.transposed)
            return op(*x, *dy)[0]
        if recipe.wgrad == "bf16":
            x_axes, w_axes, y_axes = self._labels(x_type, w_type)
            return Bf16Gemm("xla", output, x_axes, y_axes, w_axes)(x, dy.astype(BF16))[0]
        token_ndim = x.ndim - w_type.ndim + 1
        return WeightGradient("xla", output, recipe, token_ndim, self.transposed)(x, dy)[0]

    def _dx(self, dy: Any, w: Factor | jax.Array, x_type: Any, w_type: Any) -> jax.Array:
        """dy is an array if w is."""
        output = self.output.of_gradient(x_type)
        if isinstance(w, Factor):
            return self._product(dy, self.recipe.gradient_dtype, w, output)
        x_axes, w_axes, y_axes = self._labels(x_type, w_type)
        return Bf16Gemm("xla", output, y_axes, w_axes, x_axes)(dy.astype(BF16), w)[0]

    def _labels(self, x_type: Any, w_type: Any) -> tuple[Labels, Labels, Labels]:
        """Of the axes of x, w and y."""
        leading = numbered("axis", range(x_type.ndim - 1))
        matrix = "nk" if self.transposed else "kn"
        return (*leading, "k"), (*leading[: w_type.ndim - 2], *matrix), (*leading, "n")

    def _product(
        self, x: Quantized | jax.Array, dtype: DTypeLike, w: Factor, output: Output
    ) -> jax.Array:
        to_rows = None if isinstance(x, Quantized) else quantizer(self.recipe, dtype, ROW)
        token_ndim = len(x.shape) - len(w.q.shape) + 1
        op = WeightProduct(self.recipe.backend, output, token_ndim, w.dtype, w.swapped, to_rows)
        return op(*jax.tree.leaves((x, w)))[0]


def has_few_tokens(x: jax.Array, w: Weight) -> bool:
    """Then their product quantizes them as it goes."""
    return math.prod(x.shape[len(w.shape) - 2 : -1]) <= FEW_ROWS
