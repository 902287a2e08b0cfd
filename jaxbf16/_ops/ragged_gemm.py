"""The two ragged products, on one device: each as a custom call, and in plain JAX.

The plain forms take one piece of a group at a time. So their work does not grow with the number of
groups, and a NaN stays in its own.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._ops.bf16_gemm import Bf16Gemm
from jaxbf16._ops.checks import F32, DType
from jaxbf16._ops.cuda_gemm import check_sizes
from jaxbf16._ops.gemm_call import K_MULTIPLE, layouts_of, padded
from jaxbf16._ops.groups import Pieces, table_type
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantized import BLOCK, Quantized, blocking_code

N_MULTIPLE = 8  # Rows of the result must be aligned to 16 bytes.


def call(
    a: Quantized, b: Quantized, sizes: jax.Array, rows: int, dtype: DType, *, by_depth: bool
) -> jax.Array:
    """Multiplies `a[1, M, K]` by `b[G, N, K].mT`, each row by its group's matrix.

    Or `by_depth`, gives `a[1, M, T] @ b[1, N, T].mT` over each group's pieces of T.
    """
    check_sizes("ragged_dot", a.shape, b.shape)
    n = b.shape[1]
    a, b = padded(a, 1, K_MULTIPLE), padded(b, N_MULTIPLE, K_MULTIPLE)
    out = jax.ShapeDtypeStruct((sizes.shape[1] if by_depth else 1, a.shape[1], b.shape[1]), dtype)
    return jax.ffi.ffi_call(
        "jaxbf16_ragged_gemm", [out, table_type(sizes)], input_layouts=[*layouts_of(a, b), (0, 1)]
    )(
        *jax.tree.leaves((a, b)),
        sizes,
        a_blocking=blocking_code(a.block),
        b_blocking=blocking_code(b.block),
        by_depth=by_depth,
        rows=np.int64(rows),
    )[0][..., :n]


def long_pieces(sizes: jax.Array, rows: int) -> Pieces:
    """Of half a mean group: longer ones would be mostly padding, and shorter ones slow."""
    return Pieces.cut(sizes, rows, max(rows // (2 * sizes.shape[1] * BLOCK) * BLOCK, min(rows, 32)))


def by_rows(x: jax.Array, w: jax.Array, pieces: Pieces, dtype: DType) -> jax.Array:
    """`x[M, K]` times `w[G, N, K].mT`."""

    def one(piece: tuple[jax.Array, jax.Array]) -> jax.Array:
        return _product(piece[0], w[piece[1]], ("m", "k"), ("n", "k")).astype(dtype)

    return pieces.scatter(lax.map(one, (pieces.gather(x), pieces.groups)), len(x))


def by_depth(x: jax.Array, dy: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    """Adds `x[i].T @ dy[i]` to matrix `groups[i]` of `count`, in float32."""

    def add(total: jax.Array, piece: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        x, dy, group = piece
        term = total[group] + _product(x, dy, ("k", "m"), ("k", "n"))
        return lax.dynamic_update_index_in_dim(total, term, group, 0), None

    return lax.scan(add, jnp.zeros((count, x.shape[-1], dy.shape[-1]), F32), (x, dy, groups))[0]


def _product(a: jax.Array, b: jax.Array, of_a: tuple[str, ...], of_b: tuple[str, ...]) -> jax.Array:
    op = Bf16Gemm("xla", Output(F32), of_a, of_b, ("m", "n"))
    if a.dtype == F32:
        return lax.dot_general(a, b, op.dimension_numbers, lax.Precision.HIGHEST)
    return op.xla(a, b)[0]
