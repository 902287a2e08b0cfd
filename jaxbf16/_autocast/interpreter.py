"""Evaluates a traced program under the policy, inside its loops, branches and custom rules too."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxbf16._autocast import calls, custom_rules, fusion, loops, needs, opaque, patterns, policy
from jaxbf16._autocast.decisions import Decision, decide
from jaxbf16._autocast.findings import Finding, Findings
from jaxbf16._autocast.marks import Marks
from jaxbf16._autocast.needs import Need, Needs
from jaxbf16._autocast.products import product
from jaxbf16._autocast.rules import Options
from jaxbf16._autocast.values import Facts, Value, Values
from jaxbf16._core.dtypes import NARROW
from jaxbf16._layers.layer import Layer
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Traced
from jaxbf16._tracing import primitives, rebinding
from jaxbf16._tracing.primitives import variables

# Each takes the interpreter, the equation, its operands and the needs of its results.
HIGHER_ORDER: dict[str, Callable[["Interpreter", Eqn, Values, Needs], Values]] = {
    "jit": calls.in_jit,
    "closed_call": calls.inlined,
    "composite": calls.in_composite,
    "xla_metadata_call": calls.in_metadata_call,
    "checkpoint": calls.in_checkpoint,
    "shard_map": calls.in_shard_map,
    "scan": loops.in_scan,
    "while": loops.in_while,
    "cond": loops.in_cond,
    "custom_jvp_call": custom_rules.in_custom_jvp,
    "custom_vjp_call": custom_rules.in_custom_vjp,
    "custom_vmap_call": custom_rules.in_custom_vmap,
}
COMPILED = {"jit", "checkpoint", "shard_map", "scan", "while", "cond"}


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Runs a traced program in mixed precision.

    Attributes:
        recomputes: Whether the backward pass repeats each stretch of cheap operations. It then
            keeps only what entered the stretch, which is mostly 16 bits wide, and none of the
            float32 values inside it.
        marks: The needs of this program's products that only the whole program shows.
        found: Collects the findings, from which `autocast` makes its warnings.
    """

    options: Options
    recomputes: bool = True
    marks: Marks = dataclasses.field(default_factory=Marks)
    found: set[Finding] = dataclasses.field(default_factory=set, compare=False)

    def keeping_all(self) -> "Interpreter":
        return dataclasses.replace(self, recomputes=False)

    def start(
        self, traced: Traced, values: Values, of_results: Needs, *, is_derivative: bool = False
    ) -> Values:
        """Runs a program that was traced by itself, and so is in no other's graph."""
        marks = self.marks.for_program(traced, is_derivative)
        return dataclasses.replace(self, marks=marks).run(traced, values, of_results)

    def run(self, traced: Traced, values: Sequence[Value], of_results: Needs) -> Values:
        jaxpr = compat.opened(traced)
        uses = Counter(v for eqn in jaxpr.eqns for v in variables(eqn.invars))
        order, shared = patterns.find(jaxpr) if self.options.has_recipe else (jaxpr.eqns, {})
        scope = _Scope(needs.in_program(traced, of_results), uses, shared=shared)
        scope.write(jaxpr.constvars, list(map(Value, getattr(traced, "consts", ()))))
        scope.write(jaxpr.invars, values)
        last_use = primitives.last_uses(order, jaxpr.outvars)

        done = 0
        for cheap, group in itertools.groupby(order, _is_cheap):
            whole = list(group)
            done += len(whole)
            eqns = [eqn for eqn in whole if id(eqn) not in scope.fused]
            only_moves = all(eqn.primitive.name in primitives.MOVES for eqn in eqns)
            if cheap and self.recomputes and not only_moves:
                kept = [v for eqn in eqns for v in eqn.outvars if last_use.get(v, -1) >= done]
                scope.write(kept, self._recomputed(eqns, scope, kept))
            else:
                self._evaluate(eqns, scope)
            scope.values = {v: x for v, x in scope.values.items() if last_use.get(v, -1) >= done}
        return list(map(scope.read, jaxpr.outvars))

    def _evaluate(self, eqns: Sequence[Eqn], scope: "_Scope") -> None:
        for eqn in eqns:
            with rebinding.in_place_of(eqn):
                if id(eqn) not in scope.fused and eqn.outvars and eqn.outvars[0] in scope.shared:
                    self._fuse(scope.shared[eqn.outvars[0]], scope)
                if id(eqn) not in scope.fused:
                    of_results = tuple(scope.needs.get(v, Need.NONE) for v in eqn.outvars)
                    values = list(map(scope.read, eqn.invars))
                    results = self._apply(eqn, values, of_results)
                    scope.write(eqn.outvars, policy.traced_to_weights(eqn, values, results))

    def _fuse(self, shared: patterns.Shared, scope: "_Scope") -> None:
        def decided(eqn: Eqn, values: Sequence[Value]) -> Decision:
            need = scope.needs.get(eqn.outvars[0], Need.NONE) | self.marks.of_product(eqn)
            return decide(eqn, values, need, self.options, self.found)

        eqns, results = fusion.run(shared, scope.read, decided)
        scope.fused.update(map(id, eqns))
        scope.write(list(results), list(results.values()))

    def _apply(self, eqn: Eqn, values: Values, of_results: Needs) -> Values:
        kind = compat.kind_of(eqn)
        if kind in COMPILED:
            context = self.options, self.recomputes, self.marks.inside(eqn), of_results
            results, findings = rebinding.compiled_once(_with_findings, context, eqn, values)
            self.found.update(findings.found)
            return results
        if kind in HIGHER_ORDER:
            inner = dataclasses.replace(self, marks=self.marks.inside(eqn))
            return HIGHER_ORDER[kind](inner, eqn, values, of_results)
        if kind in primitives.PRODUCTS:
            need = of_results[0] | self.marks.of_product(eqn)
            return [product(eqn, values, need, self.options, self.found)]
        if isinstance(eqn.params.get("layer"), Layer):
            return opaque.our_layer(eqn, values, self.options, self.found)
        if opaque.is_out_of_reach(eqn):
            return opaque.out_of_reach(eqn, values, self.options, self.found)
        return policy.apply(eqn, values)

    def _recomputed(self, eqns: Sequence[Eqn], scope: "_Scope", kept: list[Atom]) -> Values:
        uses = Counter(v for eqn in eqns for v in variables(eqn.invars))
        used = [v for v in uses if v in scope.values]

        def stretch(values: Values) -> Values:
            inner = _Scope(scope.needs, uses, dict(zip(used, values, strict=True)))
            self.keeping_all()._evaluate(eqns, inner)
            return [inner.values[v] for v in kept]

        return jax.checkpoint(stretch, prevent_cse=False)(list(map(scope.read, used)))


@dataclasses.dataclass
class _Scope:
    """The variables of one program as it runs.

    Attributes:
        shared: The patterns to fuse, by the result of their first product.
        fused: The ids of the equations that have run early, as part of a fused layer.
    """

    needs: dict[Atom, Need]
    uses: Counter[Atom]
    values: dict[Atom, Value] = dataclasses.field(default_factory=dict)
    shared: dict[Atom, patterns.Shared] = dataclasses.field(default_factory=dict)
    fused: set[int] = dataclasses.field(default_factory=set)

    def write(self, atoms: Sequence[Atom], values: Sequence[Value]) -> None:
        for atom, value in zip(atoms, values, strict=True):
            # Marked on the weight, a role holds for the products of a gradient that `fn` takes.
            role = value.leaf and self.needs.get(atom, Need.NONE) & needs.ROLES
            self.values[atom] = value.changing_leaf(role=role) if role else value

    def read(self, atom: Atom) -> Value:
        if isinstance(atom, Literal):
            return _literal(atom.val)
        value = self.values[atom]
        # Three or more gradients are added in float32. A sum of two is rounded once in any case.
        is_shared = self.uses[atom] > 2 and value.is_float and value.dtype in NARROW
        return value.for_one_use() if is_shared else value


def _with_findings(
    context: tuple[Options, bool, Marks, Needs], eqn: Eqn, values: Values
) -> tuple[Values, Findings]:
    options, recomputes, marks, of_results = context
    own = Interpreter(options, recomputes, marks)
    results = HIGHER_ORDER[compat.kind_of(eqn)](own, eqn, values, of_results)
    return results, Findings(frozenset(own.found))


def _literal(value: Any) -> Value:
    is_number = (
        np.ndim(value) == 0 and np.isrealobj(value) and jax.typeof(value).dtype != jax.dtypes.float0
    )
    return (
        Value(value, facts=Facts(uniform=True, constant=float(value)))
        if is_number
        else Value(value)
    )


def _is_cheap(eqn: Eqn) -> bool:
    if compat.kind_of(eqn) not in ("jit", "custom_jvp_call"):
        return eqn.primitive.name in primitives.CHEAP
    return all(map(_is_cheap, compat.opened(compat.body_of(eqn)).eqns))
