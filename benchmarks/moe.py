"""The suites of `moe`, from the router's choices to the combined result."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from case import LONG_TURN, TILE, Case, Sizes, forward_and_backward, jitted, label, normal

import jaxbf16

# Tokens, D, H and experts. Each token chooses eight.
SHAPES = [
    (16384, 2048, 768, 128),
    (24576, 1536, 256, 128),
    (4096, 7168, 2048, 32),
    (32768, 4096, 1024, 128),
]
CHOSEN = 8
DECODED_LAYERS, DECODED_CALLS = 4, 32  # So no call finds its experts in L2, or waits for the host.


def routing(seed: int, tokens: int, count: int, k: int) -> tuple[jax.Array, jax.Array]:
    """What a router with random logits chooses, and its weights."""
    logits = np.random.default_rng(seed).standard_normal((tokens, count), np.float32)
    top, experts = jax.lax.top_k(logits, k)
    return experts, jax.nn.softmax(top)


def drawn_weights(seed: int, count: int, width: int, hidden: int) -> list[jax.Array]:
    shapes = [(count, width, hidden)] * 2 + [(count, hidden, width)]
    return [normal(3 * seed + i, shape) * shape[1] ** -0.5 for i, shape in enumerate(shapes)]


def even_bf16(rows: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    """The same FLOPs with no routing at all: each expert has its equal share of the rows."""
    return (jax.nn.silu(rows @ gate) * (rows @ up)) @ down


def routed(experts: jax.Array, *floats: jax.Array) -> Any:
    def mixture(x: jax.Array, gate: Any, up: Any, down: Any, weights: jax.Array) -> jax.Array:
        return jaxbf16.moe(x, gate, up, down, experts, weights)

    return forward_and_backward(mixture, *floats)


def layer(sizes: Sizes) -> Iterator[Case]:
    for *shape, count in SHAPES:
        (tokens, width, hidden), k = sizes(*shape), CHOSEN
        count = max(count // sizes.shrink, k)
        matrices, flops = drawn_weights(0, count, width, hidden), 18 * tokens * k * width * hidden
        x, dy = (normal(seed, (tokens, width)) for seed in (3, 4))
        rows, of_rows = (normal(seed, (count, tokens * k // count, width)) for seed in (5, 6))
        experts, weights = routing(0, tokens, count, k)
        floats = x, *matrices, weights, dy
        even = functools.partial(forward_and_backward, even_bf16)
        contenders = [
            jitted("even bf16", even, [(rows, *matrices, of_rows)], flops),
            jitted("moe", routed, [(experts, *floats)], flops),
            jitted("a quarter on one", routed, [(experts.at[:, : k // 4].set(0), *floats)], flops),
        ]
        yield Case(label((tokens, width, hidden, count)), "TFLOP/s", contenders, LONG_TURN)


def decoding(sizes: Sizes) -> Iterator[Case]:
    """The work is reading each chosen expert once. Every call has its own routing."""
    (width, hidden), count = sizes(*SHAPES[0][1:3]), max(SHAPES[0][3] // sizes.shrink, CHOSEN)
    depth, calls = (max(n, 1) for n in sizes(DECODED_LAYERS, DECODED_CALLS))
    store = jax.jit(lambda w: jaxbf16.quantize(w.mT, TILE))
    layers = [list(map(store, drawn_weights(i, count, width, hidden))) for i in range(depth)]

    def decode(recipe: jaxbf16.Recipe, x: jax.Array, layers: Any, routings: Any) -> list[jax.Array]:
        pairs = zip(itertools.cycle(layers), routings)
        return [jaxbf16.moe(x, *(w.mT for w in ws), *own, recipe=recipe) for ws, own in pairs]

    recipes = {"moe": jaxbf16.Recipe(), "batch invariant": jaxbf16.Recipe(batch_invariant=True)}
    as_wide = normal(0, (count, 2 * width, hidden))
    for tokens in (1, 8, 64):
        routings = [routing(i, tokens, count, CHOSEN) for i in range(calls)]
        read = sum(len(np.unique(experts)) for experts, _ in routings) * 3 * width * hidden
        inputs = [(normal(1, (tokens, width)), layers, routings)]
        contenders = [jitted("copy", jnp.copy, [(as_wide,)], 2 * as_wide.nbytes)]
        for name, recipe in recipes.items():
            whole = jitted(name, functools.partial(decode, recipe), inputs, read / calls)
            contenders.append(dataclasses.replace(whole, runs=calls))
        yield Case(label((tokens, width, hidden, count)), "TB/s", contenders)
