"""Quantizes the rows of a grouped GEMM, with blocks of tokens that start anew at each group."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf16._core.dtypes import F32, Shaped
from jaxbf16._core.quantized import BLOCK, ROW, Block, Quantized, scales_shape
from jaxbf16._ops.grouped.groups import Pieces, group_ends, most_pieces, table_type
from jaxbf16._ops.grouped.op import GroupedOp, flat_rows
from jaxbf16._ops.measure import measure
from jaxbf16._ops.op import Composite, Result
from jaxbf16._ops.quantize import Quantize, QuantizingOp
from jaxbf16._ops.totals import COUNT, Totals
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

    def measure(self, *operands: jax.Array) -> list[Totals]:
        """For each layout, totals in the shape of its scales."""

        def totals(block: Block, scales: Result) -> Totals:
            quantizer = Quantize(self.backend, self.dtype, self.power_of_two, block)
            op = MeasureGroups(self.backend, quantizer, example_ndim=self.example_ndim)
            return op.totals(*operands).shared_among(scales.shape)

        return list(map(totals, self.blocks, self.results(*operands)[1::2]))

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
class MeasureGroups(Composite, GroupedOp):
    """Takes `x[*batch, *examples, M, C]`, and gives the `Totals` of the rows that are in a group.

    Blocks start anew at each group and each shard, so the totals are shared out among 1x128 blocks.
    """

    name = "measure_groups"

    quantizer: Quantize

    def totals(self, *operands: jax.Array) -> Totals:
        return Totals(*self(*operands))

    def signature(self) -> Signature:
        tokens = self.tokens()
        return self.labelled(tokens, [[*tokens, "c"]], [[*tokens, "c"]] * COUNT, blocked="c")

    def results(self, *operands: Shaped) -> list[Result]:
        batch = self.batch_shape(operands)
        return [Result(scales_shape((*batch, *operands[0].shape[len(batch) :]), ROW), F32)] * COUNT

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        return self.map_over_batch(self._expand_unbatched, operands)

    def _expand_unbatched(self, sizes: jax.Array, rows: int, x: jax.Array) -> Totals:
        [totals] = measure(self.quantizer, Pieces.cut(sizes, rows, BLOCK).gather(flat_rows(x)))
        return totals.shared_among(scales_shape(x.shape, ROW))
