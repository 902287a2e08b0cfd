"""Loops and branches under `autocast`. Carries and the results of branches keep their dtypes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._autocast import needs
from jaxbf16._autocast.calls import Runner
from jaxbf16._autocast.needs import Needs
from jaxbf16._autocast.values import Value, Values, as_declared, narrowed_like, widened
from jaxbf16._core.dtypes import F32, DType
from jaxbf16._core.symbolic import scan_length
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Jaxpr, Traced
from jaxbf16._tracing import rebinding
from jaxbf16._tracing.forwarding import handed_on


def in_scan(runner: Runner, eqn: Eqn, values: Values, of_results: Needs) -> Values:
    params, (start, stop) = eqn.params, compat.scan_carry_range(eqn)
    unchanged, carried = _weights_handed_on(eqn, values, stop - start), eqn.invars[start:stop]
    xs = [x.holding(x.array) if x.stored and x.array.ndim == 2 else x for x in values[stop:]]
    if runner.options.has_recipe:
        body = compat.opened(params["jaxpr"])
        xs = [_cast_early(x, body, atom) for x, atom in zip(xs, body.invars[stop:], strict=True)]
    fixed = [*values[:start], *unchanged.values()]
    # The gradients of fixed operands are added up over the steps.
    wide, dtypes = widened(fixed), [value.dtype for value in fixed]

    def step(carry: list[Any], slices: Values) -> tuple[list[Any], list[Any]]:
        narrow = narrowed_like(dtypes, wide)
        weights = dict(zip(unchanged, narrow[start:], strict=True))
        inputs = narrow[:start] + _replaced(list(map(Value, carry)), weights) + slices
        results = runner.run(params["jaxpr"], inputs, needs.in_loop(eqn, of_results))
        ys = results[len(carry) :]
        # Runs of layers could differ in the dtypes that they give.
        stacked = as_declared(ys, eqn.outvars[len(carry) :]) if len(runs) > 1 else None
        return as_declared(results[: len(carry)], carried), stacked or [y.array for y in ys]

    runs = runner.options.runs(xs, params["length"])
    carry, parts = as_declared(values[start:stop], carried), {}
    pieces = list(zip(runs, _cut(xs, runs), strict=True))
    for run, piece in reversed(pieces) if params["reverse"] else pieces:
        length = len(run) if len(runs) > 1 else scan_length(params["length"])
        stacks = [x.with_leaf(x.leaf and x.leaf.in_scan(run)) for x in piece]
        carry, parts[run] = lax.scan(
            step, carry, stacks, length, params["reverse"], params["unroll"]
        )
    ys = [jnp.concatenate(y) if y[1:] else y[0] for y in zip(*map(parts.get, runs), strict=True)]
    return _with_weights_handed_on(eqn, values, carry + ys)


def _cast_early(stack: Value, body: Jaxpr, layer: Atom) -> Value:
    """If the body only casts its layer of a weight to 16 bits, this casts the whole stack.

    The gradients are then stacked in 16 bits too. FP8 products read `uncast`, so the cast is free.
    """
    if not stack.leaf or stack.leaf.skipped or stack.dtype != F32 or layer.aval.ndim < 2:
        return stack
    dtype, *others = _casts_of(layer, body) or [None]
    if dtype is None or others or (uncast := stack.uncast_for(dtype)) is None:
        return stack
    return Value(stack.array.astype(dtype), None, stack.facts, uncast)


def _casts_of(atom: Atom, jaxpr: Jaxpr) -> list[DType | None]:
    """For each use of it, inside calls too, the dtype that it is cast to, or else None."""
    found: list[DType | None] = [None for result in jaxpr.outvars if result is atom]
    for eqn in jaxpr.eqns:
        for i in (i for i, operand in enumerate(eqn.invars) if operand is atom):
            if compat.kind_of(eqn) in ("jit", "checkpoint"):
                inner = compat.opened(compat.body_of(eqn))
                found += _casts_of(inner.invars[i], inner)
            else:
                is_cast = eqn.primitive is lax.convert_element_type_p
                found.append(eqn.params["new_dtype"] if is_cast else None)
    return found


def _cut(xs: Values, runs: list[range]) -> list[Values]:
    """The part of every stack for each run."""
    if len(runs) == 1:
        return [xs]
    leaves, structure = jax.tree.flatten(xs)
    parts = [lax.split(x, list(map(len, runs))) for x in leaves]
    return [jax.tree.unflatten(structure, [part[i] for part in parts]) for i in range(len(runs))]


def in_while(runner: Runner, eqn: Eqn, values: Values, of_results: Needs) -> Values:
    params = eqn.params
    middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    unchanged = _weights_handed_on(eqn, values, len(eqn.outvars))

    def run(traced: Traced, fixed: Values, own: Needs, carry: list[Any]) -> list[Any]:
        inputs = fixed + _replaced(list(map(Value, carry)), unchanged)
        # Copies, so that no cast from inside the loop stays on a value outside it.
        return _as_declared(runner, traced, own, [value.recast(value.array) for value in inputs])

    of_body = needs.in_loop(eqn, of_results)
    carry, _ = rebinding.while_like(
        eqn,
        lambda carry: run(params["cond_jaxpr"], values[:middle], (), carry)[0],
        lambda carry, _: (run(params["body_jaxpr"], values[middle:start], of_body, carry), None),
        as_declared(values[start:], eqn.invars[start:]),
        None,
    )
    return _with_weights_handed_on(eqn, values, carry)


def in_cond(runner: Runner, eqn: Eqn, values: Values, of_results: Needs) -> Values:
    branches = tuple(
        jax.make_jaxpr(functools.partial(_as_declared, runner, branch, of_results))(values[1:])
        for branch in eqn.params["branches"]
    )
    results = rebinding.bind(eqn, jax.tree.leaves(values), branches=branches)
    return _with_weights_handed_on(eqn, values, results)


def _as_declared(runner: Runner, traced: Traced, of_results: Needs, values: Values) -> list[Any]:
    return as_declared(runner.run(traced, values, of_results), traced.jaxpr.outvars)


def _weights_handed_on(eqn: Eqn, values: Values, count: int) -> dict[int, Value]:
    """The weights that a loop or a branch gives back unchanged, among its first `count` results."""
    if not any(value.leaf for value in values):
        return {}
    operands = {result: handed_on(eqn, result) for result in range(count)}
    return {result: values[i] for result, i in operands.items() if i is not None and values[i].leaf}


def _with_weights_handed_on(eqn: Eqn, values: Values, results: list[Any]) -> Values:
    return _replaced(list(map(Value, results)), _weights_handed_on(eqn, values, len(results)))


def _replaced(values: Values, changes: dict[int, Value]) -> Values:
    return [changes.get(i, value) for i, value in enumerate(values)]
