"""What the grouped ops share: their last two operands, batch axes, and sharded rows."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.dtypes import Shaped
from jaxbf16._ops.grouped.groups import sizes_within
from jaxbf16._ops.op import Op, over_batch
from jaxbf16._sharding.plan import Labels, Plan, Signature, numbered


@dataclasses.dataclass(frozen=True)
class GroupedOp(Op):
    """Its last operands are `sizes[*batch, *examples, G]`, and the numbers of the M rows.

    Examples share their weights, and one call serves them all. A shard of the rows learns from
    their numbers where it starts.
    """

    example_ndim: int = dataclasses.field(kw_only=True)

    def over(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        """Calls the op on `arrays`, whose examples have so many `rows` each."""
        numbers = jnp.arange(rows, dtype=jnp.int32)
        return self(*arrays, sizes, lax.broadcast_to_rank(numbers, sizes.ndim - self.example_ndim))

    def tokens(self, may_be_sharded: bool = True) -> list[str | None]:
        """The labels of the token axes, `[*examples, M]`."""
        labels = [*numbered("example", range(self.example_ndim)), "m"]
        return [label if may_be_sharded else None for label in labels]

    def labelled(
        self, tokens: Labels, arrays: Sequence[Labels], results: Sequence[Labels], blocked: str
    ) -> Signature:
        """The signature of `arrays`, followed by the sizes and the numbers of the rows."""
        operands = [*arrays, [*tokens[:-1], None], tokens[-1:]]
        return Signature(operands, results, blocked, indices=2)

    def batch_shape(self, operands: Sequence[Shaped]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape[: operands[-1].ndim - 1] for x in operands))

    def flat_sizes_shape(self, sizes: Shaped) -> tuple[int, int]:
        return math.prod(sizes.shape[-1 - self.example_ndim : -1]), sizes.shape[-1]

    def xla_unbatched(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> Sequence[jax.Array]:
        """`xla` without batch axes, for `sizes[E, G]`. Results may have their rows flattened."""
        raise NotImplementedError(self.name)

    def cuda_unbatched(
        self, sizes: jax.Array, rows: int, *arrays: jax.Array
    ) -> Sequence[jax.Array]:
        """`xla_unbatched` as a custom call, for an op that has the "cuda" back end."""
        raise NotImplementedError(self.name)

    def xla(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.map_over_batch(self.xla_unbatched, operands)

    def cuda(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.map_over_batch(self.cuda_unbatched, operands)

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        *arrays, sizes, numbers = operands
        if plan.operands[-1][-1]:
            sizes = sizes_within(sizes, numbers.ravel()[0], numbers.shape[-1])
        return super().run_on_shards(plan, *arrays, sizes, numbers)

    def map_over_batch(
        self, unbatched: Callable[..., Sequence[jax.Array]], operands: Sequence[jax.Array]
    ) -> list[jax.Array]:
        def one(*own: jax.Array) -> Sequence[jax.Array]:
            *arrays, sizes, numbers = own
            return unbatched(sizes.reshape(self.flat_sizes_shape(sizes)), len(numbers), *arrays)

        return over_batch(one, operands, operands[-1].ndim - 1, self.results(*operands))


def flat_rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])
