"""Evaluates a traced program under the policy, inside its loops, branches and custom rules too."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal, jaxprs_in_params

from jaxbf16._autocast import policy, stored
from jaxbf16._autocast.custom_derivatives import in_custom_jvp, in_custom_vjp
from jaxbf16._autocast.forwarding import handed_on
from jaxbf16._autocast.values import (
    Origin,
    Precision,
    Value,
    arrays_of,
    as_declared,
    decoded,
    refilled,
    run_as_declared,
    through,
)
from jaxbf16._core.dtypes import F32
from jaxbf16._core.quantized import whole_block_counts
from jaxbf16._ops.gemm.bf16 import Bf16Gemm
from jaxbf16._ops.gemm.weight import WeightGemm
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Eqn, Traced
from jaxbf16._sharding.specs import as_spec, shard_count

Values = list[Value]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """With `recomputes`, the backward pass repeats each stretch of cheap operations.

    It then keeps only what entered the stretch, which is mostly 16 bits wide, and none of the
    float32 values inside it.
    """

    precision: Precision
    recomputes: bool = True

    def run(self, traced: Traced, values: Sequence[Value]) -> Values:
        jaxpr = compat.opened(traced)
        constants = map(Value.given, getattr(traced, "consts", ()))
        scope = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *values], strict=True))
        last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in _variables(eqn.invars)}
        last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))

        done = 0
        for cheap, group in itertools.groupby(jaxpr.eqns, _is_cheap):
            eqns = list(group)
            done += len(eqns)
            only_moves = all(eqn.primitive.name in policy.MOVING for eqn in eqns)
            if cheap and self.recomputes and not only_moves:
                kept = [v for eqn in eqns for v in eqn.outvars if last_use.get(v, -1) >= done]
                scope.update(zip(kept, self._recomputed(eqns, scope, kept), strict=True))
            else:
                self._evaluate(eqns, scope)
            scope = {v: value for v, value in scope.items() if last_use.get(v, -1) >= done}
        return [_read(scope, atom) for atom in jaxpr.outvars]

    def _evaluate(self, eqns: Sequence[Eqn], scope: dict[Any, Value]) -> None:
        for eqn in eqns:
            values = [_read(scope, atom) for atom in eqn.invars]
            source = eqn.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
                if rule := getattr(self, f"_in_{eqn.primitive.name}", None):
                    results = rule(eqn, values)
                    if eqn.primitive.name in ("scan", "while", "cond"):
                        results = _replaced(results, _weights_handed_on(eqn, values, len(results)))
                else:
                    results = policy.apply(eqn, values, self.precision)
            scope.update(zip(eqn.outvars, results, strict=True))

    def _recomputed(self, eqns: Sequence[Eqn], scope: dict[Any, Value], kept: list[Any]) -> Values:
        used = dict.fromkeys(v for eqn in eqns for v in _variables(eqn.invars) if v in scope)

        def body(values: Values) -> Values:
            inner = dict(zip(used, values, strict=True))
            dataclasses.replace(self, recomputes=False)._evaluate(eqns, inner)
            return [inner[v] for v in kept]

        checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)
        return through(checkpoint, body, [scope[v] for v in used])

    # The rule for a higher-order primitive is the method `_in_` and its name.

    def _in_jit(self, eqn: Eqn, values: Values) -> Values:
        def constrained(value: Value, sharding: Any) -> Value:
            if not isinstance(sharding, jax.sharding.Sharding):
                return value
            explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
            place = jax.reshard if explicit else lax.with_sharding_constraint
            array = place(value.array, sharding)
            return value.holding(array, stored.placed_like(value.stored, array))

        values = list(map(constrained, values, eqn.params["in_shardings"]))
        results = self.run(eqn.params["jaxpr"], values)
        return list(map(constrained, results, eqn.params["out_shardings"]))

    def _in_closed_call(self, eqn: Eqn, values: Values) -> Values:
        return self.run(eqn.params["call_jaxpr"], values)

    def _in_remat2(self, eqn: Eqn, values: Values) -> Values:
        params = eqn.params

        def saves(primitive: Any, *avals: Any, **own: Any) -> Any:
            saved = params["policy"](primitive, *avals, **own)
            if primitive not in (Bf16Gemm.primitive, WeightGemm.primitive) or saved is True:
                return saved
            # To the program's policy, this is still its dot_general.
            op = own["op"]
            numbers = op.dimension_numbers if isinstance(op, Bf16Gemm) else _numbers(avals[-2])
            return params["policy"](lax.dot_general_p, *avals, dimension_numbers=numbers)

        def checkpoint(fn: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
            return functools.partial(compat.rebind_checkpoint, eqn, fn, params["policy"] and saves)

        # The program's own policy decides what is kept in there.
        inside = dataclasses.replace(self, recomputes=False)
        return through(checkpoint, functools.partial(inside.run, params["jaxpr"]), values)

    def _in_shard_map(self, eqn: Eqn, values: Values) -> Values:
        params, specs = eqn.params, eqn.params["in_specs"]
        values = [
            _in_whole_blocks(*pair, params["mesh"]) for pair in zip(values, specs, strict=True)
        ]
        of_stored = [
            spec for v, spec in zip(values, specs, strict=True) for _ in jax.tree.leaves(v.stored)
        ]

        def mapped(fn: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
            return jax.shard_map(
                fn,
                mesh=params["mesh"],
                in_specs=(*specs, *of_stored),
                out_specs=list(params["out_specs"]),
                axis_names=params["newly_manual_axes"],
                check_vma=params["check_vma"],
            )

        if params["check_vma"]:
            return through(mapped, lambda own: decoded(self.run(params["jaxpr"], own)), values)

        # Unchecked, shard_map adds gradients up in their own dtype.
        def body(wide: Values) -> Values:
            return decoded(self.run(params["jaxpr"], _narrowed_like(values, wide)))

        return through(mapped, body, _widened(values))

    def _in_scan(self, eqn: Eqn, values: Values) -> Values:
        traced, (start, stop) = eqn.params["jaxpr"], compat.scan_carry_range(eqn)
        fixed, unchanged = values[:start], _weights_handed_on(eqn, values, stop - start)
        xs = [
            x.holding(x.array) if x.stored and len(x.stored.shape) == 2 else x
            for x in values[stop:]
        ]
        carried = eqn.invars[start:stop]

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            narrow = _narrowed_like([*fixed, *unchanged.values()], wide)
            weights = dict(zip(unchanged, narrow[start:], strict=True))
            inputs = narrow[:start] + _replaced(list(map(Value, carry)), weights)
            results = self.run(traced, inputs + refilled(xs, slices))
            ys = [result.array for result in results[len(carry) :]]
            return as_declared(results[: len(carry)], carried), ys

        # The gradients of fixed operands are added up over the steps.
        wide = _widened([*fixed, *unchanged.values()])
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        initial = as_declared(values[start:stop], carried)
        carry, ys = lax.scan(step, initial, arrays_of(xs), **options)
        return list(map(Value, carry + ys))

    def _in_while(self, eqn: Eqn, values: Values) -> Values:
        params = eqn.params
        middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        unchanged = _weights_handed_on(eqn, values, len(eqn.outvars))

        def run(traced: Traced, fixed: Values, carry: list[Any]) -> list[Any]:
            inputs = fixed + _replaced(list(map(Value, carry)), unchanged)
            return run_as_declared(self.run, traced, inputs, *arrays_of(inputs))

        carry = lax.while_loop(
            lambda carry: run(params["cond_jaxpr"], values[:middle], carry)[0],
            lambda carry: run(params["body_jaxpr"], values[middle:start], carry),
            as_declared(values[start:], eqn.invars[start:]),
        )
        return list(map(Value, carry))

    def _in_cond(self, eqn: Eqn, values: Values) -> Values:
        arrays = arrays_of(values)
        branches = tuple(
            jax.make_jaxpr(functools.partial(run_as_declared, self.run, branch, values[1:]))(
                *arrays[1:]
            )
            for branch in eqn.params["branches"]
        )
        return list(map(Value, policy.bind(eqn, arrays, branches=branches)))

    def _in_custom_jvp_call(self, eqn: Eqn, values: Values) -> Values:
        return in_custom_jvp(self.run, eqn, decoded(values))

    def _in_custom_vjp_call(self, eqn: Eqn, values: Values) -> Values:
        return in_custom_vjp(self.run, eqn, decoded(values))


def _weights_handed_on(eqn: Eqn, values: Values, count: int) -> dict[int, Value]:
    """Those among the first `count` results. A loop that carries a weight has not changed it."""
    if not any(value.leaf for value in values):
        return {}
    operands = {result: handed_on(eqn, result) for result in range(count)}
    return {result: values[i] for result, i in operands.items() if i is not None and values[i].leaf}


def _replaced(values: Values, changes: dict[int, Value]) -> Values:
    return [changes.get(i, value) for i, value in enumerate(values)]


def _numbers(w: Any) -> Any:
    """Policies read only the batch axes of a product."""
    batch = tuple(range(w.ndim - 2))
    return ((), ()), (batch, batch)


def _in_whole_blocks(value: Value, spec: Any, mesh: Any) -> Value:
    """Keeps a stored weight if its scales can be sharded as its values are."""
    if value.stored is None:
        return value
    shape = value.stored.shape
    counts = [shard_count(mesh, axes) for axes in as_spec(spec, len(shape))[-2:]]
    whole = all(n in whole_block_counts(size) for n, size in zip(counts, shape[-2:], strict=True))
    return value.holding(
        value.array, stored.placed_like(value.stored, value.array) if whole else None
    )


def _widened(values: Sequence[Value]) -> Values:
    return [value.recast(value.to(F32)) for value in values]


def _narrowed_like(originals: Sequence[Value], wide: Sequence[Value]) -> Values:
    return [new.recast(new.to(old.dtype)) for old, new in zip(originals, wide, strict=True)]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _read(scope: dict[Any, Value], atom: Any) -> Value:
    if not isinstance(atom, Literal):
        return scope[atom]
    is_number = (
        np.ndim(atom.val) == 0
        and np.isrealobj(atom.val)
        and jax.typeof(atom.val).dtype != jax.dtypes.float0
    )
    return Value(atom.val, Origin.SCALAR, float(atom.val)) if is_number else Value(atom.val)


def _is_cheap(eqn: Eqn) -> bool:
    if eqn.primitive.name not in ("jit", "custom_jvp_call"):
        return eqn.primitive.name in policy.CHEAP
    return all(
        _is_cheap(inner)
        for jaxpr in jaxprs_in_params(eqn.params)
        for inner in compat.opened(jaxpr).eqns
    )
