"""What `autocast` decided of a product, in a named scope: there `explain` and profilers find it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from jaxbf16._ops.op import weights_among

PREFIX = "autocast: "


class Note(NamedTuple):
    """`layers` is the end of the path for a run of scanned layers, such as "[1:31]"."""

    path: str
    layers: str = ""
    remark: str = ""

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return jax.named_scope(f"{PREFIX}{self.path};{self.layers};{self.remark.replace(';', ',')}")

    @classmethod
    def among(cls, scopes: Sequence[str]) -> "list[Note]":
        """One for each weight of the GEMM that is in those scopes, or none.

        A layer of several weights is inside a scope for each, in their order.
        """
        found = [name.removeprefix(PREFIX) for name in scopes if name.startswith(PREFIX)]
        positions = weights_among(scopes) if found else []
        return [cls(*found[max(i, -len(found))].rsplit(";", 2)) for i in positions]


@contextlib.contextmanager
def in_scopes(notes: Iterable[Note]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for note in notes:
            stack.enter_context(note.scope())
        yield
