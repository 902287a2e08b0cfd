"""The three products of a linear layer, and what the forward one keeps for the other two."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from jaxbf16._linear.blocked import Blocked, ByToken, in_blocks
from jaxbf16._linear.factors import Factor, Weight, factors, in_bf16
from jaxbf16._linear.recipe import Recipe, quantizer
from jaxbf16._linear.weight_gradient import (
    X_BLOCKS,
    QuantizedWeightGradient,
    WeightGradient,
)
from jaxbf16._linear.weight_product import WeightProduct
from jaxbf16._ops.bf16_gemm import Bf16Gemm, numbered
from jaxbf16._ops.checks import BF16
from jaxbf16._ops.cuda_gemm import FEW_ROWS
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantized import BLOCK, COLUMN, ROW, Block, Quantized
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
        self,
        x: jax.Array | Quantized | Blocked,
        w: Weight,
        for_dx: bool = False,
        for_dw: bool = False,
    ) -> tuple[jax.Array, Saved]:
        """x can come quantized: `Blocked` if `for_dw`, and else in rows."""
        recipe, dtype = self.recipe, self.recipe.forward_dtype
        mesh = mesh_of(*map(jax.typeof, jax.tree.leaves((x, w))))
        rows, saved_x = (
            x
            if isinstance(x, Blocked)
            else (x, None)
            if isinstance(x, Quantized)
            else self._prepared(x, w, for_dw)
        )

        direct, other = factors(w, recipe, is_partitioned(mesh))
        w_forward, w_backward = (direct, other) if self.transposed else (other, direct)
        saved_w: Factor | jax.Array | None = w_backward if for_dx else None
        if for_dx and recipe.dgrad == "bf16":
            saved_w = in_bf16(w)
        return self._product(rows, dtype, w_forward, self.output), Saved(saved_x, saved_w)

    def backward(
        self, saved: Saved, dy: jax.Array | Blocked, x_type: Any, w_type: Any
    ) -> tuple[jax.Array | None, jax.Array | None]:
        """dx and dw, each with the dtype and sharding of its operand's type."""
        recipe, token_ndim = self.recipe, x_type.ndim - w_type.ndim + 1
        of_dx, of_dw = (
            Output(like.dtype, spec_of(like), self.output.bf16_sums) for like in (x_type, w_type)
        )
        leading = numbered("axis", range(x_type.ndim - 1))
        x_axes, y_axes = (*leading, "k"), (*leading, "n")
        w_axes = (*leading[:-token_ndim], *("nk" if self.transposed else "kn"))

        if isinstance(dy, Blocked):
            both = dy
        elif isinstance(saved.x, tuple):
            both = self._blocked(dy, recipe.gradient_dtype, token_ndim, COLUMN)
        else:
            both = None
        wide: Any = dy  # Only a product that needs it reads this.
        dx = dw = None
        if isinstance(saved.x, tuple):
            assert both
            contracted = saved.x[0].ndim - w_type.ndim + 1
            op = QuantizedWeightGradient("xla", of_dw, recipe, contracted, self.transposed)
            [dw] = op(*saved.x, *both.by_token)
        elif saved.x is not None and recipe.wgrad == "bf16":
            [dw] = Bf16Gemm("xla", of_dw, x_axes, y_axes, w_axes)(saved.x, wide.astype(BF16))
        elif saved.x is not None:
            [dw] = WeightGradient("xla", of_dw, recipe, token_ndim, self.transposed)(saved.x, wide)
        if isinstance(saved.w, Factor):
            dx = self._product(both.rows if both else wide, recipe.gradient_dtype, saved.w, of_dx)
        elif saved.w is not None:
            [dx] = Bf16Gemm("xla", of_dx, y_axes, w_axes, x_axes)(wide.astype(BF16), saved.w)
        return dx, dw

    def keeps_blocks(self, x: jax.Array, w: Weight) -> bool:
        """Whether x is kept for dw in FP8. It is not if shards may cut its blocks of tokens.

        Automatic shardings are not known yet, so this takes the worst that they could be.
        """
        mesh = mesh_of(*map(jax.typeof, jax.tree.leaves((x, w))))
        if self.recipe.wgrad == "bf16" or not (is_partitioned(mesh) or mesh.explicit_axes):
            return self.recipe.wgrad != "bf16"
        length = x.shape[-2]
        automatic = math.gcd(length, shard_count(mesh, mesh.auto_axes))
        if x.ndim > len(w.shape):
            automatic = min(automatic, MOST_SEQUENCE_SHARDS)
        explicit = {*spec_of(jax.typeof(x))[-2], *(self.output.spec or [(), ()])[-2]}
        return length % (BLOCK * automatic * shard_count(mesh, explicit)) == 0

    def _prepared(
        self, x: jax.Array, w: Weight, for_dw: bool
    ) -> tuple[Quantized | jax.Array, ByToken | jax.Array | None]:
        """x for the forward product, and what dw needs of it."""
        recipe, token_ndim = self.recipe, x.ndim - len(w.shape) + 1
        if for_dw and self.keeps_blocks(x, w):
            return self._blocked(x, recipe.forward_dtype, token_ndim, X_BLOCKS[recipe.wgrad])
        if for_dw:  # For FP8, each device blocks its own tokens in the backward pass.
            return x, x.astype(BF16) if recipe.wgrad == "bf16" else x
        if math.prod(x.shape[-token_ndim - 1 : -1]) <= FEW_ROWS:
            return x, None  # The product quantizes so few tokens as it goes.
        return quantizer(recipe, recipe.forward_dtype, ROW).apply(x)[0], None

    def _blocked(self, x: jax.Array, dtype: DTypeLike, token_ndim: int, block: Block) -> Blocked:
        return in_blocks(quantizer(self.recipe, dtype, ROW, block), [x], token_ndim)[0]

    def _product(
        self, x: Quantized | jax.Array, dtype: DTypeLike, w: Factor, output: Output
    ) -> jax.Array:
        to_rows = None if isinstance(x, Quantized) else quantizer(self.recipe, dtype, ROW)
        token_ndim = len(x.shape) - len(w.q.shape) + 1
        op = WeightProduct(self.recipe.backend, output, token_ndim, w.dtype, w.swapped, to_rows)
        return op(*jax.tree.leaves((x, w)))[0]
