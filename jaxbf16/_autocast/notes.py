"""What `autocast` decided of a product, in a named scope: there `explain` and profilers find it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

PREFIX = "autocast: "


class Note(NamedTuple):
    """`layers` is the end of the path for a run of scanned layers, such as "[1:31]"."""

    path: str
    layers: str = ""
    remark: str = ""

    def scope(self) -> AbstractContextManager[None]:
        return jax.named_scope(f"{PREFIX}{self.path};{self.layers};{self.remark.replace(';', ',')}")

    @classmethod
    def among(cls, scopes: Sequence[str]) -> "Note | None":
        """The innermost one."""
        found = [name.removeprefix(PREFIX) for name in scopes if name.startswith(PREFIX)]
        return cls(*found[-1].rsplit(";", 2)) if found else None
