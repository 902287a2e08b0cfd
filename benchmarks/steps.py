"""The suites of a whole training step, on Llama-3-8B's blocks with float32 weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import llama
import optax
from case import LONG_TURN, Case, Sizes, forward_and_backward, jitted, label, peak_memory
from timer import Contender

from jaxbf16 import Recipe, accumulate_gradients, autocast, matmul, monitor

BLOCKS, MICROBATCHES = 4, 8

Model = Callable[[Any, jax.Array], jax.Array]  # Of parameters and x.

WAYS: dict[str, Model] = {
    "bf16": llama.by_hand_in_bf16,
    "FP8": llama.in_fp8(Recipe()),
    'wgrad="tile"': llama.in_fp8(Recipe(wgrad="tile")),
}


def both_passes(
    ways: dict[str, Model], params: Any, x: jax.Array, dy: jax.Array, flops: int
) -> Case:
    contenders = [
        jitted(name, functools.partial(forward_and_backward, fn), [(params, x, dy)], flops)
        for name, fn in ways.items()
    ]
    return Case(f"Llama block, {label(x.shape)}", "TFLOP/s", contenders, LONG_TURN)


def block(sizes: Sizes) -> Iterator[Case]:
    [params], x, dy, flops = llama.inputs(sizes)
    ways = WAYS | {"FP8 without swiglu": functools.partial(llama.block, linear=matmul)}
    yield both_passes(ways, params, x, dy, flops)


def block_with_bf16_weights(sizes: Sizes) -> Iterator[Case]:
    [params], x, dy, flops = llama.inputs(sizes)
    ways = WAYS | {"autocast": autocast(llama.by_hand_in_bf16, fp8=Recipe())}
    yield both_passes(ways, llama.to_bf16(params), x, dy, flops)


def microbatches(sizes: Sizes) -> Iterator[Case]:
    """The baseline casts its weights once, and XLA adds each bf16 gradient to a float32 total."""
    [params], x, dy, flops = llama.inputs(sizes)
    batch = [jnp.concatenate([jnp.roll(a, i, 1) for i in range(MICROBATCHES)]) for a in (x, dy)]

    def loss(block: Model, params: llama.Params, part: list[jax.Array]) -> jax.Array:
        return (block(params, part[0]) * part[1]).sum(dtype=jnp.float32)

    def in_bf16(params: llama.Params, batch: list[jax.Array]) -> Any:
        narrow = llama.to_bf16(params)

        def add(total: llama.Params, part: list[jax.Array]) -> Any:
            value, gradients = jax.value_and_grad(loss, 1)(llama.block, narrow, part)
            return optax.tree.add(total, optax.tree.cast(gradients, jnp.float32)), value

        parts = [a.reshape(MICROBATCHES, *x.shape) for a in batch]
        total, values = jax.lax.scan(add, optax.tree.zeros_like(params), parts)
        return values.mean(), optax.tree.scale(1 / MICROBATCHES, total)

    blocks = {name: block for name, block in WAYS.items() if name != "bf16"}
    blocks["autocast"] = autocast(llama.by_hand_in_bf16, fp8=Recipe())
    ways: dict[str, Callable[..., Any]] = {"bf16": in_bf16}
    for name, block in blocks.items():
        ways[name] = accumulate_gradients(functools.partial(loss, block), MICROBATCHES)
    work = MICROBATCHES * flops
    contenders = [jitted(name, fn, [(params, batch)], work) for name, fn in ways.items()]
    yield Case(f"{MICROBATCHES} x Llama block, {label(x.shape)}", "TFLOP/s", contenders, LONG_TURN)


def monitored(sizes: Sizes) -> Iterator[Case]:
    [params], x, dy, flops = llama.inputs(sizes)
    passes = functools.partial(forward_and_backward, WAYS["FP8"])
    ways: dict[str, Callable[..., Any]] = {"FP8": passes, "under monitor": monitor(passes)}
    contenders = [jitted(name, fn, [(params, x, dy)], flops) for name, fn in ways.items()]
    yield Case(f"Llama block, {label(x.shape)}", "TFLOP/s", contenders, LONG_TURN)


def training(
    models: dict[str, Model], params: Any, x: jax.Array, target: jax.Array, flops: int
) -> list[Contender]:
    """Both passes and AdamW. The contenders take turns to train one model."""
    optimizer = optax.adamw(1e-6)
    state = [params, optimizer.init(params)]

    def contender(name: str, model: Model) -> Contender:
        def loss(params: Any, x: jax.Array, target: jax.Array) -> jax.Array:
            y = model(params, x)
            return optax.squared_error(y.astype(jnp.float32), target.astype(jnp.float32)).mean()

        def update(params: Any, moments: Any, x: jax.Array, target: jax.Array) -> Any:
            value, gradients = jax.value_and_grad(loss)(params, x, target)
            updates, moments = optimizer.update(gradients, moments, params)
            return [optax.apply_updates(params, updates), moments], value

        shardings = jax.tree.map(lambda array: array.sharding, state), None
        program = jax.jit(update, donate_argnums=(0, 1), out_shardings=shardings)
        compiled = program.lower(*state, x, target).compile()

        def launch() -> jax.Array:
            state[:], value = compiled(*state, x, target)
            return value

        return Contender(name, launch, flops, memory=peak_memory(compiled))

    return [contender(name, model) for name, model in models.items()]


def unrolled(block: Model, params: list[llama.Params], x: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, own: block(own, x), params, x)


def step(sizes: Sizes) -> Iterator[Case]:
    models: dict[str, Model] = {name: functools.partial(unrolled, fn) for name, fn in WAYS.items()}
    contenders = training(models, *llama.inputs(sizes, BLOCKS))
    yield Case(f"{BLOCKS} Llama blocks with AdamW", "TFLOP/s", contenders, LONG_TURN)
