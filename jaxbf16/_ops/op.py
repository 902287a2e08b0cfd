"""The scaffold of every primitive: its types, batching, sharding and lowering, from one class."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxbf16._ops.checks import DType
from jaxbf16._ops.sharding import lowering, sums
from jaxbf16._ops.sharding.collective import vary_together
from jaxbf16._ops.sharding.plan import Plan, Planner, Signature
from jaxbf16._ops.sharding.types import Spec, as_partition_spec, mesh_of_types, spec_of
from jaxbf16._runtime import backends
from jaxbf16._runtime.backends import Backend
from jaxbf16._runtime.config import bf16_sums_allowed


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: DTypeLike


@dataclasses.dataclass(frozen=True)
class Op(abc.ABC):
    """An operation with its static parameters. Each subclass that has a name is one primitive.

    Operands have the same number of leading batch axes, which broadcast from size 1. That makes
    one batching rule serve all ops. `xla` and `native` see one device's arrays.
    """

    name: ClassVar[str]
    native_backends: ClassVar[tuple[Backend, ...]] = ()
    primitive: ClassVar[Primitive]

    backend: Backend

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.primitive = _define(f"jaxbf16_{cls.name}")

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return self.primitive.bind(*vary_together(*operands), op=self)

    @abc.abstractmethod
    def signature(self) -> Signature:
        """Which axes correspond, from which the sharding rules follow."""

    @abc.abstractmethod
    def results(self, *operands: Any) -> Sequence[Result]:
        """The shape and dtype of each result."""

    @abc.abstractmethod
    def xla(self, *operands: Any) -> Sequence[jax.Array]:
        """The op in pure JAX."""

    def native(self, *operands: Any) -> Sequence[jax.Array]:
        """The op as a custom call, for those with `native_backends`. No operand is empty."""
        raise NotImplementedError(self.name)

    def local(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """Runs on one device, once it is known whether `backend` is "xla"."""
        return (self.xla if self.backend == "xla" else self.native)(*operands)

    def on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.local(*operands)

    def batch(self, operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
        """The op over one more axis, which leads in its results."""
        pairs = zip(operands, axes, strict=True)
        return self(*(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs))

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        raise TypeError(
            f"{self.name} is not differentiable. Use jaxbf16.matmul, which has first-order "
            "reverse-mode gradients, or wrap the operands in jax.lax.stop_gradient."
        )


@dataclasses.dataclass(frozen=True)
class Output:
    """What a product gives, and how the parts of a sharded contraction are added.

    Attributes:
        spec: The explicit mesh axes of its trailing axes, or None to follow the operands.
    """

    dtype: DType
    spec: Spec | None = None
    bf16_sums: bool = dataclasses.field(default_factory=bf16_sums_allowed)

    @property
    def safe_sum(self) -> bool:
        return sums.needs_safe_sum(self.dtype, self.bf16_sums)

    def of_gradient(self, aval: Any) -> "Output":
        """That of the product for an operand's gradient, which has the operand's type."""
        return Output(aval.dtype, spec_of(aval), self.bf16_sums)

    def total(self, plan: Plan, part: jax.Array) -> jax.Array:
        """Adds this device's part to the others'. The sum may come in float32."""
        return sums.reduce(part, plan.reduced, plan.scattered, self.safe_sum)


@dataclasses.dataclass(frozen=True)
class Product(Op):
    """An op that contracts, and has one result."""

    output: Output

    def on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        [part] = self.local(*operands)
        return [self.output.total(plan, part).astype(part.dtype) if plan.reduced else part]


def _abstract_eval(*operands: ShapedArray, op: Op) -> list[ShapedArray]:
    results = [jax.ShapeDtypeStruct(*result) for result in op.results(*operands)]
    mesh = mesh_of_types(*operands)
    specs = Planner(op.signature(), operands, results, mesh).result_types(
        list(map(spec_of, operands)), op.output.spec if isinstance(op, Product) else None
    )
    shardings = [NamedSharding(mesh, as_partition_spec(spec)) for spec in specs]
    return [
        operands[0].update(result.shape, result.dtype, weak_type=False, sharding=sharding)
        for result, sharding in zip(results, shardings, strict=True)
    ]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, op: Op
) -> tuple[list[jax.Array], list[int]]:
    results = op.batch(operands, axes)
    return results, [0] * len(results)


def _lower(platform: str | None, ctx: Any, *operands: Any, op: Op) -> Any:
    platform = platform or lowering.platform_of(ctx)
    op = dataclasses.replace(
        op, backend=backends.choose(op.name, op.backend, op.native_backends, platform)
    )
    if any(0 in aval.shape for aval in ctx.avals_in):
        return lowering.lower_whole(ctx, op.xla, operands)
    if not lowering.spans_devices(ctx):
        return lowering.lower_whole(ctx, op.local, operands)
    return lowering.lower_sharded(
        ctx,
        operands,
        description=repr(op),
        signature=op.signature(),
        on_shards=lambda plan: functools.partial(op.on_shards, plan),
        always_scatter=isinstance(op, Product) and op.output.safe_sum,
    )


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = lambda primals, tangents, *, op: op.jvp(primals, tangents)
    batching.primitive_batchers[primitive] = _batch
    for platform in (None, "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    return primitive
