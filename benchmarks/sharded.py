"""The suites that use every local device."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import llama
import steps
from case import LONG_TURN, Case, Sizes, jitted, label, normal
from jax import Array, P, lax, local_devices
from jax.sharding import AxisType, Mesh, NamedSharding
from steps import Model

import jaxbf16

BLOCK = 128
WEIGHT_SHAPES = (4096, 4096), (4096, 14336)
SEQUENCES = 2  # For each shard of the batch.


def make_mesh(tensor: int) -> Mesh:
    shape, names = (len(local_devices()) // tensor, tensor), ("shards", "tensor")
    return jax.make_mesh(shape, names, (AxisType.Auto,) * 2, devices=local_devices())


def nearest_multiple(size: int, unit: int) -> int:
    return max(round(size / unit), 1) * unit


def gather_in_fp8(w: Array, axis_name: str, tiled: bool) -> list[Array]:
    """Quantizes, and gives only what travels."""
    return jax.tree.leaves(
        jaxbf16.all_gather(jaxbf16.prequantize(w), axis_name, tiled=tiled)._as_is
    )


def collectives(sizes: Sizes) -> Iterator[Case]:
    """A weight's gather, and the sums of its gradient. The rate counts the whole weight in bf16."""
    mesh = make_mesh(tensor=1)
    kinds: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "psum": (lax.psum, jaxbf16.psum),
        "psum_scatter": (lax.psum_scatter, jaxbf16.psum_scatter),
        "all_gather": (lax.all_gather, gather_in_fp8),
    }

    def mapped(collective: Callable[..., Any], **options: bool) -> Callable[[Array], Any]:
        body = functools.partial(collective, axis_name="shards", **options)
        return jax.shard_map(body, mesh=mesh, in_specs=P("shards"), out_specs=P("shards"))

    for shape in WEIGHT_SHAPES:
        rows, columns = sizes(*shape)
        rows = nearest_multiple(rows, BLOCK * mesh.size)
        for kind, pair in kinds.items():
            copies = 1 if kind == "all_gather" else mesh.size
            x = jax.device_put(
                normal(0, (copies * rows, columns)), NamedSharding(mesh, P("shards"))
            )
            options = {} if kind == "psum" else {"tiled": True}
            contenders = [
                jitted(name, mapped(collective, **options), [(x,)], x.nbytes // copies)
                for name, collective in zip(("lax in bf16", "jaxbf16"), pair, strict=True)
            ]
            yield Case(f"{kind}, {rows} x {columns}, {mesh.size} devices", "TB/s", contenders)


def blocks_on(mesh: Mesh) -> dict[str, Model]:
    """Each casts its float32 weights, so that their gradients cross the devices in bf16."""
    by_heads = P("shards", None, "tensor")
    attention = jax.shard_map(
        llama.attend, mesh=mesh, in_specs=by_heads, out_specs=by_heads, check_vma=False
    )

    def block(params: llama.Params, x: Array, **layers: Any) -> Array:
        y = llama.block(llama.to_bf16(params), x, attention=attention, **layers)
        return lax.with_sharding_constraint(y, NamedSharding(mesh, P("shards")))

    return {
        "bf16": block,
        "FP8 under autocast": jaxbf16.autocast(block, fp8=jaxbf16.Recipe()),
        "matmul and swiglu": functools.partial(block, linear=jaxbf16.matmul, swiglu=jaxbf16.swiglu),
    }


def weight_spec(name: str) -> P:
    if name.endswith("norm"):
        return P()
    return P("tensor", "shards") if name in ("out", "down") else P("shards", "tensor")


def step_on(mesh: Mesh, sizes: Sizes) -> Case:
    """Llama-3-8B's blocks, at the nearest width whose shards hold whole blocks and key heads."""
    shards, tensor = mesh.axis_sizes
    length, hidden, width, keys, depth = sizes(4096, 14336, 4096, 1024, steps.BLOCKS)
    hidden, keys = (nearest_multiple(size, BLOCK * tensor) for size in (hidden, keys))
    width = nearest_multiple(width, math.lcm(BLOCK * shards, keys))

    def put(array: Array, spec: P) -> Array:
        return jax.device_put(array, NamedSharding(mesh, spec))

    blocks = (llama.random_params(width, hidden, seed, keys) for seed in range(max(depth, 1)))
    params = [{name: put(w, weight_spec(name)) for name, w in own.items()} for own in blocks]
    shape = SEQUENCES * shards, length, width
    x, target = (put(normal(seed, shape), P("shards")) for seed in (100, 101))
    flops = 6 * math.prod(shape[:2]) * sum(w.size for w in jax.tree.leaves(params))
    models: dict[str, Model] = {
        name: functools.partial(steps.unrolled, block) for name, block in blocks_on(mesh).items()
    }
    with jax.set_mesh(mesh):
        contenders = steps.training(models, params, x, target, flops)
    name = f"{shards} shards x {tensor} tensor, {label(shape)}"
    return Case(name, "TFLOP/s", contenders, LONG_TURN)


def step(sizes: Sizes) -> Iterator[Case]:
    """The suite `step`, fully sharded, and then with pairs of devices in tensor parallelism."""
    for tensor in (1, 2):
        if len(local_devices()) % tensor == 0:
            yield step_on(make_mesh(tensor), sizes)
