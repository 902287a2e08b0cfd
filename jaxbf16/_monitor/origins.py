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


Index = int | Step | Stack


class Origin(NamedTuple):
    """An argument or a constant of the monitored function, or else the result of a product."""

    place: Place
    path: str = ""
    layers: tuple[Index, ...] = ()

    def indexed(self, pick: Callable[[int], Index]) -> "Origin":
        """After a choice along the leading axis. `pick` takes the number of its first layer."""
        for at, index in enumerate(self.layers):
            if isinstance(index, Stack):
                layers = (*self.layers[:at], pick(index.first), *self.layers[at + 1 :])
                return self._replace(layers=layers)
        return self._replace(layers=(*self.layers, pick(0)))

    def stacked(self, scan: Place) -> "Origin":
        """As one of the results that `scan` stacks."""
        layers = [
            Stack(i.first) if isinstance(i, Step) and i.scan == scan else i for i in self.layers
        ]
        return self._replace(layers=tuple(layers))

    def moves_with(self, scan: Place) -> bool:
        return self.stacked(scan) != self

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
        is_stack = any(isinstance(index, Stack) for index in self.layers)
        if name == "squeeze" and 0 in params["dimensions"] and is_stack:
            return self.indexed(lambda first: first)
        return self
