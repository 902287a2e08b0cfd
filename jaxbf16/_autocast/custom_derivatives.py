"""`custom_jvp` and `custom_vjp` under `autocast`.

Rewriting only such a function's body would be undone under `grad`, which runs its rule instead.
So each gets a new rule, which traces the original derivative and runs that under the policy.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad

from jaxbf16._autocast import policy
from jaxbf16._autocast.values import Run, Value, as_declared, emptied, run_as_declared, through
from jaxbf16._runtime.compat import Eqn


def in_custom_jvp(run: Run, eqn: Eqn, values: list[Value]) -> list[Value]:
    types = [atom.aval for atom in eqn.invars]
    # An FP8 product has no transpose, so a weight is an ordinary operand in the derivative.
    plain = [dataclasses.replace(value, leaf=None) for value in emptied(values)]

    def with_rule(fn: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

            def derivative(primals: list[Any], moving: dict[int, Any]) -> Any:
                of, at = _varying_only(eqn, primals, moving)
                return jax.jvp(of, [at], [moving])[1]

            inputs = [*map(Value.holding, plain, primals), *map(Value, moving.values())]
            moved = _call(run, derivative, (types, {i: types[i] for i in moving}), inputs)
            results = custom(*primals)
            return results, list(map(_as_tangent_of, results, moved))

        custom = jax.custom_jvp(fn)
        custom.defjvp(rule, symbolic_zeros=True)
        return custom

    return through(with_rule, functools.partial(run, eqn.params["call_jaxpr"]), values)


def in_custom_vjp(run: Run, eqn: Eqn, values: list[Value]) -> list[Value]:
    """Results keep their declared dtypes, on which the two passes must agree."""
    types = [atom.aval for atom in eqn.invars]
    like, dtypes = emptied(values), [value.dtype for value in values]

    def forward(*primals: Any) -> tuple[list[Any], _Pullback]:
        moving = [i for i, primal in enumerate(primals) if primal.perturbed]

        def linearized(*primals: Any) -> Any:
            of, at = _varying_only(eqn, primals, moving)
            return jax.vjp(of, at)

        traced, (_, pullback) = jax.make_jaxpr(linearized, return_shape=True)(*types)
        results = run(traced, [v.holding(p.value) for v, p in zip(like, primals, strict=True)])
        count = len(eqn.outvars)
        declared = jax.tree.structure(pullback), tuple(traced.out_avals[count:])
        kept = _Pullback([result.array for result in results[count:]], declared)
        return as_declared(results[:count], eqn.outvars), kept

    def backward(kept: _Pullback, cotangents: list[Any]) -> tuple[Any, ...]:
        structure, kept_types = kept.declared
        floats = {
            i: ad.zeros_like_aval(c.aval) if isinstance(c, SymbolicZero) else c
            for i, c in enumerate(cotangents)
            if c.dtype != jax.dtypes.float0
        }

        def pull(leaves: Any, floats: dict[int, Any]) -> Any:
            whole = [
                floats.get(i, np.zeros(c.shape, jax.dtypes.float0))
                for i, c in enumerate(cotangents)
            ]
            return structure.unflatten(leaves)(whole)[0]

        inputs = list(map(Value, [*kept.leaves, *floats.values()]))
        pulled = _call(run, pull, (kept_types, floats), inputs)
        return tuple(pulled[i].to(own) if i in pulled else None for i, own in enumerate(dtypes))

    custom = jax.custom_vjp(functools.partial(run_as_declared, run, eqn.params["call_jaxpr"], like))
    custom.defvjp(forward, backward, symbolic_zeros=True)
    return list(map(Value, custom(*(value.array for value in values))))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pullback:
    """The leaves of what `jax.vjp` returned, in the dtypes that the policy left them in."""

    leaves: list[Any]
    declared: Any = dataclasses.field(metadata={"static": True})


def _varying_only(eqn: Eqn, primals: Sequence[Any], moving: Any) -> tuple[Any, dict[int, Any]]:
    """The original operation as a function of the `moving` operands alone, and their values."""

    def of(moved: dict[int, Any]) -> list[Any]:
        return list(policy.bind(eqn, [moved.get(i, primal) for i, primal in enumerate(primals)]))

    return of, {i: primals[i] for i in moving}


def _as_tangent_of(primal: Any, tangent: Value) -> Any:
    if tangent.dtype == jax.dtypes.float0:
        return zero_from_primal(primal, symbolic_zeros=True)
    return tangent.to(jax.typeof(primal).dtype)


def _call(run: Run, fn: Callable[..., Any], types: Any, values: Sequence[Value]) -> Any:
    """Traces `fn` on the pytree of arguments `types`, and runs it on `values`, their leaves."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*types)
    return jax.tree.unflatten(jax.tree.structure(shapes), run(traced, values))
