"""The products of `ragged_dot` as ops. Tokens are `[*examples, M]`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxbf16._linear.recipe import Recipe, ragged_quantizer
from jaxbf16._linear.weight_gradient import X_BLOCKS
from jaxbf16._ops import ragged_gemm
from jaxbf16._ops.checks import DType
from jaxbf16._ops.dequantize import decode
from jaxbf16._ops.groups import Pieces
from jaxbf16._ops.op import Output, Product, Result
from jaxbf16._ops.quantized import BLOCK, COLUMN, ROW, TILE, Quantized
from jaxbf16._ops.ragged_op import RaggedOp, flat_rows
from jaxbf16._ops.sharding.plan import Signature


@dataclasses.dataclass(frozen=True)
class RaggedProduct(RaggedOp, Product):
    """The forward pass, and dx. Takes the values and scales of x, then of `w[*batch, G, N, K]`.

    As for `WeightProduct`, w can come as its bits, and `swapped`.
    """

    name = "ragged_product"
    native_backends = ("cuda",)

    w_dtype: DType
    swapped: bool

    def signature(self) -> Signature:
        tokens, w = self.tokens(), [None, *("kn" if self.swapped else "nk")]
        return self.labelled(tokens, [[*tokens, "k"]] * 2 + [w] * 2, [[*tokens, "n"]], "kn")

    def results(self, *operands: Any) -> list[Result]:
        batch, n = self.batch_shape(operands), operands[2].shape[-1 if self.swapped else -2]
        return [Result((*batch, *operands[0].shape[len(batch) : -1], n), self.output.dtype)]

    def _unpack(self, *arrays: jax.Array) -> tuple[Quantized, Quantized]:
        x = Quantized(flat_rows(arrays[0]), flat_rows(arrays[1]), ROW)
        w = Quantized(arrays[2].view(self.w_dtype), arrays[3], TILE)
        return x, w.mT if self.swapped else w

    def in_jax(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x, w = map(decode, self._unpack(*arrays))
        return [ragged_gemm.by_rows(x, w, ragged_gemm.long_pieces(sizes, rows), self.output.dtype)]

    def as_call(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x, w = self._unpack(*arrays)
        x = jax.tree.map(lambda a: a[None], x)
        return [ragged_gemm.call(x, w, sizes, rows, self.output.dtype, by_depth=False)]


@dataclasses.dataclass(frozen=True)
class RaggedBf16Product(RaggedOp, Product):
    """dx in bf16. Takes dy, and `w[*batch, G, K, N]`."""

    name = "ragged_bf16_product"

    def signature(self) -> Signature:
        tokens = self.tokens()
        return self.labelled(tokens, [[*tokens, "n"], [None, "k", "n"]], [[*tokens, "k"]], "")

    def results(self, *operands: Any) -> list[Result]:
        (dy, w, _, _), batch = operands, self.batch_shape(operands)
        return [Result((*batch, *dy.shape[len(batch) : -1], w.shape[-2]), self.output.dtype)]

    def in_jax(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        (dy, w), pieces = arrays, ragged_gemm.long_pieces(sizes, rows)
        return [ragged_gemm.by_rows(flat_rows(dy), w, pieces, self.output.dtype)]


@dataclasses.dataclass(frozen=True)
class _Gradient(RaggedOp, Product):
    """Gives `dw[*batch, G, K, N]`, from an x and a dy that end in K and N."""

    recipe: Recipe

    def results(self, *operands: Any) -> list[Result]:
        x, dy, sizes = operands[0], operands[(len(operands) - 2) // 2], operands[-2]
        shape = (*self.batch_shape(operands), sizes.shape[-1], x.shape[-1], dy.shape[-1])
        return [Result(shape, self.output.dtype)]

    @property
    def _blocked(self) -> str:
        return "k" if self.recipe.wgrad == "tile" else ""


class QuantizedRaggedGradient(_Gradient):
    """Takes the values and scales of x and then of dy, as `RaggedQuantize` pads their tokens."""

    name = "quantized_ragged_gradient"
    native_backends = ("cuda",)

    def signature(self) -> Signature:
        arrays = [[None, label] for label in "kknn"]
        tokens = self.tokens(may_be_sharded=False)
        return self.labelled(tokens, arrays, [[None, "k", "n"]], self._blocked)

    def _unpack(self, *arrays: jax.Array) -> tuple[Quantized, Quantized]:
        x = Quantized(arrays[0], arrays[1], X_BLOCKS[self.recipe.wgrad])
        return x, Quantized(arrays[2], arrays[3], COLUMN)

    def in_jax(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x, dy = (decode(q).reshape(-1, BLOCK, q.shape[-1]) for q in self._unpack(*arrays))
        groups = Pieces.cut(sizes, rows, BLOCK).groups
        return [ragged_gemm.by_depth(x, dy, groups, sizes.shape[1]).astype(self.output.dtype)]

    def as_call(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x, dy = jax.tree.map(lambda a: a[None], self._unpack(*arrays))
        return [ragged_gemm.call(x.mT, dy.mT, sizes, rows, self.output.dtype, by_depth=True)]


class RaggedGradient(_Gradient):
    """Takes x and dy unquantized. Blocks of tokens start anew at a shard too."""

    name = "ragged_gradient"

    def signature(self) -> Signature:
        tokens = self.tokens()
        arrays = [[*tokens, "k"], [*tokens, "n"]]
        return self.labelled(tokens, arrays, [[None, "k", "n"]], self._blocked)

    def in_jax(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        recipe = self.recipe
        if recipe.wgrad == "bf16":
            pieces = ragged_gemm.long_pieces(sizes, rows)
            x, dy = (pieces.gather(flat_rows(array).astype(jnp.bfloat16)) for array in arrays)
            dw = ragged_gemm.by_depth(x, dy, pieces.groups, sizes.shape[1])
            return [dw.astype(self.output.dtype)]
        formats = [(recipe.forward_dtype, X_BLOCKS[recipe.wgrad]), (recipe.gradient_dtype, COLUMN)]
        parts: list[jax.Array] = []
        for array, (dtype, block) in zip(arrays, formats, strict=True):
            by_example = array.reshape(len(sizes), rows, -1)
            parts += ragged_quantizer(recipe, dtype, 1, None, block).over(sizes, rows, by_example)
        output = Output(self.output.dtype)
        op = QuantizedRaggedGradient(recipe.backend, output, recipe, example_ndim=1)
        return op.over(sizes, rows, *parts)
