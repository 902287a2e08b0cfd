"""Calls, loops and branches under `monitor`, each of which must hand out its records."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, Self

import jax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jaxbf16._monitor.origins import Place, Step
from jaxbf16._monitor.tagged import Outcome, Record, Tagged, Tags
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Eqn, Traced
from jaxbf16._runtime.warn import warn_once
from jaxbf16._sharding.linear_maps import vary
from jaxbf16._sharding.specs import as_axes
from jaxbf16._tracing import primitives, rebinding
from jaxbf16._tracing.evaluation import manual_axes
from jaxbf16._tracing.forwarding import handed_on

Values = list[Tagged]


class Runner(Protocol):
    """What these rules need of the `Watcher`."""

    @property
    def place(self) -> Place: ...

    @property
    def steps(self) -> tuple[Step, ...]: ...

    @property
    def manual(self) -> frozenset[Hashable]: ...

    @property
    def unchecked(self) -> frozenset[Hashable]: ...

    def at(self, number: int, **changes: Any) -> Self: ...

    def variance(self, array: Any) -> frozenset[Hashable]: ...

    def run(self, traced: Traced, values: Sequence[Tagged]) -> Outcome: ...


def _in_jit(runner: Runner, eqn: Eqn, values: Values) -> Outcome:
    def placed(value: Tagged, sharding: Any) -> Tagged:
        return jax.tree.map(lambda array: rebinding.placed(array, sharding), value)

    values = list(map(placed, values, eqn.params["in_shardings"]))
    results, records = runner.run(compat.body_of(eqn), values)
    return list(map(placed, results, eqn.params["out_shardings"])), records


def _in_closed_call(runner: Runner, eqn: Eqn, values: Values) -> Outcome:
    return runner.run(compat.body_of(eqn), values)


def _in_checkpoint(runner: Runner, eqn: Eqn, values: Values) -> Outcome:
    return compat.rebind_checkpoint(eqn, functools.partial(runner.run, compat.body_of(eqn)), values)


def _in_shard_map(runner: Runner, eqn: Eqn, values: Values) -> Outcome:
    params, axes = eqn.params, manual_axes(eqn)
    unchecked = runner.unchecked.union(() if params["check_vma"] else axes)
    inside = runner.at(0, manual=runner.manual.union(axes), unchecked=unchecked)

    def entered(shard: Tagged, spec: PartitionSpec) -> Tagged:
        varies, repeats = shard.tags.varies, shard.tags.repeats
        return shard.tagged(varies=varies | (_axes_in(spec) - repeats), repeats=frozenset())

    def left(shard: Tagged, spec: PartitionSpec) -> Tagged:
        varies = shard.tags.varies
        return shard.tagged(varies=varies.difference(axes), repeats=_axes_in(spec) - varies)

    def merged(record: Record) -> Record:
        totals = record.totals
        if params["check_vma"]:
            totals = jax.tree.map(lambda x: vary(x, axes), totals)
        return Record(totals.merged_across(axes), record.label)

    def body(*shards: Tagged) -> Outcome:
        divided = list(map(entered, shards, params["in_specs"]))
        results, records = inside.run(compat.body_of(eqn), divided)
        return list(map(left, results, params["out_specs"])), list(map(merged, records))

    out_specs = list(params["out_specs"]), PartitionSpec()
    return rebinding.shard_map_like(eqn, body, out_specs)(*values)


def _axes_in(spec: PartitionSpec) -> frozenset[Hashable]:
    return frozenset(axis for entry in spec for axis in as_axes(entry))


def _in_scan(runner: Runner, eqn: Eqn, values: Values) -> Outcome:
    params, (start, stop), scan = eqn.params, compat.scan_carry_range(eqn), runner.place
    inside = runner.at(0, steps=(*runner.steps, Step(scan)))

    def step(carry: list[Any], slices: Values) -> tuple[list[Any], Outcome]:
        xs = [
            x.with_each_origin(lambda own: own.indexed(functools.partial(Step, scan)))
            for x in slices
        ]
        carried = _carried(inside, eqn, values[start:stop], carry)
        results, records = inside.run(params["jaxpr"], [*values[:start], *carried, *xs])
        return [result.array for result in results[: len(carry)]], (results[len(carry) :], records)

    initial = [value.array for value in values[start:stop]]
    carry, outcome = rebinding.scan_like(eqn, step, initial, values[stop:])
    ys, records = outcome
    stacks = [y.with_each_origin(lambda own: own.stacked(scan)) for y in ys]
    # Steps that share a weight share its rows.
    return _carried(runner, eqn, values[start:stop], carry) + stacks, [
        r if r.label.weight.moves_with(scan) else Record(r.totals.merged(0), r.label)
        for r in records
    ]


def _in_while(runner: Runner, eqn: Eqn, values: Values) -> Outcome:
    params, arrays = eqn.params, [value.array for value in values]
    middle, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def once(carry: list[Any]) -> tuple[list[Any], list[Record]]:
        operands = values[middle:start] + _carried(runner, eqn, values[start:], carry)
        results, records = runner.at(0).run(params["body_jaxpr"], operands)
        return [result.array for result in results], records

    def step(carry: list[Any], before: list[Record]) -> tuple[list[Any], list[Record]]:
        carry, records = once(carry)
        pairs = zip(before, records, strict=True)
        return carry, [Record(old.totals.merged_with(new.totals), new.label) for old, new in pairs]

    def goes_on(carry: list[Any]) -> Any:
        return jaxpr_as_fun(params["cond_jaxpr"])(*arrays[:middle], *carry)[0]

    if primitives.holds_ours(params["cond_jaxpr"]):
        warn_once("monitor does not see the FP8 products inside the condition of a while loop.")
    nothing = _zeros(_result_types(once, arrays[start:])[1])
    carry, records = rebinding.while_like(eqn, goes_on, step, arrays[start:], nothing)
    return _carried(runner, eqn, values[start:], carry), records


def _carried(runner: Runner, eqn: Eqn, initial: Values, carry: list[Any]) -> Values:
    """Tags a loop's carry. What is only handed on keeps all tags, and the rest its origins."""
    return [
        value
        if handed_on(eqn, i) is not None
        else Tagged(array, tags=Tags(value.tags.origins, runner.variance(array)))
        for i, (array, value) in enumerate(zip(carry, initial, strict=True))
    ]


def _in_cond(runner: Runner, eqn: Eqn, values: Values) -> Outcome:
    """A branch gives zeros for the records of the others, and for totals that only they have."""
    branches = eqn.params["branches"]

    def run(i: int, operands: Values) -> Outcome:
        own = [
            x.tagged(origins=x.tags.origins[i : i + 1])
            if len(x.tags.origins) == len(branches)
            else x
            for x in operands
        ]
        return runner.at(i).run(branches[i], own)

    types = [_result_types(functools.partial(run, i), values[1:]) for i in range(len(branches))]
    by_result = list(zip(*(results for results, _ in types), strict=True))

    def branch(i: int, operands: Values) -> Outcome:
        results, records = run(i, operands)
        alike = [
            Tagged(y.array, y.totals or _zeros(next((t.totals for t in of_all if t.totals), None)))
            .tagged(origins=tuple(t.origin for t in of_all))
            .tagged(varies=values[0].tags.varies.union(*(t.tags.varies for t in of_all)))
            for y, of_all in zip(results, by_result, strict=True)
        ]
        of_each = (records if j == i else _zeros(theirs) for j, (_, theirs) in enumerate(types))
        return alike, [record for own in of_each for record in own]

    traced = [
        jax.make_jaxpr(functools.partial(branch, i), return_shape=True)(values[1:])
        for i in range(len(branches))
    ]
    operands = [values[0].array, *jax.tree.leaves(values[1:])]
    results = rebinding.bind(eqn, operands, branches=tuple(program for program, _ in traced))
    return jax.tree.unflatten(jax.tree.structure(traced[0][1]), results)


def _result_types(fn: Callable[[Any], Any], operands: Any) -> Any:
    """Unlike `jax.eval_shape`, this keeps all that a type says of a mesh."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), traced.out_avals)


def _zeros(types: Any) -> Any:
    return jax.tree.map(ad.zeros_like_aval, types)


RULES: dict[str, Callable[[Any, Eqn, Values], Outcome]] = {
    "jit": _in_jit,
    "closed_call": _in_closed_call,
    "checkpoint": _in_checkpoint,
    "shard_map": _in_shard_map,
    "scan": _in_scan,
    "while": _in_while,
    "cond": _in_cond,
}
