"""Compiles layers for random simulated meshes, and counts each device's FLOPs and bytes.

Nothing runs, so this needs no GPU, and says nothing about time.
"""

import argparse
import contextlib
import functools
import math
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import tqdm
from architectures import BATCH, EXPERTS, MESH_AXES, MODELS, Layout, Params
from case import forward_and_backward
from jax import Array, P, lax
from jax.sharding import AxisType
from tabulate import tabulate
from traffic import collectives_in, flops_in, partitioned

import jaxbf16
from jaxbf16._layers.moe.plain import PlainExperts
from jaxbf16._ops.grouped.gemm import GroupedGemm
from jaxbf16._ops.grouped.wgrad import GroupedWgradGemm

DEVICES, SEQUENCE, CHOSEN = (8, 16, 32, 64, 128, 256), 4096, 8

Mixture = Callable[..., Array]  # It has the arguments of `moe`.


class Cost(NamedTuple):
    flops: float
    bytes: float
    warnings: int


def in_shard_map(layout: Layout, mixture: Mixture, prepare: Callable[[Array], Any]) -> Mixture:
    """Expert parallelism as it is written by hand, around a `mixture` that exchanges the tokens."""

    def body(x: Array, *rest: Array) -> Array:
        own = lax.pcast(rest[:3], "replicas", to="varying")  # So that dw is summed when smallest.
        matrices = [
            jaxbf16.all_gather(prepare(w), "shards", axis=axes.index("d"), tiled=True)
            for w, axes in zip(own, EXPERTS.values(), strict=True)
        ]
        return jaxbf16.psum(mixture(x, *matrices, *rest[3:]), "tensor")

    def mapped(*operands: Array) -> Array:
        specs = P(BATCH), *map(layout.of_weight, EXPERTS.values()), P(BATCH), P(BATCH)
        run = jax.shard_map(body, in_specs=specs, out_specs=P(BATCH))
        if not layout.mesh.explicit_axes:
            return run(*operands)
        return jax.reshard(run(*jax.reshard(operands, specs)), layout.of_stream)

    return mapped


def mixture_in_bf16(x: Array, gate: Array, up: Array, down: Array, *routing: Array) -> Array:
    """It sends what `moe` does. Each row meets one matrix, which is all that the counts see."""
    own = lax.pcast((x, *routing), "tensor", to="varying")  # So that dx is summed when smallest.
    x, experts, weights = lax.all_gather(own, "experts", tiled=True)
    rows = x[:, :, None] * experts[..., None].astype(x.dtype)
    y = (jax.nn.silu(rows @ gate[0]) * (rows @ up[0])) @ down[0]
    combined = (y * weights[..., None].astype(y.dtype)).sum(2)
    return lax.psum_scatter(combined, "experts", tiled=True)


@contextlib.contextmanager
def one_matrix_for_each_row() -> Iterator[None]:
    """Counts as the kernels work. Plain JAX pads every group, and has a branch that never runs."""

    def product(op: GroupedGemm, sizes: Array, rows: int, *arrays: Array) -> list[Array]:
        x, w = (jaxbf16.dequantize(q) for q in op._unpack(*arrays))
        return [(x @ w[0].T).astype(op.output.dtype)]

    def wgrad(op: GroupedWgradGemm, sizes: Array, rows: int, *arrays: Array) -> list[Array]:
        x, dy = (jaxbf16.dequantize(q)[:rows] for q in op._unpack(*arrays))
        return [lax.broadcast((x.T @ dy).astype(op.output.dtype), sizes.shape[1:])]

    with (
        mock.patch.object(GroupedGemm, "xla_unbatched", product),
        mock.patch.object(GroupedWgradGemm, "xla_unbatched", wgrad),
        mock.patch.object(PlainExperts, "mended", lambda self, inputs, products, _: products),
    ):
        yield


def layer(layout: Layout, mixture: Mixture, recipe: jaxbf16.Recipe | None) -> Callable[..., Array]:
    """It takes the weights, x, and the router's choices and their weights."""
    dense = jaxbf16.autocast(layout.dense, fp8=recipe) if recipe else layout.dense

    def whole(params: Params, x: Array, *routing: Array) -> Array:
        x = dense({name: w for name, w in params.items() if name not in EXPERTS}, x)
        if "e" not in layout.model.sizes:
            return x
        return x + mixture(x, *(params[name] for name in EXPERTS), *routing)

    return whole


def cost(layout: Layout, fn: Callable[..., Array]) -> Cost:
    """Of both passes, with bf16 weights and one sequence for each shard of the batch."""
    model, (of_weights, of_x) = layout.model, layout.shardings()
    tokens = layout.mesh.size // layout.mesh.shape["tensor"], SEQUENCE
    params = {
        name: jax.ShapeDtypeStruct(model.shape(axes), jnp.bfloat16, sharding=of_weights[name])
        for name, axes in model.weights.items()
    }
    x = jax.ShapeDtypeStruct((*tokens, model.sizes["d"]), jnp.bfloat16, sharding=of_x)
    experts, weights = (
        jax.ShapeDtypeStruct((*tokens, CHOSEN), dtype, sharding=of_x)
        for dtype in (jnp.int32, jnp.float32)
    )

    def step(experts: Array, *floats: Any) -> Any:
        return forward_and_backward(lambda p, x, w: fn(p, x, experts, w), *floats)

    with jax.set_mesh(layout.mesh), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = jax.jit(step, out_shardings=(of_x, (of_weights, of_x, of_x)))
        lowered = program.lower(experts, params, x, weights, x)
        _, text = partitioned(lowered, xla_backend_optimization_level=0)
    return Cost(flops_in(text), sum(c.bytes_sent for c in collectives_in(text)), len(caught))


def draw(rng: random.Random, name: str, fully_sharded: bool) -> Layout:
    """A mesh of up to 256 devices, whose tensor and expert axes have 8 at most."""
    model = MODELS[name]
    while True:
        sizes = {
            "replicas": rng.choice([1, 1, 2, 4]),
            "shards": rng.choice([1, 2, 4, 8, 16, 32, 64, 128, 256]),
            "experts": rng.choice([1, 2, 4, 8]) if "e" in model.sizes else 1,
            "tensor": rng.choice([n for n in (1, 2, 4, 8) if n <= model.sizes.get("k", 8)]),
        }
        count = math.prod(sizes.values())
        if count in DEVICES and (count == sizes["shards"]) == fully_sharded:
            break
    types = (rng.choice([AxisType.Auto, AxisType.Explicit]),) * len(sizes)
    mesh = jax.make_mesh(tuple(sizes.values()), MESH_AXES, types, devices=jax.devices()[:count])
    return Layout(model, mesh, sizes["tensor"] > 1 and rng.random() < 0.5)


def rows_of(name: str, layout: Layout) -> Iterator[list[Any]]:
    by_hand = functools.partial(in_shard_map, layout)
    wide = cost(layout, layer(layout, by_hand(mixture_in_bf16, lambda w: w), None))
    mixtures: dict[str, Mixture] = {"": jaxbf16.moe}
    # Inside `shard_map`, a `Prequantized` can be gathered only from shards of whole blocks.
    has_whole_blocks = layout.model.sizes["d"] % (128 * layout.mesh.shape["shards"]) == 0
    if layout.mesh.shape["experts"] > 1 and has_whole_blocks:
        mapped = functools.partial(jaxbf16.moe, axis_name="experts")
        mixtures = {"jit": jaxbf16.moe, "axis_name": by_hand(mapped, jaxbf16.prequantize)}
    for way, mixture in mixtures.items():
        ours = cost(layout, layer(layout, mixture, jaxbf16.Recipe()))
        mesh = " x ".join(map(str, layout.mesh.axis_sizes)) + ", sequence" * layout.sequence
        types = "explicit" if layout.mesh.explicit_axes else "automatic"
        ratios = ours.flops / wide.flops, ours.bytes / wide.bytes
        yield [name, mesh, types, way, wide.bytes / 1e6, *ratios, ours.warnings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--layouts", type=int, default=6, help="for each model; every third is fully sharded"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(DEVICES))
    rows: list[list[Any]] = []
    with one_matrix_for_each_row():
        for name in arguments.models:
            rng = random.Random(f"{arguments.seed} {name}")
            for i in tqdm.trange(arguments.layouts, desc=name, leave=False, disable=None):
                rows += rows_of(name, draw(rng, name, fully_sharded=i % 3 == 0))
    print("For each device, one layer's two passes over bf16's; counted, not timed")
    headers = [
        "model",
        " x ".join(MESH_AXES),
        "axes",
        "moe",
        "bf16, MB",
        "FLOPs",
        "bytes",
        "warnings",
    ]
    print(tabulate(rows, headers, "github", floatfmt=("", "", "", "", ".0f", ".3f", ".3f")))


if __name__ == "__main__":
    main()
