"""Quantizes the rows of a grouped GEMM, with blocks of tokens that start anew at each group."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf16._core.dtypes import F32, Shaped
from jaxbf16._core.quantized import BLOCK, Block, Quantized, scales_shape
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.grouped.groups import Pieces, group_ends, most_pieces, table_type
from jaxbf16._ops.grouped.op import GroupedOp, flat_rows
from jaxbf16._ops.op import Composite, Result
from jaxbf16._ops.quantize import Arrays, Quantize, QuantizingOp
from jaxbf16._sharding.plan import Labels, Signature


@dataclasses.dataclass(frozen=True)
class GroupedQuantize(GroupedOp, QuantizingOp):
    """Takes `x[*batch, *examples, M, C]`.

    The results for `column_major` are of `[*batch, T, C]`, which has each of the `Pieces` of 128
    rows in a block of its own. Rows that are in no group count as zeros.
    """

    name = "grouped_quantize"
    native_backends = ("cuda",)

    @classmethod
    def like(cls, op: Quantize, example_ndim: int) -> "GroupedQuantize":
        formats = op.dtype, op.power_of_two, op.row_major, op.column_major
        return cls(op.backend, *formats, example_ndim=example_ndim)

    def apply(self, sizes: jax.Array, rows: int, x: jax.Array) -> list[Quantized]:
        """Calls the op, and pairs each array of values with its scales."""
        results = self.over(sizes, rows, x)
        return list(map(Quantized, results[::2], results[1::2], self.blocks))

    def roundings(self, operands: Arrays, results: Arrays) -> list[tuple[jax.Array, jax.Array]]:
        def rounding(block: Block) -> tuple[jax.Array, jax.Array]:
            quantizer = Quantize(self.backend, self.dtype, self.power_of_two, block)
            return RoundGroups(self.backend, quantizer, example_ndim=self.example_ndim).of(
                *operands
            )

        return list(map(rounding, self.blocks))

    def signature(self) -> Signature:
        tokens = self.tokens(may_be_sharded=False)
        x: Labels = [*tokens, "c"]
        results = [x] * 2 * bool(self.row_major) + [[None, "c"]] * 2 * bool(self.column_major)
        return self.labelled(tokens, [x], results, blocked="c")

    def results(self, *operands: Shaped) -> list[Result]:
        (x, sizes, _), batch = operands, self.batch_shape(operands)
        pieces = most_pieces(self.flat_sizes_shape(sizes), x.shape[-2], BLOCK)
        return self._types((*batch, *x.shape[len(batch) :]), (*batch, pieces * BLOCK, x.shape[-1]))

    def _types(self, shape: tuple[int, ...], padded: tuple[int, ...]) -> list[Result]:
        return [
            result
            for own, block in [(shape, self.row_major), (padded, self.column_major)]
            if block
            for result in (Result(own, self.dtype), Result(scales_shape(own, block), jnp.float32))
        ]

    def xla_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x, results = flat_rows(arrays[0]), []
        if self.row_major:
            grouped = jnp.arange(rows, dtype=jnp.int32)[None] < group_ends(sizes)[:, -1:]
            results += self._quantized(jnp.where(grouped.reshape(-1, 1), x, 0), self.row_major)
        if self.column_major:
            padded = flat_rows(Pieces.cut(sizes, rows, BLOCK).gather(x))
            results += self._quantized(padded, self.column_major)
        return results

    def _quantized(self, x: jax.Array, block: Block) -> list[jax.Array]:
        return Quantize("xla", self.dtype, self.power_of_two, block).xla(x)

    def cuda_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x = flat_rows(arrays[0])[None]
        padded = (1, most_pieces(sizes.shape, rows, BLOCK) * BLOCK, x.shape[-1])
        types = [jax.ShapeDtypeStruct(*result) for result in self._types(x.shape, padded)]
        _, *results = jax.ffi.ffi_call(
            "jaxbf16_ragged_quantize",
            [table_type(sizes), *types],
            output_layouts=[(0, 1), *self.layouts],
        )(x, sizes, rows=np.int64(rows), **self.attributes)
        return results


@dataclasses.dataclass(frozen=True)
class RoundGroups(Composite, GroupedOp):
    """Takes `x[*batch, *examples, M, C]`, and gives it before and after quantizing, in float32.

    Blocks start anew at each group and each shard. Rows that are in no group become zeros.
    """

    name = "round_groups"

    quantizer: Quantize

    def of(self, *operands: jax.Array) -> tuple[jax.Array, jax.Array]:
        before, after = self(*operands)
        return before, after

    def signature(self) -> Signature:
        tokens, blocked = self.tokens(), "c" if self.quantizer.blocks[0][1] == BLOCK else ""
        return self.labelled(tokens, [[*tokens, "c"]], [[*tokens, "c"]] * 2, blocked)

    def results(self, *operands: Shaped) -> list[Result]:
        batch = self.batch_shape(operands)
        return [Result((*batch, *operands[0].shape[len(batch) :]), F32)] * 2

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        return self.map_over_batch(self._expand_unbatched, operands)

    def _expand_unbatched(self, sizes: jax.Array, rows: int, x: jax.Array) -> list[jax.Array]:
        pieces = Pieces.cut(sizes, rows, BLOCK)
        before = pieces.gather(flat_rows(x))
        after = dequantize(self.quantizer.apply(before)[0])
        return [pieces.scatter(own, len(sizes) * rows) for own in (before.astype(F32), after)]
