"""The groups of rows of a grouped GEMM, in plain JAX.

xla_ffi/kernels/common/groups.h puts them in the same order.
`sizes[E, G]` divides each of E examples. A negative size counts as zero, and a group ends at the
example's last row at the latest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._core.quantized import BLOCK

LARGEST_SIZE = 2**31 - 1


def group_ends(sizes: jax.Array, limit: int = LARGEST_SIZE) -> jax.Array:
    """The running sum, which stops at `limit` and so cannot wrap."""
    terms = jnp.clip(sizes, 0, limit).astype(jnp.uint32)
    ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, np.uint32(limit)), terms, axis=-1)
    return ends.astype(jnp.int32)


def sizes_within(sizes: jax.Array, first: jax.Array, rows: int) -> jax.Array:
    """How many of the `rows` rows from `first` on each group has."""
    ends = jnp.clip(group_ends(sizes) - first, 0, rows)
    return jnp.diff(ends, prepend=np.int32(0))


def most_pieces(sizes_shape: tuple[int, ...], rows: int, length: int) -> int:
    """How many pieces of `length` rows the groups can need, whatever their sizes are.

    The rows past an example's groups count as one more group.
    """
    examples, groups = sizes_shape
    return examples * min(rows, (rows + (groups + 1) * (length - 1)) // length)


def table_type(sizes: jax.Array) -> jax.ShapeDtypeStruct:
    """The scratch buffer in which a handler tabulates the groups."""
    examples, groups = sizes.shape
    return jax.ShapeDtypeStruct((examples * (groups + 1) + 1, 3), jnp.int32)


class Pieces(NamedTuple):
    """Each group cut into pieces of one length: group 0 of each example, then group 1, and so on.

    Attributes:
        groups: `[pieces]`.
        rows: `[pieces, length]`, counted through all examples. Padding is out of range.
    """

    groups: jax.Array
    rows: jax.Array

    @classmethod
    def cut(cls, sizes: jax.Array, rows: int, length: int) -> "Pieces":
        examples = len(sizes)
        ends = group_ends(sizes, rows)
        counts = jnp.diff(ends, prepend=np.int32(0)).T.ravel()
        ends = (ends + jnp.arange(examples, dtype=jnp.int32)[:, None] * rows).T.ravel()
        pieces = -(-counts // length)
        before = jnp.cumsum(pieces) - pieces
        piece = jnp.arange(most_pieces(sizes.shape, rows, length), dtype=jnp.int32)
        span = jnp.searchsorted(before, piece, side="right") - 1
        first = (ends - counts)[span] + (piece - before[span]) * length
        indices = first[:, None] + jnp.arange(length, dtype=jnp.int32)[None]
        return cls(span // examples, jnp.where(indices < ends[span, None], indices, LARGEST_SIZE))

    @classmethod
    def cut_long(cls, sizes: jax.Array, rows: int) -> "Pieces":
        """Cuts pieces of half a mean group. Longer ones are mostly padding, shorter ones slow."""
        half_a_group = rows // (2 * sizes.shape[1] * BLOCK) * BLOCK
        return cls.cut(sizes, rows, max(half_a_group, min(rows, 32)))

    def gather(self, x: jax.Array) -> jax.Array:
        """Takes `[pieces, length, C]` from `x[rows, C]`, padded with zeros."""
        return x.at[self.rows].get(mode="fill", fill_value=0)

    def scatter(self, pieces: jax.Array, rows: int) -> jax.Array:
        """Undoes `gather`. Rows that are in no group are zeros."""
        zeros = jnp.zeros((rows, pieces.shape[-1]), pieces.dtype)
        return zeros.at[self.rows].set(pieces, mode="drop")
