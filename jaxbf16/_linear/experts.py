"""The three products of a layer of experts, and what the forward one keeps for the other two."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from jaxbf16._linear.factors import Factor, Weight, factors
from jaxbf16._linear.ragged_products import (
    QuantizedRaggedGradient,
    RaggedBf16Product,
    RaggedGradient,
    RaggedProduct,
)
from jaxbf16._linear.recipe import Recipe, quantizer, ragged_quantizer
from jaxbf16._linear.weight_gradient import X_BLOCKS
from jaxbf16._ops.checks import BF16
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantized import COLUMN, ROW, Block
from jaxbf16._ops.sharding.types import is_partitioned, mesh_of, shard_count, spec_of

Parts = list[jax.Array]  # Values and scales.


class Routed(NamedTuple):
    """The weights `[*batch, G, K, N]`, and how many rows each gets: `[*batch, *examples, G]`."""

    w: Weight
    sizes: jax.Array


class Saved(NamedTuple):
    """Operands of the backward products. None where one is not needed."""

    x: Parts | jax.Array | None
    w: Factor | jax.Array | None
    sizes: jax.Array


@dataclasses.dataclass(frozen=True)
class Experts:
    """`x[*batch, *examples, M, K]` times `Routed` weights. Its methods are those of `Linear`."""

    recipe: Recipe
    output: Output

    def forward(
        self, x: jax.Array, routed: Routed, for_dx: bool = False, for_dw: bool = False
    ) -> tuple[jax.Array, Saved]:
        recipe, (w, sizes) = self.recipe, routed
        example_ndim = x.ndim - len(w.shape) + 1
        mesh = mesh_of(x, w)

        saved_x: Parts | jax.Array | None = None
        if for_dw and recipe.wgrad != "bf16" and not self._tokens_may_be_sharded(x, w, mesh):
            block = X_BLOCKS[recipe.wgrad]
            rows, saved_x = self._quantize(x, sizes, recipe.forward_dtype, example_ndim, block)
        else:
            rows = quantizer(recipe, recipe.forward_dtype, ROW)(x)
            if for_dw:
                saved_x = x.astype(BF16) if recipe.wgrad == "bf16" else x

        factor, saved_w = factors(
            w, recipe, transposed=False, may_be_gathered=is_partitioned(mesh), for_dx=for_dx
        )
        return self._product(rows, factor, sizes, self.output), Saved(saved_x, saved_w, sizes)

    def backward(
        self, saved: Saved, dy: jax.Array, x_type: Any, w_type: Any
    ) -> tuple[jax.Array | None, jax.Array | None]:
        recipe, example_ndim = self.recipe, x_type.ndim - w_type.ndim + 1
        of_dx, of_dw = map(self.output.of_gradient, (x_type, w_type))
        sizes, m = saved.sizes, dy.shape[-2]

        rows = dx = dw = None
        if isinstance(saved.x, list):
            rows, by_token = self._quantize(dy, sizes, recipe.gradient_dtype, example_ndim, COLUMN)
            op = QuantizedRaggedGradient(recipe.backend, of_dw, recipe, example_ndim=example_ndim)
            [dw] = op.over(sizes, m, *saved.x, *by_token)
        elif saved.x is not None:
            whole = RaggedGradient("xla", of_dw, recipe, example_ndim=example_ndim)
            [dw] = whole.over(sizes, m, saved.x, dy)
        if isinstance(saved.w, Factor):
            rows = rows or quantizer(recipe, recipe.gradient_dtype, ROW)(dy)
            dx = self._product(rows, saved.w, sizes, of_dx)
        elif saved.w is not None:
            wide = RaggedBf16Product("xla", of_dx, example_ndim=example_ndim)
            [dx] = wide.over(sizes, m, dy.astype(BF16), saved.w)
        return dx, dw

    def _tokens_may_be_sharded(self, x: jax.Array, w: Weight, mesh: Any) -> bool:
        """Then each device blocks its own tokens, in the backward pass."""
        tokens = slice(len(w.shape) - 3, -1)
        explicit = [*spec_of(jax.typeof(x))[tokens], *(self.output.spec or ())[tokens]]
        return any(explicit) or shard_count(mesh, mesh.auto_axes) > 1

    def _quantize(
        self, x: jax.Array, sizes: jax.Array, dtype: DTypeLike, example_ndim: int, block: Block
    ) -> tuple[Parts, Parts]:
        op = ragged_quantizer(self.recipe, dtype, example_ndim, ROW, block)
        parts = op.over(sizes, x.shape[-2], x)
        return parts[:2], parts[2:]

    def _product(self, x: Parts, w: Factor, sizes: jax.Array, output: Output) -> jax.Array:
        ndim = x[0].ndim - len(w.q.shape) + 1
        op = RaggedProduct(self.recipe.backend, output, w.dtype, w.swapped, example_ndim=ndim)
        return op.over(sizes, x[0].shape[-2], *x, *jax.tree.leaves(w))[0]
