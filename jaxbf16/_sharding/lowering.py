"""Lowers an op so that each device runs it on its own shards."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jaxbf16._core.quantized import BLOCK, whole_block_counts
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import HloSharding, IrValue, LoweringContext, ModuleContext
from jaxbf16._sharding import sums
from jaxbf16._sharding.from_hlo import is_named, mesh_and_specs
from jaxbf16._sharding.plan import Plan, Planner, Refusal, Signature, Tensor
from jaxbf16._sharding.specs import NO_MESH, as_partition_spec, mesh_of_types, shard_count

Local = Callable[..., Sequence[jax.Array]]


def lower_whole(ctx: LoweringContext, fn: Local, operands: Sequence[IrValue]) -> Sequence[IrValue]:
    """Lowers `fn` on arrays that it sees whole, whatever their types say of meshes."""
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return mlir.lower_fun(fn)(ctx.replace(avals_in=_plain(ctx.avals_in)), *operands)


def platform_of(ctx: LoweringContext) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def spans_devices(ctx: LoweringContext) -> bool:
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices > 1
    return _without_manual_axes(context).size > 1


def lower_sharded(
    ctx: LoweringContext,
    operands: Sequence[IrValue],
    *,
    description: str,
    signature: Signature,
    on_shards: Callable[[Plan], Local],
    always_scatter: bool = False,
) -> Sequence[IrValue]:
    """Leaves a call that XLA fills in with `on_shards(plan)`, once it has propagated shardings.

    `description` must tell this op from every other, for it enters the compilation cache's key.
    """
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        known, devices, whole = mesh_of_types(*ctx.avals_in), context.num_devices, None
    else:
        # Inside shard_map, XLA partitions each group of devices by itself, and numbers them anew.
        known, whole = _without_manual_axes(context), context.mesh.abstract_mesh
        devices = known.size
    avals_in, avals_out = ctx.avals_in, ctx.avals_out
    platform = platform_of(ctx)
    warned = _warned_in(ctx.module_context)

    # On a CPU, XLA widens the narrow floats that it moves for us, unless they are integers.
    # Operands stay as they are: packed anew for each op, one array would be gathered for each.
    def pack(*results: jax.Array) -> list[jax.Array]:
        return [sums.as_bits(y) if platform == "cpu" else y for y in results]

    def unpack(*results: jax.Array) -> list[jax.Array]:
        return [y.view(aval.dtype) for y, aval in zip(results, avals_out, strict=True)]

    def partition(
        of_operands: Sequence[HloSharding], of_results: Sequence[HloSharding]
    ) -> tuple[Any, ...]:
        ndims = [aval.ndim for aval in (*avals_in, *avals_out)]
        mesh, specs = mesh_and_specs(
            [*of_operands, *of_results], ndims, known, devices, may_invent=whole is None
        )
        plan = Planner(signature, avals_in, avals_out, mesh).plan(
            specs[: len(avals_in)], specs[len(avals_in) :], always_scatter
        )
        for refusal in plan.refusals:
            _warn(warned, mesh, refusal)

        def body(*shards: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return pack(*on_shards(plan)(*shards))

        results, operands = (
            [NamedSharding(mesh, as_partition_spec(spec)) for spec in specs]
            for specs in (plan.results, plan.operands)
        )
        return whole or mesh, body, results, operands

    planner = Planner(signature, avals_in, avals_out, known)
    identity = description, avals_in, avals_out, known, whole, devices, platform, _source_digest()
    with jax.sharding.use_abstract_mesh(NO_MESH):
        packed = jax.make_jaxpr(pack)(*_plain(avals_out)).out_avals
    results = compat.partitioned_call(
        ctx.replace(avals_in=_plain(avals_in), avals_out=packed),
        operands,
        key=hashlib.sha256(repr(identity).encode()).hexdigest(),
        factors=(_factors("in", planner.operands), _factors("out", planner.results)),
        reduction_factors=planner.contracted,
        partition=partition,
    )
    results = lower_whole(ctx.replace(avals_in=packed), unpack, results)
    return [
        compat.constrain_to_type(ctx, y, aval) for y, aval in zip(results, avals_out, strict=True)
    ]


def _plain(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
    return [ShapedArray(aval.shape, aval.dtype) for aval in avals]


def _without_manual_axes(context: mlir.SPMDAxisContext) -> AbstractMesh:
    sizes = {name: n for name, n in context.mesh.shape.items() if name not in context.manual_axes}
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def _factors(prefix: str, tensors: Sequence[Tensor]) -> list[list[str]]:
    """Shardy's name for each axis. One without a label gets a name that no other axis has."""
    return [
        [label or f"{prefix}{i}_{axis}" for axis, label in enumerate(tensor.labels)]
        for i, tensor in enumerate(tensors)
    ]


@functools.cache
def _source_digest() -> str:
    """A cached executable holds what these sources made of the call, so they belong in its key."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class _Warned(set[tuple[int, int, int | None]]):
    """The sizes, shard counts and paddings that one program has been warned of."""


def _warned_in(module: ModuleContext) -> _Warned:
    if not any(isinstance(kept, _Warned) for kept in module.keepalives):
        module.add_keepalive(_Warned())
    return next(kept for kept in module.keepalives if isinstance(kept, _Warned))


class ShardingWarning(UserWarning):
    """An op must gather or pad the shards that it was given."""


def _warn(warned: _Warned, mesh: AbstractMesh, refusal: Refusal) -> None:
    shape, axis, axes, unit, padded = refusal
    size, count = shape[axis], shard_count(mesh, axes)
    if (size, count, padded) in warned:
        return
    warned.add((size, count, padded))
    over = f" over {', '.join(map(repr, axes))}" if is_named(axes) else ""
    if unit is None:
        problem, remedy = "the op needs all of it", "Shard another axis"
    elif size % count:
        problem, remedy = "that does not divide it", f"Pad it to a multiple of {count * unit}"
    else:
        problem = f"shards of {size // count} cut {BLOCK}-element blocks"
        remedy = f"The shard counts that fit are {whole_block_counts(size)}"
    outcome = "It is gathered, which keeps the result, but devices may repeat each other's work"
    if padded:
        outcome = f"Each is padded to {padded}, which keeps the result, but adds to the work"
    warnings.warn(
        f"jaxbf16: in an array of shape {list(shape)}, axis {axis}, of size {size}, is sharded "
        f"{count} ways{over}, and {problem}. {outcome}. {remedy}.",
        ShardingWarning,
        stacklevel=1,
    )
