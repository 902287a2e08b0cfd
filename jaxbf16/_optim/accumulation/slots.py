"""The running totals of gradients, and the linear steps that are taken once, on their final values.

A total has the shape in which its terms arise, such as that of a GEMM's result on one device.
Transposes, sums across devices and the like commute with adding, and so wait for the end.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxbf16._core.dtypes import F32, is_narrow
from jaxbf16._sharding.specs import MeshAxes, Spec, as_partition_spec, shard_count, spec_of

Finish = Callable[[jax.Array], jax.Array]


class Step:
    """A linear step from a term to its gradient. `inner` stands for the steps nearer the term."""

    def zeros(self, inner: Callable[[], jax.Array]) -> jax.Array:
        return inner()

    def finish(self, inner: Finish, total: jax.Array) -> jax.Array:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Linear(Step):
    """An equation that is linear in its one operand."""

    primitive: Primitive
    params: tuple[tuple[str, Hashable], ...]

    def finish(self, inner: Finish, total: jax.Array) -> jax.Array:
        result = self.primitive.bind(inner(total), **dict(self.params))
        return result[0] if self.primitive.multiple_results else result


@dataclasses.dataclass(frozen=True)
class Padded(Step):
    """The term is a part of the gradient. It gains the axes `added`, and then zeros around it."""

    edges: tuple[tuple[int, int, int], ...]
    added: tuple[int, ...] = ()

    def finish(self, inner: Finish, total: jax.Array) -> jax.Array:
        part = lax.expand_dims(inner(total), self.added)
        return lax.pad(part, jnp.zeros((), part.dtype), self.edges)


@dataclasses.dataclass(frozen=True)
class Stacked(Step):
    """The term arises in each step of a scan, and the total has a leading axis for those."""

    length: int

    def zeros(self, inner: Callable[[], jax.Array]) -> jax.Array:
        return lax.broadcast(inner(), (self.length,))

    def finish(self, inner: Finish, total: jax.Array) -> jax.Array:
        return jax.vmap(inner)(total)


@dataclasses.dataclass(frozen=True)
class InShardMap(Step):
    """The term arises in a `shard_map`. The total has a leading axis for the devices.

    Attributes:
        out_spec: That of the result which the term was a part of.
        varying: The manual axes along which the term varies.
    """

    mesh: Any
    manual: MeshAxes
    check_vma: bool
    out_spec: PartitionSpec
    varying: MeshAxes = ()

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(self.varying or None)

    def zeros(self, inner: Callable[[], jax.Array]) -> jax.Array:
        return self._mapped(lambda: inner()[None], (), self.spec)()

    def finish(self, inner: Finish, total: jax.Array) -> jax.Array:
        return self._mapped(lambda own: inner(own[0]), self.spec, self.out_spec)(total)

    def _mapped(self, body: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        return jax.shard_map(
            body,
            mesh=self.mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(self.manual),
            check_vma=self.check_vma,
        )


@dataclasses.dataclass(frozen=True)
class Unsummed(Step):
    """The total has leading axes, sharded by `spec`, so that each device adds to its own part."""

    mesh: AbstractMesh
    spec: Spec

    def zeros(self, inner: Callable[[], jax.Array]) -> jax.Array:
        part = inner()
        spec = as_partition_spec((*self.spec, *spec_of(jax.typeof(part))))
        counts = [shard_count(self.mesh, axes) for axes in self.spec]
        return lax.broadcast(part, counts, out_sharding=NamedSharding(self.mesh, spec))

    def finish(self, inner: Finish, total: jax.Array) -> jax.Array:
        return total.sum(range(len(self.spec)))


class Slot(NamedTuple):
    """Terms that have one slot share a total.

    Attributes:
        gradient: The number of the gradient that they are a part of.
        steps: From that gradient to the terms.
        term: Their type, once they are reached.
    """

    gradient: int
    steps: tuple[Step, ...] = ()
    term: ShapedArray | None = None

    def after(self, step: Step) -> "Slot":
        return self._replace(steps=(*self.steps, step))

    def of(self, term: ShapedArray) -> "Slot":
        dtype = F32 if is_narrow(term.dtype) else term.dtype
        varying = term.manual_axis_type.varying

        def settled(step: Step) -> Step:
            if not isinstance(step, InShardMap):
                return step
            axes = tuple(a for a in step.manual if a in varying or not step.check_vma)
            return dataclasses.replace(step, varying=axes)

        steps = tuple(map(settled, self.steps))
        return Slot(self.gradient, steps, term.update(dtype=dtype, weak_type=False))

    def zeros(self) -> jax.Array:
        assert self.term is not None
        make: Callable[[], Any] = functools.partial(ad.zeros_like_aval, self.term)
        for step in reversed(self.steps):
            make = functools.partial(step.zeros, make)
        return make()

    def finish(self, total: jax.Array) -> jax.Array:
        finish: Finish = jnp.asarray
        for step in reversed(self.steps):
            finish = functools.partial(step.finish, finish)
        return finish(total)


def finished(slots: Sequence[Slot], totals: Sequence[jax.Array]) -> dict[int, jax.Array]:
    """Each gradient that has a term, by its number."""
    parts: dict[int, list[jax.Array]] = {}
    for slot, total in zip(slots, totals, strict=True):
        parts.setdefault(slot.gradient, []).append(slot.finish(total))
    return {number: functools.reduce(operator.add, own) for number, own in parts.items()}
