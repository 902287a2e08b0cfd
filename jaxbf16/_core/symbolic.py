"""Sizes that `jax.export` leaves open until its program is called."""

from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh

from jaxbf16._core.dtypes import Shaped


def is_symbolic(*sizes: int) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def is_at_most(size: int, limit: int) -> bool:
    """A symbolic size counts as large."""
    return not is_symbolic(size) and size <= limit


def with_stand_in(shape: Sequence[int], stand_in: int) -> tuple[int, ...]:
    """The shape with `stand_in` for each symbolic size, so that its sizes can be compared."""
    return tuple(stand_in if is_symbolic(size) else size for size in shape)


def scan_length(length: int) -> int | None:
    """The `length` argument of `lax.scan`, which must read a symbolic one from its operands."""
    return None if is_symbolic(length) else length


def check_not_symbolic(op: str, *arrays: Shaped, where: str = "") -> None:
    for x in arrays:
        if is_symbolic(*x.shape):
            raise ValueError(
                f"{op}: cannot take a symbolic size{where}, got an operand of shape {x.shape}. "
                "Export one program for each size, or pad the batch to a fixed one."
            )


def check_not_symbolic_on(mesh: AbstractMesh, op: str, *arrays: Shaped) -> None:
    """JAX would export a `shard_map` of such sizes, but calling it fails, and can crash."""
    if mesh.size > 1 or mesh.manual_axes:
        check_not_symbolic(op, *arrays, where=" on a mesh")
