"""Which weight an array was made from, and which layers of it. That names a product's rows."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from jaxbf16._runtime.compat import Eqn

Place = tuple[int, ...]  # The number of an equation in each of the programs that enclose it.


class Step(NamedTuple):
    """The layer that a scan is at, counted from `first`."""

    scan: Place
    first: int = 0


class Stack(NamedTuple):
    """The layers along the array's leading axis, counted from `first`."""

    first: int = 0


class Copies(NamedTuple):
    """A leading axis along which a scan has stacked one weight, once for each step."""


Index = int | Step | Stack | Copies


class Origin(NamedTuple):
    """An argument or a constant of the monitored function, or else the result of a product."""

    place: Place
    path: str = ""
    layers: tuple[Index, ...] = ()

    def indexed(self, pick: Callable[[int], Index]) -> "Origin":
        """After a choice along the leading axis. `pick` takes the number of its first layer."""
        at = self._leading_axis()
        before, found, after = self.layers[:at], self.layers[at : at + 1], self.layers[at + 1 :]
        axis = found[0] if found else Stack()
        chosen = [pick(axis.first)] if isinstance(axis, Stack) else []
        return self._replace(layers=(*before, *chosen, *after))

    def stacked(self, scan: Place) -> "Origin":
        """As one of the results that `scan` stacks."""
        if not self.moves_with(scan):
            at = self._leading_axis()
            return self._replace(layers=(*self.layers[:at], Copies(), *self.layers[at:]))
        layers = [
            Stack(i.first) if isinstance(i, Step) and i.scan == scan else i for i in self.layers
        ]
        return self._replace(layers=tuple(layers))

    def moves_with(self, scan: Place) -> bool:
        return any(isinstance(index, Step) and index.scan == scan for index in self.layers)

    def after(self, eqn: Eqn, result: int) -> "Origin":
        """That of a result of `eqn`, if this is its first operand's."""
        name, params, shape = eqn.primitive.name, eqn.params, eqn.invars[0].aval.shape
        if len(shape) < 3:
            return self
        if name == "slice" and eqn.outvars[0].aval.shape[0] != shape[0]:
            return self.indexed(lambda first: Stack(first + params["start_indices"][0]))
        if name == "split" and params["axis"] == 0:
            start = list(itertools.accumulate(params["sizes"], initial=0))[result]
            return self.indexed(lambda first: Stack(first + int(start)))
        if name == "unstack" and params["axis"] == 0:
            return self.indexed(lambda first: first + result)
        is_stack = self._leading_axis() < len(self.layers)
        if name == "squeeze" and 0 in params["dimensions"] and is_stack:
            return self.indexed(lambda first: first)
        return self

    def _leading_axis(self) -> int:
        """Where that is among the indices, or their end if none stands for an axis."""
        axes = (at for at, index in enumerate(self.layers) if isinstance(index, Stack | Copies))
        return next(axes, len(self.layers))
