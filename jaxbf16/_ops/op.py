"""The scaffold of every primitive: evaluation, batching and lowering, from one description."""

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
from jax.typing import DTypeLike

from jaxbf16._runtime import backends
from jaxbf16._runtime.backends import Backend


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: DTypeLike


@dataclasses.dataclass(frozen=True)
class Op(abc.ABC):
    """An operation with its static parameters. Each subclass is one JAX primitive.

    Operands have the same number of leading batch axes, which broadcast from size 1. That makes
    one batching rule serve all ops. `xla` and `native` see one device's arrays.
    """

    name: ClassVar[str]
    native_backends: ClassVar[tuple[Backend, ...]] = ()
    primitive: ClassVar[Primitive]

    backend: Backend

    def __init_subclass__(cls) -> None:
        cls.primitive = _define(f"jaxbf16_{cls.name}")

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return self.primitive.bind(*operands, op=self)

    @abc.abstractmethod
    def results(self, *operands: Any) -> Sequence[Result]:
        """The shape and dtype of each result."""

    @abc.abstractmethod
    def xla(self, *operands: Any) -> Sequence[jax.Array]:
        """The op in pure JAX."""

    def native(self, *operands: Any) -> Sequence[jax.Array]:
        """The op as a custom call, for those with `native_backends`. No operand is empty."""
        raise NotImplementedError(self.name)

    def jvp(self, primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        raise TypeError(
            f"{self.name} is not differentiable. Use jaxbf16.matmul, which has first-order "
            "reverse-mode gradients, or wrap the operands in jax.lax.stop_gradient."
        )


def _abstract_eval(*operands: ShapedArray, op: Op) -> list[ShapedArray]:
    like = operands[0]
    return [
        like.update(shape, dtype, weak_type=False, sharding=like.sharding.update(spec=jax.P()))
        for shape, dtype in op.results(*operands)
    ]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, op: Op
) -> tuple[list[jax.Array], list[int]]:
    leading = [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    results = op(*leading)
    return results, [0] * len(results)


def _lower(platform: str | None, ctx: Any, *operands: Any, op: Op) -> Any:
    platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
    backend = backends.choose(op.name, op.backend, op.native_backends, platform)
    nothing_to_launch = any(0 in aval.shape for aval in ctx.avals_in)
    return mlir.lower_fun(op.xla if backend == "xla" or nothing_to_launch else op.native)(
        ctx, *operands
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
