"""Compiles a Llama-70B layer and a layer of experts for simulated meshes, and counts their bytes.

Nothing runs, so this needs no GPU, and says nothing about time.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.sharding import AxisType, NamedSharding
from jax.typing import DTypeLike
from tabulate import tabulate
from traffic import Collective, compile_and_list

import jaxbf16

DEVICES, SEQUENCE = 256, 4096
WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD_DIM = 8192, 28672, 64, 8, 128

WIDENING, NARROWING = P("shards", "tensor"), P("tensor", "shards")
WEIGHTS = {
    "query": ((WIDTH, HEADS * HEAD_DIM), WIDENING),
    "key": ((WIDTH, KEY_HEADS * HEAD_DIM), WIDENING),
    "value": ((WIDTH, KEY_HEADS * HEAD_DIM), WIDENING),
    "out": ((HEADS * HEAD_DIM, WIDTH), NARROWING),
    "gate": ((WIDTH, HIDDEN), WIDENING),
    "up": ((WIDTH, HIDDEN), WIDENING),
    "down": ((HIDDEN, WIDTH), NARROWING),
}
BATCH = ("replicas", "shards")
MESHES = {"replicas": (4, 1), "shards": (64, 32), "tensor": (1, 8)}  # Two meshes, by column.

EXPERTS = 128, 8, 2048, 768  # How many there are and are chosen, and then D and H.
EXPERT_DEVICES = 8, 64

Linear = Callable[[Array, Array], Array]


def layer(linear: Linear, weights: dict[str, Array], x: Array) -> Array:
    def norm(x: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-5)

    def widen(x: Array, name: str) -> Array:
        return jax.lax.with_sharding_constraint(linear(x, weights[name]), P(BATCH, None, "tensor"))

    def narrow(x: Array, name: str) -> Array:
        return jax.lax.with_sharding_constraint(linear(x, weights[name]), P(BATCH))

    normed = norm(x)
    query, key, value = (
        widen(normed, name).reshape(*x.shape[:2], -1, HEAD_DIM)
        for name in ("query", "key", "value")
    )
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    x += narrow(mixed.reshape(x.shape), "out")
    normed = norm(x)
    return x + narrow(jax.nn.silu(widen(normed, "gate")) * widen(normed, "up"), "down")


def forward_and_backward(linear: Linear, weights: dict[str, Array], x: Array, dy: Array) -> object:
    y, pullback = jax.vjp(functools.partial(layer, linear), weights, x)
    return y, *pullback(dy)


def collectives(linear: Linear, mesh: jax.sharding.Mesh) -> list[Collective]:
    def array(shape: tuple[int, ...], spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))

    weights = {name: array(*description) for name, description in WEIGHTS.items()}
    x = array((mesh.size // mesh.shape["tensor"], SEQUENCE, WIDTH), P(BATCH))
    shardings = jax.tree.map(lambda leaf: leaf.sharding, (x, weights, x))
    step = jax.jit(functools.partial(forward_and_backward, linear), out_shardings=shardings)
    with jax.set_mesh(mesh):
        return compile_and_list(step.lower(weights, x, x))[1]


def exchange_in_bf16(x: Array, gate: Array, up: Array, down: Array, *routing: Array) -> Array:
    """What `moe` sends between devices, but in bf16. Only the collectives matter here."""
    x, experts, weights = (jax.lax.all_gather(a, "experts", tiled=True) for a in (x, *routing))
    own = jnp.where(experts == jax.lax.axis_index("experts"), weights, 0).sum(1, keepdims=True)
    y = own.astype(x.dtype) * ((jax.nn.silu(x @ gate[0]) * (x @ up[0])) @ down[0])
    return jax.lax.psum_scatter(y, "experts", tiled=True)


def bytes_of_experts(mixture: Callable[..., Array], devices: int) -> float:
    mesh = jax.make_mesh(
        (devices,), ("experts",), (AxisType.Auto,), devices=jax.devices()[:devices]
    )
    sharding, tokens = NamedSharding(mesh, P("experts")), devices * SEQUENCE
    count, k, width, hidden = EXPERTS

    def array(*shape: int, dtype: DTypeLike = jnp.bfloat16) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def step(experts: Array, dy: Array, *floats: Array) -> object:
        y, pullback = jax.vjp(lambda *own: mixture(*own[:4], experts, own[4]), *floats)
        return y, *pullback(dy)

    x, up, down = array(tokens, width), array(count, width, hidden), array(count, hidden, width)
    experts, weights = (array(tokens, k, dtype=dtype) for dtype in (jnp.int32, jnp.float32))
    with jax.set_mesh(mesh):
        lowered = jax.jit(step, out_shardings=sharding).lower(experts, x, x, up, up, down, weights)
    return sum(collective.bytes_sent for collective in compile_and_list(lowered)[1])


def report_experts() -> None:
    def mapped(mixture: Callable[..., Array]) -> Callable[..., Array]:
        return jax.shard_map(mixture, in_specs=P("experts"), out_specs=P("experts"))

    rows = []
    for devices in EXPERT_DEVICES:
        # A function from `shard_map` keeps the first mesh that it finds.
        with_axis_name = mapped(functools.partial(jaxbf16.moe, axis_name="experts"))
        wide = bytes_of_experts(mapped(exchange_in_bf16), devices)
        ratios = [bytes_of_experts(own, devices) / wide for own in (with_axis_name, jaxbf16.moe)]
        rows.append([devices, wide / 1e6, *ratios])
    print("The same for a layer of experts, which are shared out among the devices")
    headers = ["devices", "bf16", "ratio with axis_name", "ratio under jit"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".0f", ".3f", ".3f")))


def report_llama() -> None:
    rows = []
    for sizes in zip(*MESHES.values(), strict=True):
        mesh = jax.make_mesh(sizes, tuple(MESHES), (AxisType.Auto,) * len(sizes))
        wide, narrow = (
            sum(collective.bytes_sent for collective in collectives(linear, mesh)) / 1e6
            for linear in (jnp.dot, jaxbf16.matmul)
        )
        rows.append([" x ".join(map(str, sizes)), wide, narrow, narrow / wide])
    print("MB that each device sends for one layer, forward and backward; counted, not timed")
    headers = [" x ".join(MESHES), "bf16", "jaxbf16", "ratio"]
    print(tabulate(rows, headers, "github", floatfmt=("", ".0f", ".0f", ".2f")))


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    report_llama()
    print()
    report_experts()


if __name__ == "__main__":
    main()
