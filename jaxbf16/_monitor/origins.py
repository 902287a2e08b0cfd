"""Which weight an array was made from, and which layers of it. That names a product's rows."""

from collections.abc import Callable
from typing import NamedTuple

from jaxbf16._runtime.compat import Eqn
from jaxbf16._tracing.numbering import Numbering

Place = tuple[int, ...]  # The number of an equation in each of the programs that enclose it.
ARGUMENT, CONSTANT = -1, -2  # In a place, these stand for what no equation makes.


class Step(NamedTuple):
    """The layer that a scan is at."""

    scan: Place
    numbering: Numbering = Numbering()


class Stack(NamedTuple):
    """The layers along the array's leading axis."""

    numbering: Numbering = Numbering()


class Copies(NamedTuple):
    """A leading axis along which a scan has stacked one weight, once for each step."""


Index = int | Step | Stack | Copies


class Origin(NamedTuple):
    """An argument or a constant of the monitored function, or else the result of a product."""

    place: Place
    path: str = ""
    layers: tuple[Index, ...] = ()

    def indexed(self, pick: Callable[[Numbering], Index]) -> "Origin":
        """The origin after indexing the leading axis. `pick` takes that axis's numbering."""
        at = self._leading_axis()
        before, found, after = self.layers[:at], self.layers[at : at + 1], self.layers[at + 1 :]
        axis = found[0] if found else Stack()
        chosen = [pick(axis.numbering)] if isinstance(axis, Stack) else []
        return self._replace(layers=(*before, *chosen, *after))

    def stacked(self, scan: Place) -> "Origin":
        """The origin of the stack that `scan` makes of this result of its body."""
        if not self.moves_with(scan):
            at = self._leading_axis()
            return self._replace(layers=(*self.layers[:at], Copies(), *self.layers[at:]))
        layers = [
            Stack(i.numbering) if isinstance(i, Step) and i.scan == scan else i for i in self.layers
        ]
        return self._replace(layers=tuple(layers))

    def moves_with(self, scan: Place) -> bool:
        return any(isinstance(index, Step) and index.scan == scan for index in self.layers)

    def after(self, eqn: Eqn, result: int) -> "Origin":
        """The origin of a result of `eqn`, if this is the origin of its first operand."""
        name, params, shape = eqn.primitive.name, eqn.params, eqn.invars[0].aval.shape
        if len(shape) < 3:
            return self
        if Numbering().after(eqn, result):
            return self.indexed(lambda own: Stack(own.after(eqn, result) or own))
        if name == "unstack" and params["axis"] == 0:
            return self.indexed(lambda own: own.first + result * own.stride)
        is_stack = self._leading_axis() < len(self.layers)
        if name == "squeeze" and 0 in params["dimensions"] and is_stack:
            return self.indexed(lambda own: own.first)
        return self

    def _leading_axis(self) -> int:
        """The position in `layers` of the leading axis, or their count if none is an axis."""
        axes = (at for at, index in enumerate(self.layers) if isinstance(index, Stack | Copies))
        return next(axes, len(self.layers))
