"""`custom_jvp`, `custom_vjp` and `custom_vmap` under `autocast`.

Rewriting only such a function's body would be undone by the transformation, which runs its rule
instead. So each gets a new rule, which traces the original one and runs that under the policy.
JAX keeps a rule after its trace has ended, so those here hold facts and types, and no array.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad

from jaxbf16._autocast.calls import Runner, inlined
from jaxbf16._autocast.needs import Needs
from jaxbf16._autocast.values import Facts, Value, Values, as_declared
from jaxbf16._runtime.compat import Eqn
from jaxbf16._tracing import rebinding


def in_custom_jvp(runner: Runner, eqn: Eqn, values: Values, needs: Needs) -> Values:
    types, facts = [atom.aval for atom in eqn.invars], [value.facts for value in values]
    # An FP8 product has no transpose, so a weight is an ordinary operand in the derivative.
    plain = [own._replace(leaf=None) for own in facts]
    of_results: list[Facts] = []

    @jax.custom_jvp
    def custom(*arrays: Any) -> list[Any]:
        results = inlined(runner, eqn, _with_facts(arrays, facts), needs)
        of_results[:] = [result.facts for result in results]
        return [result.array for result in results]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def derivative(primals: list[Any], moving: dict[int, Any]) -> Any:
            of, at = _varying_only(eqn, primals, moving)
            return jax.jvp(of, [at], [moving])[1]

        inputs = [*_with_facts(primals, plain), *map(Value, moving.values())]
        moved = _call(runner, derivative, (types, {i: types[i] for i in moving}), inputs)
        results = custom(*primals)
        return results, list(map(_as_tangent_of, results, moved))

    custom.defjvp(rule, symbolic_zeros=True)
    return _with_facts(custom(*(value.array for value in values)), of_results)


def in_custom_vjp(runner: Runner, eqn: Eqn, values: Values, needs: Needs) -> Values:
    """Results keep their declared dtypes, on which the two passes must agree."""
    types, facts = [atom.aval for atom in eqn.invars], [value.facts for value in values]
    dtypes = [value.dtype for value in values]
    of_results: list[Facts] = []

    def as_results(results: Values) -> list[Any]:
        of_results[:] = [Facts(leaf=result.leaf) for result in results]
        return as_declared(results, eqn.outvars)

    @jax.custom_vjp
    def custom(*arrays: Any) -> list[Any]:
        return as_results(inlined(runner, eqn, _with_facts(arrays, facts), needs))

    def forward(*primals: Any) -> tuple[list[Any], _Pullback]:
        moving = [i for i, primal in enumerate(primals) if primal.perturbed]

        def linearized(*primals: Any) -> Any:
            of, at = _varying_only(eqn, primals, moving)
            return jax.vjp(of, at)

        traced, (_, pullback) = jax.make_jaxpr(linearized, return_shape=True)(*types)
        results = runner.start(traced, _with_facts([p.value for p in primals], facts), needs)
        count = len(eqn.outvars)
        declared = jax.tree.structure(pullback), tuple(traced.out_avals[count:])
        kept = _Pullback([result.array for result in results[count:]], declared)
        return as_results(results[:count]), kept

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
        pulled = _call(runner, pull, (kept_types, floats), inputs)
        return tuple(pulled[i].to(own) if i in pulled else None for i, own in enumerate(dtypes))

    custom.defvjp(forward, backward, symbolic_zeros=True)
    return _with_facts(custom(*(value.array for value in values)), of_results)


def in_custom_vmap(runner: Runner, eqn: Eqn, values: Values, needs: Needs) -> Values:
    facts = [value.facts for value in values]

    @jax.custom_batching.custom_vmap
    def custom(*arrays: Any) -> list[Any]:
        return as_declared(inlined(runner, eqn, _with_facts(arrays, facts), needs), eqn.outvars)

    @custom.def_vmap
    def rule(size: int, is_mapped: list[bool], *arrays: Any) -> tuple[list[Any], list[bool]]:
        operands, axes = _with_facts(arrays, facts), [0 if own else None for own in is_mapped]
        mapped = jax.vmap(lambda *x: rebinding.bind(eqn, x), tuple(axes), axis_size=size)
        traced = jax.make_jaxpr(mapped)(*as_declared(operands, eqn.invars))
        results = as_declared(runner.start(traced, operands, needs), eqn.outvars)
        return results, [True] * len(results)

    return list(map(Value, custom(*(value.array for value in values))))


def _with_facts(arrays: Sequence[Any], facts: Sequence[Facts]) -> Values:
    return [Value(array, facts=own) for array, own in zip(arrays, facts, strict=True)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pullback:
    """The leaves of what `jax.vjp` returned, in the dtypes that the policy left them in."""

    leaves: list[Any]
    declared: Any = dataclasses.field(metadata={"static": True})


def _varying_only(eqn: Eqn, primals: Sequence[Any], moving: Any) -> tuple[Any, dict[int, Any]]:
    """The original operation as a function of the `moving` operands alone, and their values."""

    def of(moved: dict[int, Any]) -> list[Any]:
        return list(rebinding.bind(eqn, [moved.get(i, primal) for i, primal in enumerate(primals)]))

    return of, {i: primals[i] for i in moving}


def _as_tangent_of(primal: Any, tangent: Value) -> Any:
    if tangent.dtype == jax.dtypes.float0:
        return zero_from_primal(primal, symbolic_zeros=True)
    return tangent.to(jax.typeof(primal).dtype)


def _call(runner: Runner, fn: Callable[..., Any], types: Any, values: Values) -> Any:
    """Traces `fn` on the pytree of arguments `types`, and runs it on `values`, their leaves."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*types)
    results = runner.start(traced, values, (), is_derivative=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
