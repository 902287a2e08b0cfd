"""The numbers of the layers in a part of a stack, which rules and `monitor` must agree on."""

from typing import NamedTuple

from jaxbf16._runtime.compat import Eqn


class Numbering(NamedTuple):
    """Position i along an array's leading axis holds layer `first + i * stride`."""

    first: int = 0
    stride: int = 1

    def of(self, positions: range) -> range:
        start, stop = (self.first + i * self.stride for i in (positions.start, positions.stop))
        return range(start, stop, self.stride)

    def after(self, eqn: Eqn, result: int) -> "Numbering | None":
        """The numbering of a result of `eqn`, or None unless it selects layers of a stack."""
        name, params, shape = eqn.primitive.name, eqn.params, eqn.invars[0].aval.shape
        if len(shape) < 3 or not isinstance(shape[0], int):
            return None
        if name == "slice" and eqn.outvars[0].aval.shape[0] != shape[0]:
            start, stride = params["start_indices"][0], (params["strides"] or [1])[0]
        elif name == "split" and params["axis"] == 0:
            start, stride = sum(params["sizes"][:result]), 1
        elif name == "rev" and 0 in params["dimensions"]:
            start, stride = shape[0] - 1, -1
        else:
            return None
        return Numbering(self.first + int(start) * self.stride, self.stride * int(stride))
