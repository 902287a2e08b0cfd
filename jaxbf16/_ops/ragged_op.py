"""What the ops of `ragged_dot` share: their last two operands, batch axes, and sharded rows."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._ops.groups import sizes_within
from jaxbf16._ops.op import Op
from jaxbf16._ops.sharding.plan import Labels, Plan, Signature, numbered


@dataclasses.dataclass(frozen=True)
class RaggedOp(Op):
    """Its last operands are `sizes[*batch, *examples, G]`, and the numbers of the M rows.

    Examples share their weights, and one call serves them all. A shard of the rows learns from
    their numbers where it starts.
    """

    example_ndim: int = dataclasses.field(kw_only=True)

    def over(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> list[jax.Array]:
        numbers = jnp.arange(rows, dtype=jnp.int32)
        return self(*arrays, sizes, lax.broadcast_to_rank(numbers, sizes.ndim - self.example_ndim))

    def tokens(self, may_be_sharded: bool = True) -> list[str | None]:
        labels = [*numbered("example", range(self.example_ndim)), "m"]
        return [label if may_be_sharded else None for label in labels]

    def labelled(
        self, tokens: Labels, arrays: Sequence[Labels], results: Sequence[Labels], blocked: str
    ) -> Signature:
        operands = [*arrays, [*tokens[:-1], None], tokens[-1:]]
        return Signature(operands, results, blocked, indices=2)

    def batch_shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*(x.shape[: operands[-1].ndim - 1] for x in operands))

    def flat_sizes_shape(self, sizes: Any) -> tuple[int, int]:
        return math.prod(sizes.shape[-1 - self.example_ndim : -1]), sizes.shape[-1]

    @abc.abstractmethod
    def in_jax(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> Sequence[jax.Array]:
        """Without batch axes, for `sizes[E, G]`. Results may have their rows flattened."""

    def as_call(self, sizes: jax.Array, rows: int, *arrays: jax.Array) -> Sequence[jax.Array]:
        """The same as a custom call."""
        raise NotImplementedError(self.name)

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        if any(x.size == 0 for x in operands):
            return [jnp.zeros(*result) for result in self.results(*operands)]
        return self._mapped(self.in_jax, operands)

    def native(self, *operands: jax.Array) -> list[jax.Array]:
        return self._mapped(self.as_call, operands)

    def on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        *arrays, sizes, numbers = operands
        if plan.operands[-1][-1]:
            sizes = sizes_within(sizes, numbers.ravel()[0], numbers.shape[-1])
        return super().on_shards(plan, *arrays, sizes, numbers)

    def _mapped(
        self, fn: Callable[..., Sequence[jax.Array]], operands: Sequence[jax.Array]
    ) -> list[jax.Array]:
        if batch := self.batch_shape(operands):
            return lax.map(
                lambda i: self._mapped(fn, [x[i if len(x) > 1 else 0] for x in operands]),
                jnp.arange(batch[0]),
            )
        *arrays, sizes, numbers = operands
        results = fn(sizes.reshape(self.flat_sizes_shape(sizes)), len(numbers), *arrays)
        pairs = zip(results, self.results(*operands), strict=True)
        return [y.reshape(like.shape) for y, like in pairs]


def flat_rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])
