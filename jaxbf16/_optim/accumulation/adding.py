"""Evaluates a backward pass so that it adds its gradients to running totals.

`Adder` walks back from each gradient, through sums, linear steps, calls and scans, to its terms.
Each term is added where it arises: by its own GEMM or scatter, if it can be.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from jax.sharding import PartitionSpec

from jaxbf16._core.dtypes import FLOATS
from jaxbf16._ops.gemm.accumulating import AccumulatingGemm, unsummed_spec
from jaxbf16._ops.gemm.wgrad import OverTokens
from jaxbf16._ops.op import Gemm
from jaxbf16._optim.accumulation.slots import InShardMap, Linear, Padded, Slot, Stacked, Unsummed
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Traced
from jaxbf16._sharding.linear_maps import Sum
from jaxbf16._sharding.specs import has_automatic_axes, mesh_of, mesh_of_types
from jaxbf16._tracing import primitives, rebinding
from jaxbf16._tracing.evaluation import CALLS, Read, call_like, evaluate, manual_axes

Indices = tuple[jax.Array, ...]
Outcome = tuple[list[Any], list[Any]]  # The results of a program, and the totals after it.

# So many GEMMs may lag behind the backward pass. Each holds its operands, but a sum across devices
# can overlap later work.
MOST_OPEN = 4

# A total is wide already, and is sharded like its parameter.
DROPPED = {"convert_element_type", "copy", "name", "sharding_constraint"}
FILLS = {"broadcast_in_dim", "pvary"}
LINEAR = {
    *("transpose", "reshape", "squeeze", "broadcast_in_dim", "rev"),
    *("psum", "psum_invariant", "device_put"),
}
SCATTER_OPTIONS = {"indices_are_sorted", "unique_indices", "mode", "out_sharding"}


class Adder:
    """A program, some of whose results are added to totals in place of being given.

    Attributes:
        slots: One for each total that `run` takes and gives.
        handed_back: In the body of a call, the slots of operands that are themselves terms. The
            caller adds those.
    """

    def __init__(self, traced: Traced, wanted: Mapping[int, Slot], is_call: bool = False) -> None:
        self._traced, self._wanted, jaxpr = traced, wanted, compat.opened(traced)
        self._makers = {atom: eqn for eqn in jaxpr.eqns for atom in eqn.outvars}
        read = itertools.chain(jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns))
        self._uses = collections.Counter(primitives.variables(list(read)))
        self._anchors = primitives.anchors(jaxpr.eqns)
        self._operands = jaxpr.invars if is_call else []

        self._pending: dict[Atom, Slot] = {}  # These are never computed as they stand.
        self._plain: list[tuple[Atom, Slot]] = []
        self._in_place: dict[int, Slot] = {}
        self._gemms: dict[int, AccumulatingGemm] = {}
        self._inner: dict[int, Adder] = {}
        self._skipped: set[int] = set()
        for i, slot in wanted.items():
            self._want(jaxpr.outvars[i], slot)
        for number, eqn in reversed(list(enumerate(jaxpr.eqns))):
            if own := {
                i: self._pending[y] for i, y in enumerate(eqn.outvars) if y in self._pending
            }:
                self._follow(number, eqn, own)

        operands = enumerate(self._operands)
        self.handed_back = {i: self._pending[x] for i, x in operands if x in self._pending}
        inner = (slot for adder in self._inner.values() for slot in adder.slots)
        own_slots = [*(slot for _, slot in self._plain), *self._in_place.values()]
        self.slots: list[Slot] = list(dict.fromkeys([*own_slots, *inner]))

    @property
    def _gemm_slots(self) -> list[Slot]:
        inner = (slot for adder in self._inner.values() for slot in adder._gemm_slots)
        return [*inner, *(self._in_place[number] for number in sorted(self._gemms))]

    def _want(self, atom: Atom, slot: Slot) -> None:
        if self._is_zero(atom):
            return
        has_one_use = not isinstance(atom, Literal) and self._uses[atom] == 1
        if has_one_use and (atom in self._makers or atom in self._operands):
            self._pending[atom] = slot
        else:
            self._plain.append((atom, slot.of(atom.aval)))

    def _is_zero(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return not np.any(atom.val)
        if (maker := self._makers.get(atom)) is None:
            return False
        return maker.primitive.name in FILLS and self._is_zero(maker.invars[0])

    def _follow(self, number: int, eqn: Eqn, slots: dict[int, Slot]) -> None:
        """Decides how the results of `eqn` that have `slots` reach their totals."""
        kind, first = compat.kind_of(eqn), eqn.outvars[0]
        if inner := _inner_slots(eqn, slots):
            body = eqn.params["jaxpr"] if kind == "scan" else compat.body_of(eqn)
            self._inner[number] = Adder(body, inner, kind in CALLS)
            for i, slot in self._inner[number].handed_back.items():
                self._want(eqn.invars[i], slot)
            slots = {i: slot for i, slot in slots.items() if i not in inner}
        elif 0 in slots and (operands := list(self._linear_in(eqn, slots[0]))):
            self._skipped.add(number)
            for atom, slot in operands:
                self._want(atom, slot)
            return
        elif _is_adding_gemm(eqn):
            self._gemms[number], self._in_place[number] = _gemm_and_slot(eqn, slots[0])
            return
        elif kind == "scatter-add":
            self._in_place[number] = slots[0].of(first.aval)
            self._want(eqn.invars[0], slots[0])
            return
        self._plain += [(eqn.outvars[i], slot.of(eqn.outvars[i].aval)) for i, slot in slots.items()]

    def _linear_in(self, eqn: Eqn, slot: Slot) -> Iterator[tuple[Atom, Slot]]:
        """The operands of an equation that can wait for the totals, each with its own slot."""
        name, params, operands = eqn.primitive.name, eqn.params, eqn.invars
        if not operands or not all(map(primitives.is_float, [*operands, *eqn.outvars])):
            return
        shape = eqn.outvars[0].aval.shape
        if name == "add_any" or (name in DROPPED and _keeps_type(eqn)):
            yield from ((atom, slot) for atom in operands)
        elif primitives.is_anchoring(eqn) and _is_adding_gemm(self._makers.get(operands[0])):
            yield operands[0], slot
        elif _can_wait(eqn):
            yield operands[0], slot.after(Linear(eqn.primitive, tuple(params.items())))
        elif name == "pad" and self._is_zero(operands[1]):
            yield operands[0], slot.after(Padded(tuple(params["padding_config"])))
        elif name in ("concatenate", "stack"):
            axis, start = params["axis" if name == "stack" else "dimension"], 0
            for atom in operands:
                stop = start + (1 if name == "stack" else atom.aval.shape[axis])
                edges = [(0, 0, 0)] * len(shape)
                edges[axis], start = (start, shape[axis] - stop, 0), stop
                yield atom, slot.after(Padded(tuple(edges), (axis,) * (name == "stack")))

    def run(self, args: Sequence[Any], totals: Sequence[Any], at: Indices = ()) -> Outcome:
        """The program's results, with None for those that were added, and the new totals.

        The terms are added to the entry `at` of each total, which the enclosing scans have reached.
        """
        now, open_slots = dict(zip(self.slots, totals, strict=True)), list[Slot]()

        def after_due_totals(operands: Any) -> Any:
            """Makes `operands` wait for all totals but the last `MOST_OPEN`.

            XLA takes a total for new memory, and would put off all GEMMs that add to one. Inside a
            scan, its step bounds that. On automatic axes, a barrier would keep XLA from moving the
            sums across devices out of the loop.
            """
            due = list(dict.fromkeys(open_slots[:-MOST_OPEN]))
            if due and not at and not has_automatic_axes(mesh_of(now[due[0]])):
                operands, done = lax.optimization_barrier((operands, [now[slot] for slot in due]))
                now.update(zip(due, done, strict=True))
                del open_slots[:-MOST_OPEN]
            return operands

        def rule(number: int, eqn: Eqn, read: Read) -> list[Any] | None:
            if adder := self._inner.get(number):
                operands = after_due_totals(list(map(read, eqn.invars)))
                results, after = adder._inside(eqn, operands, [now[s] for s in adder.slots], at)
                now.update(zip(adder.slots, after, strict=True))
                open_slots.extend(adder._gemm_slots)
                return results
            if slot := self._in_place.get(number):
                now[slot] = self._added_in_place(number, eqn, read, now[slot], at)
                open_slots.extend([slot] * (number in self._gemms))
            if slot or number in self._skipped:
                return [None] * len(eqn.outvars)
            if isinstance(eqn.params.get("op"), Gemm):
                first, *others = map(read, eqn.invars)
                return rebinding.bind(eqn, [after_due_totals(first), *others])
            return None

        outputs, terms = compat.opened(self._traced).outvars, [atom for atom, _ in self._plain]
        values = evaluate(self._traced, args, rule, [*outputs, *terms])
        for (_, slot), term in zip(self._plain, values[len(outputs) :], strict=True):
            entry = _entry(now[slot], at)
            now[slot] = _with_entry(now[slot], at, entry + jnp.asarray(term).astype(entry.dtype))
        results = [None if i in self._wanted else y for i, y in enumerate(values[: len(outputs)])]
        return results, list(now.values())

    def _added_in_place(
        self, number: int, eqn: Eqn, read: Read, total: jax.Array, at: Indices
    ) -> jax.Array:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name == "scatter-add":
            return _with_entry(total, at, _scattered(eqn, _entry(total, at), *operands[1:]))
        gemm, [dw] = self._gemms[number], eqn.outvars
        anchor = read(self._anchors[dw]) if dw in self._anchors else None
        if dw.aval.ndim == 2:
            return gemm.onto(total, at, *operands, anchor=anchor)
        # With its own batch axes in front, the whole stack would be transposed at each step.
        return _with_entry(total, at, gemm.onto(_entry(total, at), (), *operands, anchor=anchor))

    def _inside(self, eqn: Eqn, operands: list[Any], totals: list[Any], at: Indices) -> Outcome:
        """Runs `eqn`, of which this is the body."""
        if eqn.primitive.name == "scan":
            return self._in_scan(eqn, operands, totals, at)
        if eqn.primitive.name == "shard_map":
            results, entries = self._in_shard_map(eqn, operands, [_entry(x, at) for x in totals])
            return results, [_with_entry(x, at, y) for x, y in zip(totals, entries, strict=True)]
        return call_like(eqn, lambda args: self.run(args, totals, at), operands)

    def _in_scan(self, eqn: Eqn, operands: list[Any], totals: list[Any], at: Indices) -> Outcome:
        start, stop = compat.scan_carry_range(eqn)

        def step(carried: Outcome, slices: tuple[list[Any], jax.Array]) -> tuple[Outcome, Any]:
            (carry, before), (xs, i) = carried, slices
            results, after = self.run([*operands[:start], *carry, *xs], before, (*at, i))
            return (results[: len(carry)], after), results[len(carry) :]

        slices = operands[stop:], jnp.arange(eqn.params["length"], dtype=jnp.uint32)
        (carry, totals), ys = rebinding.scan_like(eqn, step, (operands[start:stop], totals), slices)
        return carry + ys, totals

    def _in_shard_map(self, eqn: Eqn, operands: list[Any], totals: list[Any]) -> Outcome:
        def body(*shards: Any) -> Outcome:
            results, after = self.run(shards[:-1], [total[0] for total in shards[-1]])
            return results, [total[None] for total in after]

        def spec(slot: Slot) -> PartitionSpec:
            maps = (step for step in slot.steps if isinstance(step, InShardMap))
            return next(step.spec for step in maps if step.manual == manual_axes(eqn))

        specs = list(map(spec, self.slots))
        mapped = rebinding.shard_map_like(eqn, body, (list(eqn.params["out_specs"]), specs), specs)
        return mapped(*operands, totals)


def _entry(total: jax.Array, at: Indices) -> jax.Array:
    return functools.reduce(functools.partial(lax.dynamic_index_in_dim, keepdims=False), at, total)


def _with_entry(total: jax.Array, at: Indices, entry: jax.Array) -> jax.Array:
    if not at:
        return entry
    corner = *at, *[jnp.uint32(0)] * entry.ndim
    return lax.dynamic_update_slice(total, lax.broadcast_to_rank(entry, total.ndim), corner)


def _inner_slots(eqn: Eqn, slots: dict[int, Slot]) -> dict[int, Slot]:
    """The slots of those results that can be followed into the equation's body."""
    kind, params = compat.kind_of(eqn), eqn.params
    if kind == "scan":
        start, stop = compat.scan_carry_range(eqn)
        stack = Stacked(params["length"])
        return {
            i: own.after(stack) for i, own in slots.items() if i >= stop - start and stack.length
        }
    if kind == "shard_map":
        settings = params["mesh"], manual_axes(eqn), params["check_vma"]
        return {
            i: own.after(InShardMap(*settings, params["out_specs"][i])) for i, own in slots.items()
        }
    return slots if kind in CALLS else {}


def _can_wait(eqn: Eqn) -> bool:
    """Whether it is linear in its one operand, and no total of that is larger than the result."""
    name = eqn.primitive.name
    if name == "reduce_sum":
        return eqn.invars[0].aval.size == eqn.outvars[0].aval.size
    return len(eqn.invars) == 1 and (name in LINEAR or isinstance(eqn.params.get("op"), Sum))


def _keeps_type(eqn: Eqn) -> bool:
    """Whether a total can skip this step. A cast to FP8 must round, and float64 stay float64."""
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    is_ordinary = before.dtype == after.dtype or {before.dtype, after.dtype} <= set(FLOATS)
    return is_ordinary and before.sharding == after.sharding


def _is_adding_gemm(eqn: Eqn | None) -> bool:
    return eqn is not None and isinstance(op := eqn.params.get("op"), Gemm) and op.can_add


def _gemm_and_slot(eqn: Eqn, slot: Slot) -> tuple[AccumulatingGemm, Slot]:
    gemm, types, dw = eqn.params["op"], [atom.aval for atom in eqn.invars], eqn.outvars[0].aval
    # For a weight that is stored [N, K], a transpose at the end would need a second total.
    swap = Linear(
        lax.transpose_p, (("permutation", (*range(dw.ndim - 2), dw.ndim - 1, dw.ndim - 2)),)
    )
    if isinstance(gemm, OverTokens) and slot.steps[-1:] == (swap,):
        gemm, slot = gemm.swapped(), slot._replace(steps=slot.steps[:-1])
        [dw], _ = gemm.primitive.abstract_eval(*types, op=gemm)
    if spec := unsummed_spec(gemm, types):
        slot = slot.after(Unsummed(mesh_of_types(dw), spec))
    return AccumulatingGemm.of(gemm), slot.of(dw)


def _scattered(eqn: Eqn, total: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """Scatters straight into the total, for a microbatch touches few rows of an embedding."""
    options = {name: value for name, value in eqn.params.items() if name in SCATTER_OPTIONS}
    numbers = eqn.params["dimension_numbers"]
    return lax.scatter_add(total, indices, updates.astype(total.dtype), numbers, **options)
