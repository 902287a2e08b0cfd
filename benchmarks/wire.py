"""Compiles a Llama-70B layer for 256 simulated devices, and counts its bytes on the wire.

Nothing runs, so this needs no GPU, and says nothing about time.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.sharding import AxisType, NamedSharding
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


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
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


if __name__ == "__main__":
    main()
