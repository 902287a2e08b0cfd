"""The arrays of a monitored program with what is known of them, and the records of its products."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jaxbf16._monitor.origins import Origin
from jaxbf16._ops.totals import Totals


class Tags(NamedTuple):
    """What tracing knows of an array.

    Attributes:
        origins: Usually one. A result of `cond` has one for each branch, which the `cond` of the
            backward pass takes apart again. None stands for an array of constants.
        varies: The axes of an enclosing `shard_map` along which devices hold different arrays.
        repeats: The mesh axes along which a `shard_map` has stacked equal arrays, as it does with
            what it keeps for its backward pass.
    """

    origins: tuple[Origin | None, ...] = (None,)
    varies: frozenset[Hashable] = frozenset()
    repeats: frozenset[Hashable] = frozenset()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tagged:
    """An array on its way through the program.

    Attributes:
        totals: If it holds the scales of what the program has quantized, the measurements of that.
            They have its shape, and so go wherever it goes, into the backward pass too.
    """

    array: Any
    totals: Totals | None = None
    tags: Tags = dataclasses.field(default=Tags(), metadata={"static": True})

    @property
    def origin(self) -> Origin | None:
        known = set(filter(None, self.tags.origins))
        return known.pop() if len(known) == 1 else None

    def tagged(self, **changes: Any) -> "Tagged":
        return Tagged(self.array, self.totals, self.tags._replace(**changes))

    def with_each_origin(self, change: Callable[[Origin], Origin]) -> "Tagged":
        return self.tagged(origins=tuple(own and change(own) for own in self.tags.origins))


class Label(NamedTuple):
    weight: Origin
    product: str
    operand: str


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """One operand of one product. Its totals have an axis for each scan over its weight."""

    totals: Totals
    label: Label = dataclasses.field(metadata={"static": True})


Outcome = tuple[list[Tagged], list[Record]]
