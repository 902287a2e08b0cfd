"""The three products of a linear layer, and what the forward one keeps for the other two."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxbf16._linear.factors import Factor, Weight, factors, in_bf16
from jaxbf16._linear.recipe import Recipe, quantizer
from jaxbf16._linear.weight_gradient import (
    X_BLOCKS,
    QuantizedWeightGradient,
    WeightGradient,
    flatten_tokens,
)
from jaxbf16._linear.weight_product import WeightProduct
from jaxbf16._ops.bf16_gemm import Bf16Gemm, numbered
from jaxbf16._ops.cuda_gemm import FEW_ROWS
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantized import BLOCK, COLUMN, ROW, Block, Quantized
from jaxbf16._ops.sharding.types import is_partitioned, mesh_of, shard_count, spec_of

ByToken = tuple[jax.Array, jax.Array]  # Values and scales, as [*batch, features, *tokens].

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
        self, x: jax.Array, w: Weight, *, for_dx: bool = False, for_dw: bool = False
    ) -> tuple[jax.Array, Saved]:
        recipe, token_ndim = self.recipe, x.ndim - len(w.shape) + 1
        mesh = mesh_of(*map(jax.typeof, jax.tree.leaves((x, w))))
        dtype = recipe.forward_dtype

        rows: Quantized | jax.Array
        saved_x: ByToken | jax.Array | None
        if not for_dw and math.prod(x.shape[-token_ndim - 1 : -1]) <= FEW_ROWS:
            rows, saved_x = x, None  # The product quantizes so few tokens as it goes.
        elif not for_dw:
            [rows], saved_x = quantizer(recipe, dtype, ROW).apply(x), None
        elif recipe.wgrad == "bf16":
            rows, saved_x = x, x.astype(jnp.bfloat16)
        elif self._shards_may_cut_token_blocks(x, token_ndim, mesh):
            rows, saved_x = x, x  # Each device blocks its own tokens in the backward pass.
        else:
            rows, saved_x = self._quantize(x, dtype, token_ndim, X_BLOCKS[recipe.wgrad])

        direct, other = factors(w, recipe, is_partitioned(mesh))
        w_forward, w_backward = (direct, other) if self.transposed else (other, direct)
        saved_w: Factor | jax.Array | None = w_backward if for_dx else None
        if for_dx and recipe.dgrad == "bf16":
            saved_w = in_bf16(w)
        return self._product(rows, dtype, w_forward, self.output), Saved(saved_x, saved_w)

    def backward(
        self, saved: Saved, dy: jax.Array, x_type: Any, w_type: Any
    ) -> tuple[jax.Array | None, jax.Array | None]:
        """dx and dw, each with the dtype and sharding of its operand's type."""
        recipe, token_ndim = self.recipe, x_type.ndim - w_type.ndim + 1
        of_dx, of_dw = (
            Output(like.dtype, spec_of(like), self.output.bf16_sums) for like in (x_type, w_type)
        )
        leading = numbered("axis", range(x_type.ndim - 1))
        x_axes, y_axes = (*leading, "k"), (*leading, "n")
        w_axes = (*leading[:-token_ndim], *("nk" if self.transposed else "kn"))

        rows: Quantized | jax.Array = dy
        dx = dw = None
        if isinstance(saved.x, tuple):
            rows, by_token = self._quantize(dy, recipe.gradient_dtype, token_ndim, COLUMN)
            contracted = saved.x[0].ndim - w_type.ndim + 1
            op = QuantizedWeightGradient("xla", of_dw, recipe, contracted, self.transposed)
            [dw] = op(*saved.x, *by_token)
        elif saved.x is not None and recipe.wgrad == "bf16":
            [dw] = Bf16Gemm("xla", of_dw, x_axes, y_axes, w_axes)(saved.x, dy.astype(jnp.bfloat16))
        elif saved.x is not None:
            [dw] = WeightGradient("xla", of_dw, recipe, token_ndim, self.transposed)(saved.x, dy)
        if isinstance(saved.w, Factor):
            dx = self._product(rows, recipe.gradient_dtype, saved.w, of_dx)
        elif saved.w is not None:
            [dx] = Bf16Gemm("xla", of_dx, y_axes, w_axes, x_axes)(dy.astype(jnp.bfloat16), saved.w)
        return dx, dw

    def _shards_may_cut_token_blocks(self, x: jax.Array, token_ndim: int, mesh: Any) -> bool:
        """Automatic shardings are not known yet, so this takes the worst that they could be."""
        if not (is_partitioned(mesh) or mesh.explicit_axes):
            return False
        length = x.shape[-2]
        automatic = math.gcd(length, shard_count(mesh, mesh.auto_axes))
        if token_ndim > 1:
            automatic = min(automatic, MOST_SEQUENCE_SHARDS)
        explicit = {*spec_of(jax.typeof(x))[-2], *(self.output.spec or [(), ()])[-2]}
        return length % (BLOCK * automatic * shard_count(mesh, explicit)) != 0

    def _quantize(
        self, x: jax.Array, dtype: DTypeLike, token_ndim: int, block: Block
    ) -> tuple[Quantized, ByToken]:
        """x in 1x128 blocks, and in `block`s along its flattened tokens, from one pass."""
        if token_ndim > 1 and x.shape[-2] % BLOCK:
            rows, by_token = self._quantize(flatten_tokens(x, token_ndim), dtype, 1, block)
            return jax.tree.map(lambda a: a.reshape(*x.shape[:-1], a.shape[-1]), rows), by_token
        op = dataclasses.replace(quantizer(self.recipe, dtype, ROW, block), row_ndim=token_ndim)
        rows, columns = op.apply(x)
        values, scales = (jnp.moveaxis(a, -1, -token_ndim - 1) for a in jax.tree.leaves(columns))
        return rows, (values, scales)

    def _product(
        self, x: Quantized | jax.Array, dtype: DTypeLike, w: Factor, output: Output
    ) -> jax.Array:
        to_rows = None if isinstance(x, Quantized) else quantizer(self.recipe, dtype, ROW)
        token_ndim = len(x.shape) - len(w.q.shape) + 1
        op = WeightProduct(self.recipe.backend, output, token_ndim, w.dtype, w.swapped, to_rows)
        return op(*jax.tree.leaves((x, w)))[0]
