"""A program as one graph of arrays, with its calls, branches and loops opened."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Traced
from jaxbf16._tracing import primitives
from jaxbf16._tracing.forwarding import handed_on

# The results of each equation that encloses an array, and last those of its own. A jitted function
# has one program for all its calls, so a variable alone would not tell them apart.
Path = tuple[tuple[Atom, ...], ...]


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An array. `name` is that of its primitive, or "input", or in a loop "carry" or "step"."""

    name: str
    aval: Any
    operands: Sequence["Node"] = ()
    eqn: Eqn | None = None
    path: Path = ()
    users: list["Node"] = dataclasses.field(default_factory=list)

    @property
    def is_product(self) -> bool:
        return self.eqn is not None and primitives.contracts(self.eqn)

    @property
    def arrays(self) -> list["Node"]:
        """Its operands, but for scalars and their broadcasts."""
        return [x for x in self.operands if getattr(x.source.aval, "shape", ())]

    @property
    def source(self) -> "Node":
        """The array that it is a view of, with all its elements."""
        while self.name in primitives.WHOLE_VIEWS:
            self = self.operands[0]
        return self


class Loop(NamedTuple):
    """A `scan` or a `while`.

    Attributes:
        carries: What the body gives for each carry that it changes.
        slices: This step's part of each scanned operand.
        is_derivative: Whether it is in a gradient that the program takes, or in a custom one.
    """

    carries: dict[Node, Node]
    slices: list[Node]
    is_derivative: bool


class Graph:
    """The arrays of a traced program, in the order in which they are made, and its loops."""

    def __init__(self, traced: Traced, is_derivative: bool) -> None:
        self.nodes: list[Node] = []
        self.loops: list[Loop] = []
        inputs = [self._add("input", v) for v in compat.opened(traced).invars]
        self._program(traced, inputs, (), is_derivative)

    def _add(self, name: str, atom: Atom, operands: Sequence[Node] = (), **own: Any) -> Node:
        node = Node(name, atom.aval, operands, **own)
        for operand in operands:
            operand.users.append(node)
        self.nodes.append(node)
        return node

    def _program(
        self, traced: Traced, inputs: Sequence[Node], path: Path, is_derivative: bool
    ) -> list[Node]:
        jaxpr = compat.opened(traced)
        known = dict(zip(jaxpr.invars, inputs, strict=False))

        def read(atom: Atom) -> Node:
            if isinstance(atom, Literal):
                return self._add("input", atom)
            return known.get(atom) or known.setdefault(atom, self._add("input", atom))

        for eqn in jaxpr.eqns:
            operands, own = list(map(read, eqn.invars)), (*path, tuple(eqn.outvars))
            results = self._equation(eqn, operands, own, is_derivative or _is_transposed(eqn))
            known.update(zip(eqn.outvars, results, strict=False))
        return list(map(read, jaxpr.outvars))

    def _equation(
        self, eqn: Eqn, operands: list[Node], path: Path, is_derivative: bool
    ) -> list[Node]:
        name = eqn.primitive.name
        if (body := compat.body_of(eqn)) is not None:
            return self._program(body, operands, path, is_derivative)
        if name == "cond":
            index, *rest = operands
            cases = [
                self._program(own, rest, path, is_derivative) for own in eqn.params["branches"]
            ]
            results = zip(eqn.outvars, *cases, strict=True)
            return [self._add("select_n", v, [index, *own]) for v, *own in results]
        if name in ("scan", "while"):
            self._loop(eqn, operands, path, is_derivative)
            operands = [self._add(name, v, operands) for v in eqn.outvars[:1]]
        return [self._add(name, v, operands, eqn=eqn, path=path) for v in eqn.outvars]

    def _loop(self, eqn: Eqn, operands: list[Node], path: Path, is_derivative: bool) -> None:
        body, start, stop = primitives.loop_of(eqn)
        atoms, skipped = compat.opened(body).invars, eqn.params.get("cond_nconsts", 0)
        inputs = operands[skipped:]
        changed = [i for i in range(start, stop) if handed_on(eqn, i - start) != skipped + i]
        for i in (*changed, *range(stop, len(inputs))):
            inputs[i] = self._add("carry" if i < stop else "step", atoms[i], [inputs[i]])
        results = self._program(body, inputs, path, is_derivative)
        carries = {inputs[i]: results[i - start] for i in changed}
        self.loops.append(Loop(carries, inputs[stop:], is_derivative))


def reached(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The starts, and all that repeated steps to the `following` nodes lead to."""
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(following(pending.pop())) - found
        found |= new
        pending += new
    return found


def after(starts: Iterable[Node], passes: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """The starts, and what is computed from them by operations that `passes` accepts."""
    return reached(starts, lambda node: filter(passes, node.users))


def _is_transposed(eqn: Eqn) -> bool:
    return "transpose" in primitives.scopes_of(eqn)
