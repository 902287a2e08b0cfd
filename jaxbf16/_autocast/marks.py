"""The products whose operands must not be rounded because of where those come from.

What becomes of a result does not show this, so `needs` cannot find it. The two ends may be in
different calls, so it is found once, on the graph of the whole program.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxbf16._autocast import needs
from jaxbf16._autocast.graph import Graph, Loop, Node, Path, after, reached
from jaxbf16._autocast.needs import Need
from jaxbf16._core.dtypes import F32
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Eqn, Traced
from jaxbf16._tracing import primitives

_ADDITIONS = {"add", "add_any", "sub"}
_FACTORS = {"mul", "div"}
_LINEAR = {
    *("neg", *_ADDITIONS, *primitives.SUMS, *primitives.SUMS_ACROSS),
    *(*primitives.VIEWS, *primitives.MOVING_ELEMENTS, "scatter", "scatter-add"),
}
_ELEMENTWISE = (primitives.CHEAP | primitives.VIEWS | {"step"}) - primitives.SUMS - {"reduce_max"}

# The sums of squares of each array.
Norms = dict[Node, list[Node]]


class Marks(NamedTuple):
    """A need for each such product of a program, at any depth.

    Attributes:
        for_rules: In a call with a custom rule, the needs that the program around it has caused.
            The rule is traced by itself, so all its products get them.
    """

    found: frozenset[tuple[Path, Need]] = frozenset()
    for_rules: Need = Need.NONE

    def inside(self, eqn: Eqn) -> "Marks":
        found = frozenset(
            (path[1:], need)
            for path, need in self.found
            if path and eqn.outvars and eqn.outvars[0] in path[0]
        )
        if not (found and compat.kind_of(eqn).startswith("custom_")):
            return Marks(found)
        alone = Marks().for_program(compat.body_of(eqn))
        return Marks(found, needs.union(need for _, need in found - alone.found))

    def of_product(self, eqn: Eqn) -> Need:
        return needs.union(need for _, need in self.inside(eqn).found)

    def for_program(self, traced: Traced, is_derivative: bool = False) -> "Marks":
        """The marks of a program that was traced by itself: the user's, or a custom rule."""
        graph = Graph(traced, is_derivative)
        found = [*_comparing(graph), *(x for loop in graph.loops for x in _recurrent(loop))]
        if self.for_rules:
            found += [(node, self.for_rules) for node in graph.nodes if node.is_product]
        return Marks(frozenset((node.path, need) for node, need in found))


def _recurrent(loop: Loop) -> Iterator[tuple[Node, Need]]:
    """The products on a linear cycle through a float32 carry, which repeats their rounding."""
    varying = after([*loop.carries, *loop.slices])
    # A counter or a step size is no state.
    state = after(x for x in loop.carries if primitives.is_float(x) and x.aval.ndim)
    # Every loop's derivative is linear, but only that of a linear loop has constant factors.
    barred = varying if loop.is_derivative else state

    def following(node: Node) -> list[Node]:
        users = [user for user in node.users if _is_linear(user, node, barred)]
        carries = [carry for carry, result in loop.carries.items() if result is node]
        return [x for x in (*users, *carries) if primitives.is_float(x) and x.aval.dtype == F32]

    linear = {node: following(node) for node in reached(loop.carries, following)}
    for node in linear:
        if node.is_product and node in reached(linear[node], linear.__getitem__):
            is_fixed = not varying.issuperset(node.operands[:2])
            yield node, Need.RECURRENT if is_fixed else Need.CHAINED


def _is_linear(node: Node, operand: Node, barred: set[Node]) -> bool:
    """Whether it is linear in that operand, with no factor or condition that is barred."""
    if node.name == "select_n":
        return node.operands[0] not in barred
    if node.name in _FACTORS or node.name in primitives.PRODUCTS:
        first, second = node.operands[:2]
        if operand is first:
            return second not in barred
        return node.name != "div" and first not in barred
    return node.name in _LINEAR


def _comparing(graph: Graph) -> Iterator[tuple[Node, Need]]:
    """The products that give distances, and those that give cosines to choose by."""
    norms: Norms = {}
    for node in graph.nodes:
        if squared := _squared_in(node):
            norms.setdefault(squared, []).append(node)
    for node in graph.nodes:
        if node.name != "dot_general" or not node.is_product or _squared_in(node):
            continue
        candidates = (norms.get(_unscaled(x), ()) for x in node.operands)
        own = [[n for n in sums if _terms(n) == _terms(node)] for sums in candidates]
        meeting = _first_meeting(graph, [[node], *own])
        if meeting and meeting.name in _ADDITIONS:
            if meeting.aval.dtype == F32:
                yield from ((x, Need.CANCELLED) for x in (node, *own[0], *own[1]) if x.is_product)
        elif meeting or all(_is_normalized(x, norms) for x in node.operands):
            scores = after([meeting or node], _keeps_order)
            if any(user.name in primitives.CHOICES for x in scores for user in x.users):
                yield node, Need.CHOICE


def _squared_in(node: Node) -> Node | None:
    """The array whose squares it sums, if it does."""
    if node.name == "reduce_sum":
        term = _unscaled(node.operands[0])
        if not (term.name == "mul" or (term.eqn and primitives.squares(term.eqn))):
            return None
    elif node.eqn and node.name == "dot_general" and node.is_product:
        term, (_, (batch, _)) = node, node.eqn.params["dimension_numbers"]
        if node.aval.ndim > len(batch):
            return None
    else:
        return None
    factor, *others = set(map(_unscaled, term.operands))
    return None if others else factor


def _terms(node: Node) -> int:
    """How many terms a sum or a product adds up."""
    assert node.eqn
    params = node.eqn.params
    axes = params["axes"] if node.name == "reduce_sum" else params["dimension_numbers"][0][0]
    return math.prod(node.operands[0].aval.shape[axis] for axis in axes)


def _multiples(node: Node) -> list[Node]:
    """The arrays that it is a view or a multiple of, the earliest last."""
    found = [node.source]
    while found[-1].name in ("neg", "step", *_FACTORS) and len(found[-1].arrays) == 1:
        found.append(found[-1].arrays[0].source)
    return found


def _unscaled(node: Node) -> Node:
    return _multiples(node)[-1]


def _first_meeting(graph: Graph, groups: list[list[Node]]) -> Node | None:
    """The first array that is an elementwise function of some member of each group."""
    if not all(groups):
        return None
    shared = set.intersection(*(after(group, _is_elementwise) for group in groups))
    return next((node for node in graph.nodes if node in shared), None) if shared else None


def _is_normalized(node: Node, norms: Norms) -> bool:
    return any(
        factor in after(norms.get(_unscaled(x), ()), _is_elementwise)
        for own in _multiples(node)
        if own.name in _FACTORS
        for x, factor in (own.operands, own.operands[::-1])
    )


def _is_elementwise(node: Node) -> bool:
    return node.name in _ELEMENTWISE


def _keeps_order(node: Node) -> bool:
    """Whether scores stay scores. A bias, a gain for each class or noise makes them logits."""
    return _is_elementwise(node) and (node.name in primitives.JOINS or len(node.arrays) < 2)
