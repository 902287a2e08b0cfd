"""What an array's type says about its place on a mesh."""

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

MeshAxes = tuple[Hashable, ...]
Spec = tuple[MeshAxes, ...]  # The mesh axes that each axis of an array is sharded over.
OutSharding = NamedSharding | PartitionSpec | None
AxisName = Hashable | Sequence[Hashable]  # One mapped axis, or several.

NO_MESH = AbstractMesh((), ())


def as_axes(names: AxisName) -> MeshAxes:
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def as_spec(spec: Iterable[AxisName], ndim: int) -> Spec:
    entries = tuple(map(as_axes, spec))
    return entries + ((),) * (ndim - len(entries))


def as_partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def is_reduced(aval: ShapedArray) -> bool:
    """Whether its type says that a sum across devices is pending, for it or for its gradient."""
    return any(t.reduced or t.unreduced for t in (aval.sharding.spec, aval.manual_axis_type))


def spec_of(aval: ShapedArray) -> Spec:
    """Holds explicit mesh axes only: automatic ones are no part of a type."""
    if is_reduced(aval):
        raise ValueError(f"jaxbf16 takes no arrays typed as reduced or unreduced, got {aval}")
    return as_spec(aval.sharding.spec, aval.ndim)


def mesh_of(*trees: Any) -> AbstractMesh:
    """The mesh of the first array that is on one, or else the current mesh."""
    return mesh_of_types(*map(jax.typeof, jax.tree.leaves(trees)))


def mesh_of_types(*avals: ShapedArray) -> AbstractMesh:
    meshes = [*(aval.sharding.mesh for aval in avals), jax.sharding.get_abstract_mesh()]
    return next((mesh for mesh in meshes if not mesh.empty), NO_MESH)


def shard_count(mesh: AbstractMesh, axes: Iterable[Hashable]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def where_it_divides(spec: Sequence[MeshAxes], shape: Sequence[int], mesh: AbstractMesh) -> Spec:
    """Leaves unsharded each axis that its mesh axes do not divide."""
    pairs = zip(shape, spec, strict=True)
    return tuple(() if size % shard_count(mesh, axes) else axes for size, axes in pairs)


def mapped_count(axes: MeshAxes) -> int:
    """How many instances an enclosing `shard_map`, `pmap` or `vmap` runs over `axes`."""
    return math.prod(map(lax.axis_size, axes))


def is_partitioned(mesh: AbstractMesh) -> bool:
    """Whether XLA may spread an array that is traced under `mesh` over several devices."""
    return shard_count(mesh, mesh.auto_axes + mesh.explicit_axes) > 1


def has_automatic_axes(mesh: AbstractMesh) -> bool:
    return shard_count(mesh, mesh.auto_axes) > 1


def with_spec(x: jax.Array, spec: Spec) -> jax.Array:
    if spec_of(jax.typeof(x)) == spec:
        return x
    return jax.reshard(x, NamedSharding(mesh_of(x), as_partition_spec(spec)))


def reshape(x: jax.Array, shape: Sequence[int], spec: Spec) -> jax.Array:
    """JAX infers the explicit sharding of only the simplest reshapes."""
    mesh = mesh_of(x)
    if x.shape == tuple(shape) or not mesh.explicit_axes:
        return with_spec(x.reshape(shape), spec)
    return lax.reshape(x, shape, out_sharding=NamedSharding(mesh, as_partition_spec(spec)))


def on_mesh_of(x: jax.Array, sharding: OutSharding) -> jax.Array:
    """An array that is on no mesh joins that of a `NamedSharding`, as it would in `jax.lax`."""
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes and mesh_of(x).empty:
        return jax.device_put(x, sharding.update(spec=PartitionSpec()))
    return x


def check_out_sharding(
    op: str, sharding: OutSharding, shape: Sequence[int], mesh: AbstractMesh
) -> Spec:
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    if not isinstance(spec, PartitionSpec):
        raise TypeError(
            f"{op}: out_sharding must be a PartitionSpec or a NamedSharding, got {spec!r}"
        )
    if spec.unreduced or spec.reduced:
        raise ValueError(f"{op}: out_sharding cannot be reduced or unreduced, got {spec}")
    entries = as_spec(spec, len(shape))
    named = sum(entries, ())
    if not set(named) <= set(mesh.explicit_axes) or len(set(named)) < len(named):
        raise ValueError(
            f"{op}: out_sharding must name distinct explicit axes of the mesh, which has "
            f"{mesh.explicit_axes}, got {spec}. For automatic axes, use with_sharding_constraint."
        )
    counts = [shard_count(mesh, axes) for axes in entries]
    if len(counts) != len(shape) or any(map(operator.mod, shape, counts)):
        raise ValueError(f"{op}: out_sharding {spec} does not divide a result of shape {shape}")
    return entries


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def tracks_variance(axes: MeshAxes) -> bool:
    """Whether this is inside a `shard_map` over `axes` with `check_vma` on."""
    return bool(varying_axes(lax.axis_index(axes)))
