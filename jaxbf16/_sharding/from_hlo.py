"""Reads XLA's shardings, which are lists of devices, as specs over a mesh."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from jax.sharding import AbstractMesh

from jaxbf16._runtime.compat import HloSharding
from jaxbf16._sharding.specs import MeshAxes, Spec, shard_count


def mesh_and_specs(
    shardings: Sequence[HloSharding],
    ndims: Sequence[int],
    known: AbstractMesh,
    devices: int,
    may_invent: bool,
) -> tuple[AbstractMesh, list[Spec]]:
    """A mesh that can express the shardings, the `known` one if possible, and their specs on it.

    A program need not show its mesh while it is traced, and it may have several. So with
    `may_invent`, meshes whose axes are the prime factors of `devices` are tried too.
    """
    candidates = [known] if known.size == devices else []
    for sizes in _factorings(devices) if may_invent else ():
        candidates.append(AbstractMesh(sizes, tuple(map(_Unnamed, range(len(sizes))))))
    best: tuple[int, AbstractMesh, list[Spec]] | None = None
    for mesh in candidates:
        specs = [
            _spec(sharding, ndim, mesh) for sharding, ndim in zip(shardings, ndims, strict=True)
        ]
        lost = sum(axes is None for spec in specs for axes in spec)
        if best is None or lost < best[0]:  # What no mesh expresses counts as not sharded.
            best = lost, mesh, [tuple(axes or () for axes in spec) for spec in specs]
        if not lost:
            break
    assert best is not None
    return best[1:]


class _Unnamed(str):
    """The name of a mesh axis that is ours, not the user's."""

    def __new__(cls, index: int) -> "_Unnamed":
        return super().__new__(cls, f"unnamed{index}")


def is_named(axes: MeshAxes) -> bool:
    return not any(isinstance(axis, _Unnamed) for axis in axes)


def _factorings(n: int) -> Iterator[tuple[int, ...]]:
    """The prime factors of n, in every order."""
    if n == 1:
        yield ()
    for prime in _prime_divisors(n):
        yield from ((prime, *rest) for rest in _factorings(n // prime))


@functools.cache
def _prime_divisors(n: int) -> list[int]:
    divisors = [d for d in range(2, n + 1) if n % d == 0]
    return [d for d in divisors if all(d % smaller for smaller in divisors if smaller < d)]


def _spec(sharding: HloSharding, ndim: int, mesh: AbstractMesh) -> list[MeshAxes | None]:
    if not sharding.is_tiled():
        return [()] * ndim
    tile_of_device = np.argsort(sharding.tile_assignment_devices()).reshape(mesh.axis_sizes)
    shards = np.unravel_index(tile_of_device, sharding.tile_assignment_dimensions())
    return [_axes(shard, mesh) for shard in shards[:ndim]]


def _axes(shard: np.ndarray, mesh: AbstractMesh) -> MeshAxes | None:
    """The mesh axes, major first, whose index is each device's `shard`."""
    places = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes), strict=True))
    strides = {axis: shard[place == 1].min() for axis, place in places.items() if place.any()}
    axes = tuple(sorted(filter(strides.get, strides), key=lambda axis: -strides[axis]))
    index = sum(places[axis] * shard_count(mesh, axes[i + 1 :]) for i, axis in enumerate(axes))
    return axes if (shard == index).all() else None
