"""Finds the products that one layer could compute: those that share an input, and gated MLPs."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import Literal
from jax.sharding import Sharding

from jaxbf16._core.dtypes import FLOATS
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Jaxpr
from jaxbf16._tracing import primitives
from jaxbf16._tracing.primitives import variables

MadeBy = dict[Atom, Eqn]

# These change nothing in a program that traces them twice, or runs them earlier.
REPEATABLE = primitives.MOVES | {"convert_element_type", "pvary"}
MOVABLE = primitives.CHEAP | primitives.VIEWS


class Use(NamedTuple):
    """A product, and the side of its activation."""

    eqn: Eqn
    side: int

    @property
    def x(self) -> Atom:
        return self.eqn.invars[self.side]

    @property
    def w(self) -> Atom:
        return self.eqn.invars[1 - self.side]

    @property
    def result(self) -> Atom:
        return self.eqn.outvars[0]

    @property
    def axes(self) -> tuple[tuple[int, ...], ...]:
        """The activation's contracted axes, and its batch axes."""
        return tuple(tuple(pair[self.side]) for pair in self.eqn.params["dimension_numbers"])


class Gated(NamedTuple):
    """`(silu(gate) * up) @ down`. Nothing else reads what the equations `between` pass on."""

    gate: Use
    up: Use
    down: Use
    between: list[Eqn]


class Shared(NamedTuple):
    """Products of one activation, whose weights are all at hand when the first is reached."""

    uses: list[Use]
    gated: Gated | None


class Patterns(NamedTuple):
    """A program's equations in a new order, and what is shared, by the first product's result."""

    eqns: list[Eqn]
    shared: dict[Atom, Shared]


class Factor(NamedTuple):
    atom: Atom
    is_sigmoid: bool = False


_known: weakref.WeakKeyDictionary[Jaxpr, Patterns] = weakref.WeakKeyDictionary()


def find(jaxpr: Jaxpr) -> Patterns:
    if jaxpr not in _known:
        _known[jaxpr] = _find(jaxpr)
    return _known[jaxpr]


def _find(jaxpr: Jaxpr) -> Patterns:
    reads = Counter(variables([*(v for eqn in jaxpr.eqns for v in eqn.invars), *jaxpr.outvars]))
    eqns = [_unwrapped(eqn, reads) for eqn in jaxpr.eqns]
    made_by = {v: eqn for eqn in eqns for v in eqn.outvars}
    movable = _made_from_inputs(jaxpr, eqns)
    uses = [
        use
        for eqn in eqns
        if eqn.primitive.name == "dot_general" and len(variables(eqn.invars)) == 2
        for use in (Use(eqn, 0), Use(eqn, 1))
        if use.w in movable
    ]
    alike: dict[Hashable, list[Use]] = {}
    for use in uses:
        alike.setdefault((_identity(use.x, made_by), use.axes), []).append(use)

    gated = {own.gate.result: own for use in uses for own in _gated(use, uses, made_by, reads)}
    shared, taken = {}, set[Atom]()
    for group in alike.values():
        group = [use for use in group if use.result not in taken]
        if len({use.result for use in group}) == len(group) > 1:
            taken.update(use.result for use in group)
            found = (gated[use.result] for use in group if use.result in gated)
            mlp = next((own for own in found if own.up in group and own.gate in group), None)
            shared[group[0].result] = Shared(group, mlp)
    return Patterns(_weights_first(eqns, shared, made_by), shared)


def _unwrapped(eqn: Eqn, reads: Counter[Atom]) -> Eqn:
    """The product itself, in place of a `jit` that holds nothing else, as Haliax traces it."""
    if eqn.primitive.name != "jit" or len((body := compat.opened(compat.body_of(eqn))).eqns) != 1:
        return eqn
    [inner], shardings = body.eqns, (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    if inner.primitive.name != "dot_general" or any(isinstance(s, Sharding) for s in shardings):
        return eqn
    used = [(v, own) for v, own in zip(eqn.outvars, body.outvars, strict=True) if reads[v]]
    if inner.invars != body.invars or [own for _, own in used] != inner.outvars:
        return eqn
    return inner.replace(invars=eqn.invars, outvars=[used[0][0]], source_info=eqn.source_info)


def _made_from_inputs(jaxpr: Jaxpr, eqns: Sequence[Eqn]) -> set[Atom]:
    """The variables that may be weights, and whose equations can run at any time."""
    found = {*jaxpr.constvars, *jaxpr.invars}
    for eqn in eqns:
        if eqn.primitive.name in MOVABLE and found.issuperset(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def _identity(atom: Atom, made_by: MadeBy) -> Hashable:
    """A key that is equal for copies of a value, such as each layer's own cast of its input."""
    eqn = None if isinstance(atom, Literal) else made_by.get(atom)
    if eqn and eqn.primitive.name in REPEATABLE and len(eqn.invars) == len(eqn.outvars) == 1:
        return eqn.primitive, repr(eqn.params), _identity(eqn.invars[0], made_by)
    return id(atom)


def _gated(
    down: Use, uses: Sequence[Use], made_by: MadeBy, reads: Counter[Atom]
) -> Iterator[Gated]:
    """The gated MLP that ends in `down`, if there is one."""
    between: dict[int, Eqn] = {}
    factors = _factors(down.x, made_by, between) or []
    gates = [factor.atom for factor in factors if factor.is_sigmoid]
    if len(factors) != 3 or len(gates) != 1 or Factor(gates[0]) not in factors:
        return
    inside = Counter(v for eqn in (*between.values(), down.eqn) for v in variables(eqn.invars))
    passed_on = {
        *(factor.atom for factor in factors),
        *(eqn.outvars[0] for eqn in between.values()),
    }
    if any(reads[v] != inside[v] for v in passed_on):
        return
    others = {factor.atom for factor in factors} - {gates[0]}
    for gate in (use for use in uses if use.result is gates[0]):
        for up in (use for use in uses if use.result in others and use.side == gate.side):
            hidden_axis = 0 if gate.side else gate.result.aval.ndim - 1
            are_matrices = all(use.w.aval.ndim == 2 and not use.axes[1] for use in (gate, up, down))
            same_shape = gate.result.aval.shape == up.result.aval.shape == down.x.aval.shape
            contracts_once = len(gate.axes[0]) == 1 and down.axes[0] == (hidden_axis,)
            if are_matrices and same_shape and contracts_once:
                yield Gated(gate, up, down, list(between.values()))


def _factors(atom: Atom, made_by: MadeBy, between: dict[int, Eqn]) -> list[Factor] | None:
    """The factors that were multiplied to give `atom`, or None if there are more than three.

    The equations that did so are added to `between`.
    """
    if isinstance(atom, Literal) or atom.aval.dtype not in FLOATS:
        return None
    eqn = made_by.get(atom)
    if eqn is None or eqn.primitive.name == "dot_general":
        return [Factor(atom)]
    if eqn.primitive.name in ("mul", "convert_element_type", "logistic"):
        own = [Factor(v, eqn.primitive.name == "logistic") for v in eqn.invars]
    elif eqn.primitive.name == "jit" and len(eqn.outvars) == 1 and not eqn.effects:
        own = _factors_of_call(eqn)
    else:
        return None
    between[id(eqn)], found = eqn, []
    for factor in own:
        # The count also ends the search through a long chain of multiplications.
        inner = _factors(factor.atom, made_by, between) if len(between) < 16 else None
        if not inner or (factor.is_sigmoid and (inner[1:] or inner[0].is_sigmoid)):
            return None
        found += [inner[0]._replace(is_sigmoid=True)] if factor.is_sigmoid else inner
    return found if len(found) <= 3 else None


def _factors_of_call(eqn: Eqn) -> list[Factor]:
    """The factors of a `jit`'s result among its operands, or none if it is no such product."""
    body = compat.opened(compat.body_of(eqn))
    made_by = {v: inner for inner in body.eqns for v in inner.outvars}
    factors = _factors(body.outvars[0], made_by, {}) or []
    operands = dict(zip(body.invars, eqn.invars, strict=True))
    if not all(factor.atom in operands for factor in factors):
        return []
    return [factor._replace(atom=operands[factor.atom]) for factor in factors]


def _weights_first(eqns: Sequence[Eqn], shared: dict[Atom, Shared], made_by: MadeBy) -> list[Eqn]:
    """Moves what makes each of a pattern's weights to before its first product."""
    ordered: dict[int, Eqn] = {}

    def add_makers(atoms: Sequence[Atom]) -> None:
        for eqn in filter(None, map(made_by.get, variables(atoms))):
            if id(eqn) not in ordered:
                add_makers(eqn.invars)
                ordered[id(eqn)] = eqn

    for eqn in eqns:
        if eqn.outvars and (own := shared.get(eqn.outvars[0])):
            add_makers([use.w for use in own.uses] + ([own.gated.down.w] if own.gated else []))
        ordered.setdefault(id(eqn), eqn)
    return list(ordered.values())
