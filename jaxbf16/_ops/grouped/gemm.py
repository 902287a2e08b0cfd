"""The grouped GEMMs whose groups divide M: the forward product of `ragged_dot`, and its dx.

Tokens are `[*examples, M]`. In plain JAX, a grouped GEMM takes one piece of a group at a time. So
its work does not grow with the number of groups, and a NaN stays in its own group.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax import lax

from jaxbf16._core.dtypes import F32, DType, Shaped
from jaxbf16._core.quantized import ROW, TILE, Quantized, blocking_code
from jaxbf16._ops.dequantize import decode
from jaxbf16._ops.gemm.bf16 import Bf16Gemm, Labels
from jaxbf16._ops.gemm.invariant import invariant_product
from jaxbf16._ops.gemm.problem import K_MULTIPLE, layouts_of, padded
from jaxbf16._ops.gemm.sm90 import check_sizes
from jaxbf16._ops.grouped.groups import Pieces, table_type
from jaxbf16._ops.grouped.op import GroupedOp, flat_rows
from jaxbf16._ops.measure import stored_factor
from jaxbf16._ops.op import Factor, Gemm, Output, Result
from jaxbf16._sharding.plan import Signature

N_MULTIPLE = 8  # TMA needs the rows of the result to be aligned to 16 bytes.

Matrix = TypeVar("Matrix", jax.Array, Quantized)


@dataclasses.dataclass(frozen=True)
class GroupedGemm(GroupedOp, Gemm):
    """Takes the values and scales of `x[*batch, *tokens, K]`, then of `w[*batch, G, N, K]`.

    As for `WeightGemm`, w can come as its bits, and `swapped`. Our kernel is always
    `batch_invariant`, for it never splits K.
    """

    name = "grouped_gemm"
    native_backends = ("cuda",)

    w_dtype: DType
    swapped: bool
    batch_invariant: bool = False

    def signature(self) -> Signature:
        tokens, w = self.tokens(), [None, *("kn" if self.swapped else "nk")]
        signature = self.labelled(tokens, [[*tokens, "k"]] * 2 + [w] * 2, [[*tokens, "n"]], "kn")
        return signature._replace(may_cut="kn", batch_invariant=self.batch_invariant)

    def results(self, *operands: Shaped) -> list[Result]:
        batch, n = self.batch_shape(operands), operands[2].shape[-1 if self.swapped else -2]
        return [Result((*batch, *operands[0].shape[len(batch) : -1], n), self.output.dtype)]

    def factors(self, *operands: jax.Array) -> list[Factor]:
        x, x_scales, w, w_scales, *_ = operands
        return [
            stored_factor("x", 1, self.backend, lambda: Quantized(x, x_scales, ROW)),
            stored_factor(
                "w", 3, self.backend, lambda: Quantized(w.view(self.w_dtype), w_scales, TILE)
            ),
        ]

    def xla_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        (x, w), pieces = self._unpack(*arrays), Pieces.cut_long(sizes, rows)
        if self.batch_invariant:
            return [_multiply_pieces(invariant_product, x, w, pieces, self.output.dtype)]
        return [_multiply_pieces(_wide_product, decode(x), decode(w), pieces, self.output.dtype)]

    def cuda_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        x, w = self._unpack(*arrays)
        x = jax.tree.map(lambda a: a[None], x)
        return [custom_call(x, w, sizes, rows, self.output.dtype, groups_divide_k=False)]

    def _unpack(self, *arrays: jax.Array) -> tuple[Quantized, Quantized]:
        x = Quantized(flat_rows(arrays[0]), flat_rows(arrays[1]), ROW)
        w = Quantized(arrays[2].view(self.w_dtype), arrays[3], TILE)
        return x, w.mT if self.swapped else w


@dataclasses.dataclass(frozen=True)
class GroupedBf16Gemm(GroupedOp, Gemm):
    """Takes `dy[*batch, *tokens, N]` and `w[*batch, G, K, N]` in bf16, and gives dx."""

    name = "grouped_bf16_gemm"

    def signature(self) -> Signature:
        tokens = self.tokens()
        return self.labelled(tokens, [[*tokens, "n"], [None, "k", "n"]], [[*tokens, "k"]], "")

    def results(self, *operands: Shaped) -> list[Result]:
        (dy, w, _, _), batch = operands, self.batch_shape(operands)
        return [Result((*batch, *dy.shape[len(batch) : -1], w.shape[-2]), self.output.dtype)]

    def precision(self, *operands: Shaped) -> str:
        return "bfloat16"

    def xla_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        (dy, w), pieces = arrays, Pieces.cut_long(sizes, rows)
        return [_multiply_pieces(_wide_product, flat_rows(dy), w, pieces, self.output.dtype)]


def custom_call(
    a: Quantized, b: Quantized, sizes: jax.Array, rows: int, dtype: DType, *, groups_divide_k: bool
) -> jax.Array:
    """Multiplies `a[1, M, K]` by `b[G, N, K].mT`, each row by its group's matrix.

    Or if `groups_divide_k`, gives `[G, M, N]`: `a[1, M, K] @ b[1, N, K].mT` over each group's K.
    """
    check_sizes("ragged_dot", a.shape, b.shape)
    n, matrices = b.shape[1], sizes.shape[1] if groups_divide_k else 1
    a, b = padded(a, 1, K_MULTIPLE), padded(b, N_MULTIPLE, K_MULTIPLE)
    out = jax.ShapeDtypeStruct((matrices, a.shape[1], b.shape[1]), dtype)
    return jax.ffi.ffi_call(
        "jaxbf16_ragged_gemm", [out, table_type(sizes)], input_layouts=[*layouts_of(a, b), (0, 1)]
    )(
        *jax.tree.leaves((a, b)),
        sizes,
        a_blocking=blocking_code(a.block),
        b_blocking=blocking_code(b.block),
        by_depth=groups_divide_k,
        rows=np.int64(rows),
    )[0][..., :n]


def float32_product(a: jax.Array, b: jax.Array, of_a: Labels, of_b: Labels) -> jax.Array:
    """`[m, n]` in float32, from two matrices in bf16 or float32 whose axes have those labels."""
    op = Bf16Gemm("xla", Output(F32), of_a, of_b, ("m", "n"))
    if a.dtype == F32:
        return lax.dot_general(a, b, op.dimension_numbers, lax.Precision.HIGHEST)
    return op.xla(a, b)[0]


def _wide_product(x: jax.Array, w: jax.Array, dtype: DType) -> jax.Array:
    return float32_product(x, w, ("m", "k"), ("n", "k")).astype(dtype)


def _multiply_pieces(
    product: Callable[[Matrix, Matrix, DType], jax.Array],
    x: Matrix,
    w: Matrix,
    pieces: Pieces,
    dtype: DType,
) -> jax.Array:
    """`x[M, K]` times `w[G, N, K].mT`."""

    def one(piece: tuple[Matrix, jax.Array]) -> jax.Array:
        return product(piece[0], jax.tree.map(lambda stack: stack[piece[1]], w), dtype)

    return pieces.scatter(lax.map(one, (jax.tree.map(pieces.gather, x), pieces.groups)), x.shape[0])
