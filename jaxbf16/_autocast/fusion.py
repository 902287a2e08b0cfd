"""Runs the products of a pattern as one layer, where all of them are in FP8 by one recipe."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxbf16._autocast import fp8, notes
from jaxbf16._autocast.decisions import Choice, Decision
from jaxbf16._autocast.patterns import Gated, Shared, Use
from jaxbf16._autocast.products import noted_weight
from jaxbf16._autocast.values import Value
from jaxbf16._layers.dot_general import Contraction
from jaxbf16._layers.matmuls import Matmuls
from jaxbf16._layers.swiglu import Swiglu
from jaxbf16._runtime.compat import Atom, Eqn

Decide = Callable[[Eqn, Sequence[Value]], Decision]


class Fused(NamedTuple):
    """The equations that have been run, and those of their results that others read."""

    eqns: list[Eqn]
    results: dict[Atom, Value]


class _Member(NamedTuple):
    use: Use
    weight: Value
    decision: Decision

    @property
    def choice(self) -> Choice | None:
        """None unless it is in FP8, with the weight on the side that the pattern has it."""
        choice = self.decision.choice
        return choice if choice and choice.recipe and self.decision.side != self.use.side else None


def run(shared: Shared, read: Callable[[Atom], Value], decide: Decide) -> Fused:
    """Runs the products of `shared` that can be fused. The caller runs the others one by one."""
    x, fused = read(shared.uses[0].x), Fused([], {})

    def member(use: Use, activation: Value) -> _Member:
        weight = read(use.w)
        operands = (weight, activation) if use.side else (activation, weight)
        return _Member(use, weight, decide(use.eqn, operands))

    members = [member(use, x) for use in shared.uses]
    if gated := shared.gated:
        three = [member(gated.gate, x), member(gated.up, x), member(gated.down, Value(None))]
        if _fit_swiglu(three) and _as_swiglu(gated, three, x, fused):
            members = [own for own in members if own.use not in (gated.gate, gated.up)]
    for choice in filter(None, dict.fromkeys(own.choice for own in members)):
        if len(alike := [own for own in members if own.choice == choice]) > 1:
            _as_matmuls(alike, x, fused)
    return fused


def _fit_swiglu(three: Sequence[_Member]) -> bool:
    choice = three[0].choice
    if choice is None or any(own.choice != choice for own in three):
        return False
    return all(own.decision.out_dtype == choice.dtype for own in three[:2])


def _as_swiglu(gated: Gated, three: Sequence[_Member], x: Value, fused: Fused) -> bool:
    """Runs a gated MLP as `Swiglu`, and says whether it could: that layer has no `folds`."""
    parts, noted = _contractions(three)
    if any(part.layer.folds for part in parts):
        return False
    down, transposed = parts[-1], tuple(part.layer.transposed for part in parts)
    layer = Swiglu(down.layer.recipe, down.layer.output, transposed)
    with notes.in_scopes(noted):
        [y] = layer(parts[0].regroup(x.to(three[0].decision.out_dtype)), *(p.w for p in parts))
    fused.eqns.extend([*(own.use.eqn for own in three), *gated.between])
    fused.results[gated.down.result] = Value(down.restore(y))
    return True


def _as_matmuls(members: Sequence[_Member], x: Value, fused: Fused) -> None:
    (parts, noted), choice = _contractions(members), members[0].choice
    assert choice
    if len(counts := {len(part.layer.folds) for part in parts}) > 1:
        parts, noted = _contractions(members, max(counts))
    layer = Matmuls.of([part.layer for part in parts])
    with notes.in_scopes(noted):
        results = layer(parts[0].regroup(x.to(choice.dtype)), *(part.w for part in parts))
    for own, part, y in zip(members, parts, results, strict=True):
        fused.eqns.append(own.use.eqn)
        fused.results[own.use.result] = Value(part.restore(y))


def _contractions(
    members: Sequence[_Member], least_folds: int = 0
) -> tuple[list[Contraction], list[notes.Note]]:
    parts, noted = [], []
    for own in members:
        assert own.choice
        recipe = own.choice.recipe
        assert recipe
        w, note = noted_weight(own.use.eqn, own.weight, own.decision, recipe)
        side, dtypes = 1 - own.use.side, (own.choice.dtype, own.decision.out_dtype)
        parts.append(fp8.dense_product(own.use.eqn, side, w, *dtypes, recipe, least_folds))
        noted.append(note)
    return parts, noted
