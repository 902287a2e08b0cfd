"""Linear maps across devices, as one primitive. Each names its transpose, which is as safe."""

import abc
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxbf16._runtime.compat import IrValue, LoweringContext
from jaxbf16._runtime.config import bf16_sums_allowed
from jaxbf16._sharding import lowering, sums
from jaxbf16._sharding.plan import Signature
from jaxbf16._sharding.specs import (
    MeshAxes,
    as_partition_spec,
    mapped_count,
    mesh_of,
    spec_of,
    varying_axes,
)

linear_map_p = Primitive("jaxbf16_collective")


@dataclasses.dataclass(frozen=True)
class LinearMap(abc.ABC):
    """Acts over the manual mesh `axes`, and along `axis` if it needs one.

    Attributes:
        adds: Whether it adds elements up, where the others only move them.
        equalizes: Whether it leaves all those devices with the same values.
    """

    communicates: ClassVar[bool] = True
    adds: ClassVar[bool] = False
    equalizes: ClassVar[bool] = False

    axes: MeshAxes
    axis: int = 0

    def __call__(self, x: jax.Array) -> jax.Array:
        return linear_map_p.bind(x, op=self)

    @property
    def count(self) -> int:
        return mapped_count(self.axes)

    @abc.abstractmethod
    def apply(self, x: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def transpose(self, cotangent: jax.Array) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Sum(LinearMap):
    """With `invariant`, types track variance: the sum is one value, not one for each device."""

    adds = equalizes = True

    invariant: bool = True
    mean: bool = False

    def apply(self, x: jax.Array) -> jax.Array:
        return sums.safe_sum(x, self.axes, self.count if self.mean else 1)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        if not self.invariant:
            return self(cotangent)
        if self.mean:
            cotangent = (cotangent.astype(jnp.float32) / self.count).astype(cotangent.dtype)
        return Vary(self.axes)(cotangent)


class Vary(LinearMap):
    """Changes only the type. `lax.pcast` does the same, but its transpose adds in bf16."""

    communicates = False

    def apply(self, x: jax.Array) -> jax.Array:
        return lax.pcast(x, self.axes, to="varying")

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        return Sum(self.axes)(cotangent)


@dataclasses.dataclass(frozen=True)
class Scatter(LinearMap):
    adds = True

    in_order: bool = False

    def apply(self, x: jax.Array) -> jax.Array:
        scattered = tuple(self.axes if i == self.axis else () for i in range(x.ndim))
        return sums.safe_scatter(x, scattered, self.in_order).astype(x.dtype)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        return Gather(self.axes, self.axis)(cotangent)


@dataclasses.dataclass(frozen=True)
class Gather(LinearMap):
    equalizes = True

    to: sums.To = "varying"

    def apply(self, x: jax.Array) -> jax.Array:
        return sums.gather(x, self.axes, self.axis, self.to)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        return (Scatter if self.to == "varying" else Slice)(self.axes, self.axis)(cotangent)


class Slice(LinearMap):
    """This device's piece of an array that is typed as replicated."""

    communicates = False

    def apply(self, x: jax.Array) -> jax.Array:
        return sums.own_piece(x, self.axes, self.axis)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        return Gather(self.axes, self.axis, to="invarying")(cotangent)


def vary(x: jax.Array, axes: Sequence[Hashable]) -> jax.Array:
    """Types x as varying over `axes` too."""
    missing = set(axes) - varying_axes(x)
    if not missing:
        return x
    ordered = tuple(axis for axis in mesh_of(x).axis_names if axis in missing)
    if sums.needs_safe_sum(x.dtype, bf16_sums_allowed()):
        return Vary(ordered)(x)
    return lax.pcast(x, ordered, to="varying")


def vary_together(*arrays: jax.Array) -> list[jax.Array]:
    axes = [axis for x in arrays for axis in varying_axes(x)]
    return [vary(x, axes) for x in arrays]


def _unsharded(x: ShapedArray) -> ShapedArray:
    """`apply` sees one device's array, whatever other mesh axes the whole is sharded over."""
    return x.update(sharding=x.sharding.update(spec=jax.P()))


def _abstract_eval(x: ShapedArray, *, op: LinearMap) -> ShapedArray:
    y: Any
    [y] = jax.make_jaxpr(op.apply)(_unsharded(x)).out_avals
    kept = (on if x.shape[i] == y.shape[i] else () for i, on in enumerate(spec_of(x)))
    return y.update(sharding=y.sharding.update(spec=as_partition_spec(tuple(kept))))


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int], *, op: LinearMap
) -> tuple[jax.Array, int]:
    return dataclasses.replace(op, axis=op.axis + 1)(jnp.moveaxis(operands[0], axes[0], 0)), 0


def _lower(ctx: LoweringContext, x: IrValue, *, op: LinearMap) -> Sequence[IrValue]:
    [aval] = ctx.avals_in
    if not (op.communicates and aval.size and lowering.spans_devices(ctx)):
        inner = ctx.replace(avals_in=[_unsharded(aval)]) if op.communicates else ctx
        return mlir.lower_fun(lambda x: [op.apply(x)])(inner, x)
    # On a partly manual mesh, XLA would first gather x over the other axes.
    whole = None if isinstance(op, Sum) else op.axis
    labels = [None if axis == whole else f"axis{axis}" for axis in range(aval.ndim)]
    return lowering.lower_sharded(
        ctx,
        [x],
        description=repr(op),
        signature=Signature([labels], [labels]),
        on_shards=lambda plan: lambda shard: [op.apply(shard)],
    )


linear_map_p.def_impl(functools.partial(xla.apply_primitive, linear_map_p))
linear_map_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[linear_map_p] = _batch
ad.deflinear2(linear_map_p, lambda cotangent, x, *, op: [op.transpose(cotangent)])
mlir.register_lowering(linear_map_p, _lower)
