"""What `autocast` decided of a product, in a named scope: there `explain` and profilers find it."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import jax

from jaxbf16._runtime.compat import Eqn

PREFIX = "autocast: "


class Note(NamedTuple):
    path: str
    remark: str

    def scope(self) -> AbstractContextManager[None]:
        return jax.named_scope(f"{PREFIX}{self.path};{self.remark}")

    @classmethod
    def on(cls, eqn: Eqn) -> "Note | None":
        names = [entry.name for entry in eqn.source_info.name_stack.stack]
        found = [name.removeprefix(PREFIX) for name in names if name.startswith(PREFIX)]
        return cls(*found[-1].rsplit(";", 1)) if found else None
