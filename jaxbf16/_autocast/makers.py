"""The equation that makes each variable of one program, without opening its calls."""

import functools
from collections.abc import Sequence

from jax.extend.core import Literal

from jaxbf16._runtime.compat import Atom, Eqn, Jaxpr
from jaxbf16._tracing import primitives


class Makers:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self._eqns = jaxpr.eqns
        self._made_at = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.outvars}

    def maker(self, atom: Atom) -> Eqn | None:
        is_made = not isinstance(atom, Literal) and atom in self._made_at
        return self._eqns[self._made_at[atom]] if is_made else None

    def is_made_by(self, atom: Atom, name: str) -> bool:
        return (eqn := self.maker(atom)) is not None and eqn.primitive.name == name

    def source(self, atom: Atom) -> Atom:
        """The array that it is a view of, with all its elements."""
        while (eqn := self.maker(atom)) and eqn.primitive.name in primitives.WHOLE_VIEWS:
            atom = eqn.invars[0]
        return atom

    def meet_in_extremum(self, atoms: Sequence[Atom]) -> bool:
        """Whether they are all among the operands and the result of one `max` or `min`."""
        first, *others = (self._extrema.get(self._key(atom), set()) for atom in atoms)
        return bool(first.intersection(*others))

    def comes_from(self, branch: Atom, stream: Atom) -> bool:
        """Whether `branch` was computed from `stream`, or from an array that it is a view of."""
        stream = self.source(stream)
        if isinstance(branch, Literal) or isinstance(stream, Literal):
            return False
        first, pending, seen = self._made_at.get(stream, -1), [branch], set()
        while pending:
            at = self._made_at.get(pending.pop(), -1)
            if at > first and at not in seen:
                seen.add(at)
                operands = primitives.variables(self._eqns[at].invars)
                if stream in operands:
                    return True
                pending += operands
        return False

    @functools.cached_property
    def _extrema(self) -> dict[Atom | str, set[int]]:
        found: dict[Atom | str, set[int]] = {}
        for i, eqn in enumerate(self._eqns):
            if eqn.primitive.name in ("max", "min"):
                for atom in (*eqn.invars, *eqn.outvars):
                    found.setdefault(self._key(atom), set()).add(i)
        return found

    def _key(self, atom: Atom) -> Atom | str:
        source = self.source(atom)
        return str(source) if isinstance(source, Literal) else source
