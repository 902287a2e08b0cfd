"""Binds a program's equations again, with new operands or a new body."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import source_info_util

from jaxbf16._core.symbolic import scan_length
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Eqn

T = TypeVar("T")


def bind(eqn: Eqn, arrays: Sequence[Any], **changed: Any) -> list[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params | changed))
    return results if eqn.primitive.multiple_results else [results]


def with_body(eqn: Eqn, body: Callable[[Any], Any], operands: Any) -> Any:
    """A call like `eqn`, but of `body`, which takes and gives pytrees."""
    traced, shapes = jax.make_jaxpr(body, return_shape=True)(operands)
    results = bind(eqn, jax.tree.leaves(operands), jaxpr=traced)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def shard_map_like(
    eqn: Eqn, body: Callable[..., Any], out_specs: Any, *further_specs: Any
) -> Callable[..., Any]:
    """A `shard_map` like `eqn`, but of `body`.

    An operand may be a pytree, whose arrays are all divided as the original was. After the
    original's operands, it takes one for each of `further_specs`.
    """
    params = eqn.params
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=(*params["in_specs"], *further_specs),
        out_specs=out_specs,
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def scan_like(
    eqn: Eqn, step: Callable[[T, Any], tuple[T, Any]], carry: T, xs: Any
) -> tuple[T, Any]:
    params = eqn.params
    return lax.scan(
        step, carry, xs, scan_length(params["length"]), params["reverse"], params["unroll"]
    )


def while_like(
    eqn: Eqn,
    goes_on: Callable[[list[Any]], jax.Array],
    step: Callable[[list[Any], T], tuple[list[Any], T]],
    carry: list[Any],
    state: T,
) -> tuple[list[Any], T]:
    """A loop over `eqn`'s carry and a further state.

    Under `vmap` the primitive has a predicate for each example, which `lax.while_loop` refuses.
    """
    mapped = tuple(range(eqn.params["cond_jaxpr"].out_avals[0].ndim))

    def body(both: tuple[list[Any], T]) -> tuple[list[Any], T]:
        new, state = step(*both)
        if mapped:
            running = goes_on(both[0])
            masks = (lax.broadcast_in_dim(running, x.shape, mapped) for x in new)
            new = list(map(lax.select, masks, new, both[0]))
        return new, state

    return lax.while_loop(lambda both: goes_on(both[0]).any(), body, (carry, state))


def placed(array: Any, sharding: Any) -> Any:
    """What one of a `jit`'s `in_shardings` or `out_shardings` asks for, without the `jit`."""
    if array is None or not isinstance(sharding, jax.sharding.Sharding):
        return array
    explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
    return (jax.reshard if explicit else lax.with_sharding_constraint)(array, sharding)


@contextlib.contextmanager
def in_place_of(eqn: Eqn) -> Iterator[None]:
    """Gives what is traced inside the source line, the named scopes and the settings of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def compiled_once(
    rule: Callable[[Any, Eqn, Any], T], context: Hashable, eqn: Eqn, values: Any
) -> T:
    """`rule(context, eqn, values)`, for a higher-order equation and a pytree of operands.

    Outside `jit`, JAX compiles such an equation once for the program that it holds. A rule makes a
    new program at each call, so there it goes through a `jit` that is keyed by the old one.
    """
    if compat.is_being_staged(values):
        return rule(context, eqn, values)
    return _staged(_Call(rule, context, eqn), values)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    rule: Callable[[Any, Eqn, Any], Any]
    context: Hashable
    eqn: Eqn

    @functools.cached_property
    def key(self) -> Hashable:
        return self.rule, self.context, self.eqn.primitive, tuple(self.eqn.params.items())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self.key == other.key


@jax.jit(static_argnums=0)
def _staged(call: _Call, values: Any) -> Any:
    return call.rule(call.context, call.eqn, values)
