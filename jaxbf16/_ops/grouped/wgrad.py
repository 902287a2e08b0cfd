"""The grouped GEMMs whose groups divide the contracted axis: the dw of `ragged_dot`."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.dtypes import BF16, F32, Shaped
from jaxbf16._core.quantized import BLOCK, COLUMN, TILE, Block, Quantized
from jaxbf16._ops.dequantize import decode
from jaxbf16._ops.grouped.gemm import custom_call, float32_product
from jaxbf16._ops.grouped.groups import Pieces
from jaxbf16._ops.grouped.op import GroupedOp, flat_rows
from jaxbf16._ops.grouped.quantize import GroupedQuantize, MeasureGroups
from jaxbf16._ops.measure import stored_factor
from jaxbf16._ops.op import Composite, Factor, Gemm, Output, Result
from jaxbf16._ops.quantize import Quantize
from jaxbf16._sharding.plan import Signature


@dataclasses.dataclass(frozen=True)
class _OverGroups(GroupedOp, Gemm):
    """Gives `dw[*batch, G, K, N]`, from an x and a dy that end in K and N."""

    gives_activation = False

    def results(self, *operands: Shaped) -> list[Result]:
        x, dy, sizes = operands[0], operands[(len(operands) - 2) // 2], operands[-2]
        shape = (*self.batch_shape(operands), sizes.shape[-1], x.shape[-1], dy.shape[-1])
        return [Result(shape, self.output.dtype)]

    def _signature_of_arrays(self, blocked: str) -> Signature:
        """The signature of an op that takes x and dy unquantized, and so can shard their tokens."""
        tokens = self.tokens()
        return self.labelled(tokens, [[*tokens, "k"], [*tokens, "n"]], [[None, "k", "n"]], blocked)


@dataclasses.dataclass(frozen=True)
class GroupedWgradGemm(_OverGroups):
    """Takes the values and scales of x and then of dy, as `GroupedQuantize` pads their tokens.

    Attributes:
        x_block: The blocks of x over (tokens, K): 128x1 or 128x128. Those of dy are 128x1.
    """

    name = "grouped_wgrad_gemm"
    native_backends = ("cuda",)

    x_block: Block

    def signature(self) -> Signature:
        arrays = [[None, label] for label in "kknn"]
        tokens = self.tokens(may_be_sharded=False)
        blocked = "k" if self.x_block == TILE else ""
        return self.labelled(tokens, arrays, [[None, "k", "n"]], blocked)

    def factors(self, *operands: jax.Array) -> list[Factor]:
        x, dy = self._unpack(*operands)
        return [
            stored_factor("x", 1, self.backend, lambda: x),
            stored_factor("dy", 3, self.backend, lambda: dy),
        ]

    def flops(self, *operands: Shaped) -> int:
        """The rows that pad each group to whole blocks do not count."""
        examples, _ = self.flat_sizes_shape(operands[-2])
        rows, k, n = (operands[i].shape[-1] for i in (-1, 0, 2))
        return 2 * math.prod(self.batch_shape(operands)) * examples * rows * k * n

    def xla_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x, dy = (decode(q).reshape(-1, BLOCK, q.shape[-1]) for q in self._unpack(*arrays))
        groups = Pieces.cut(sizes, rows, BLOCK).groups
        return [_sum_pieces(x, dy, groups, sizes.shape[1]).astype(self.output.dtype)]

    def cuda_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x, dy = jax.tree.map(lambda a: a[None], self._unpack(*arrays))
        return [custom_call(x.mT, dy.mT, sizes, rows, self.output.dtype, groups_divide_k=True)]

    def _unpack(self, *arrays: jax.Array) -> tuple[Quantized, Quantized]:
        x = Quantized(arrays[0], arrays[1], self.x_block)
        return x, Quantized(arrays[2], arrays[3], COLUMN)


@dataclasses.dataclass(frozen=True)
class GroupedQuantizingWgrad(Composite, _OverGroups):
    """Takes x and dy unquantized. Blocks of tokens start anew at a shard, as at a group.

    Attributes:
        quantizers: The formats of x and of dy. Each has one layout, the column-major one.
    """

    name = "grouped_quantizing_wgrad"

    quantizers: tuple[Quantize, Quantize]

    def signature(self) -> Signature:
        return self._signature_of_arrays("k" if self.quantizers[0].column_major == TILE else "")

    def factors(self, *operands: jax.Array) -> list[Factor]:
        def factor(i: int, name: str) -> Factor:
            op = MeasureGroups(self.backend, self.quantizers[i], example_ndim=self.example_ndim)
            return Factor(name, i, functools.partial(op.totals, operands[i], *operands[2:]))

        return [factor(0, "x"), factor(1, "dy")]

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        return self.map_over_batch(self._expand_unbatched, operands)

    def _expand_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x, dy = (
            GroupedQuantize.like(op, 1).apply(sizes, rows, array.reshape(len(sizes), rows, -1))[0]
            for op, array in zip(self.quantizers, arrays, strict=True)
        )
        op = GroupedWgradGemm(self.backend, Output(self.output.dtype), x.block, example_ndim=1)
        return op.over(sizes, rows, *jax.tree.leaves((x, dy)))


@dataclasses.dataclass(frozen=True)
class GroupedBf16Wgrad(_OverGroups):
    """Takes x and dy unquantized, and multiplies them in bf16."""

    name = "grouped_bf16_wgrad"

    def signature(self) -> Signature:
        return self._signature_of_arrays(blocked="")

    def precision(self, *operands: Shaped) -> str:
        return "bfloat16"

    def xla_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        pieces = Pieces.cut_long(sizes, rows)
        x, dy = (pieces.gather(flat_rows(array).astype(BF16)) for array in arrays)
        return [_sum_pieces(x, dy, pieces.groups, sizes.shape[1]).astype(self.output.dtype)]


def _sum_pieces(x: jax.Array, dy: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    """Adds `x[i].T @ dy[i]` to matrix `groups[i]` of `count`, in float32."""

    def add(total: jax.Array, piece: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        x, dy, group = piece
        term = total[group] + float32_product(x, dy, ("k", "m"), ("k", "n"))
        return lax.dynamic_update_index_in_dim(total, term, group, 0), None

    return lax.scan(add, jnp.zeros((count, x.shape[-1], dy.shape[-1]), F32), (x, dy, groups))[0]
