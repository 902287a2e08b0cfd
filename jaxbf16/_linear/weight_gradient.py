"""The products for dw, which contract several token axes.

Flattening those axes would move an array that is sharded along any but the first. So these ops
keep them apart, and each device flattens its own tokens.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxbf16._linear.recipe import Recipe, quantizer
from jaxbf16._ops.fp8_gemm import Fp8Gemm
from jaxbf16._ops.op import Output, Product, Result
from jaxbf16._ops.quantized import COLUMN, TILE, Block
from jaxbf16._ops.sharding.plan import Signature, numbered

X_BLOCKS: dict[str, Block] = {"vector": COLUMN, "tile": TILE}  # For each `Recipe.wgrad` in FP8.


@dataclasses.dataclass(frozen=True)
class _OverTokens(Product):
    """Gives `[*batch, K, N]`, or `[*batch, N, K]` if `transposed`."""

    recipe: Recipe
    token_ndim: int
    transposed: bool

    @property
    def tokens(self) -> tuple[str, ...]:
        return numbered("token", range(self.token_ndim))

    def _in_order(self, of_x: Any, of_dy: Any) -> tuple[Any, Any]:
        return (of_dy, of_x) if self.transposed else (of_x, of_dy)

    def _results(self, operands: tuple[Any, ...], k: int, n: int) -> list[Result]:
        batch = jnp.broadcast_shapes(*(x.shape[: -self.token_ndim - 1] for x in operands))
        return [Result((*batch, *self._in_order(k, n)), self.output.dtype)]

    def _gemm(self, x: list[jax.Array], dy: list[jax.Array]) -> list[jax.Array]:
        """Takes the values and scales of `x[..., K, tokens]` and `dy[..., N, tokens]`."""
        blocks = self._in_order(X_BLOCKS[self.recipe.wgrad][::-1], COLUMN[::-1])
        a, b = self._in_order(x, dy)
        return Fp8Gemm(self.recipe.backend, Output(self.output.dtype), blocks)(*a, *b)


class QuantizedWeightGradient(_OverTokens):
    """Takes the values and scales of `x[*batch, K, *tokens]`, then of `dy[*batch, N, *tokens]`.

    Blocks run along the last token axis, which holds a whole number of them if there are others.
    """

    name = "quantized_weight_gradient"

    def signature(self) -> Signature:
        x, dy = ["k", *self.tokens], ["n", *self.tokens]
        blocked = [self.tokens[-1], *(["k"] if self.recipe.wgrad == "tile" else [])]
        return Signature([x, x, dy, dy], [self._in_order("k", "n")], blocked)

    def results(self, *operands: Any) -> list[Result]:
        k, _, n, _ = (x.shape[-self.token_ndim - 1] for x in operands)
        return self._results(operands, k, n)

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        flat = [jax.lax.collapse(x, -self.token_ndim) for x in operands]
        return self._gemm(flat[:2], flat[2:])


class WeightGradient(_OverTokens):
    """Takes `x[*batch, *tokens, K]` and `dy[*batch, *tokens, N]`. Blocks start anew at a shard."""

    name = "weight_gradient"

    def signature(self) -> Signature:
        operands = [[*self.tokens, "k"], [*self.tokens, "n"]]
        blocked = ["k"] if self.recipe.wgrad == "tile" else []
        return Signature(operands, [self._in_order("k", "n")], blocked)

    def results(self, x: Any, dy: Any) -> list[Result]:
        return self._results((x, dy), x.shape[-1], dy.shape[-1])

    def xla(self, x: jax.Array, dy: jax.Array) -> list[jax.Array]:
        recipe = self.recipe
        x, dy = (flatten_tokens(array, self.token_ndim) for array in (x, dy))

        def by_token(array: jax.Array, dtype: Any, block: Block) -> list[jax.Array]:
            return [part.mT for part in quantizer(recipe, dtype, column_major=block)(array)]

        return self._gemm(
            by_token(x, recipe.forward_dtype, X_BLOCKS[recipe.wgrad]),
            by_token(dy, recipe.gradient_dtype, COLUMN),
        )


def flatten_tokens(x: jax.Array, token_ndim: int) -> jax.Array:
    tokens = x.shape[-token_ndim - 1 : -1]
    return x.reshape(*x.shape[: -token_ndim - 1], math.prod(tokens), x.shape[-1])
