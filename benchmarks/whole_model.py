"""The suites of whole language models, and of their head alone."""

import functools
import importlib.util
import itertools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import transformer
from case import LONG_TURN, Case, Rival, Sizes, jitted, label, normal, peak_memory
from timer import Contender, Timing
from transformer import ARCHITECTURES, BATCH, LENGTH, OURS, Architecture

import jaxbf16

TURN, TORCHAO_SECONDS = 0.75, 2.5  # A step takes a fifth of a second.

in_fp8 = functools.partial(jaxbf16.autocast, fp8=jaxbf16.Recipe())
with_our_layers = functools.partial(transformer.loss, parts=OURS)

Ways = dict[str, Callable[..., jax.Array]]

WAYS: Ways = {
    "bf16": transformer.loss,
    "autocast": in_fp8(transformer.loss),
    "our layers": with_our_layers,
    "our layers under autocast": in_fp8(with_our_layers),
}


def whole_model(sizes: Sizes) -> Iterator[Case]:
    """Both passes, clipping and AdamW, with float32 parameters. The work is the tokens."""
    return cases(sizes, WAYS, ["unrolled", "scanned"], jnp.float32)


def with_adamw(sizes: Sizes) -> Iterator[Case]:
    """The same with bf16 parameters and `jaxbf16.adamw`. The rival's stay in float32."""
    ways = {name: WAYS[name] for name in ("autocast", "our layers")}
    tiled = transformer.our_parts(jaxbf16.Recipe(wgrad="tile"))
    ways['wgrad="tile"'] = functools.partial(transformer.loss, parts=tiled)
    return cases(sizes, ways, ["unrolled"], jnp.bfloat16)


def cases(sizes: Sizes, ways: Ways, forms: list[str], dtype: Any) -> Iterator[Case]:
    [length] = sizes(LENGTH)
    # JAX keeps the memory that it has once taken, so PyTorch goes first.
    rivals = {
        name: torchao(own) if sizes.shrink == 1 else None for name, own in ARCHITECTURES.items()
    }
    for (name, whole), form in itertools.product(ARCHITECTURES.items(), forms):
        model = whole.shrunk(sizes)
        state = [optax.tree.cast(transformer.random_params(model, form == "scanned"), dtype)]
        contenders = take_turns(model, ways, length, state)
        yield Case(f"{name}, {form}", "tokens/s", contenders, TURN, rival=rivals[name])
        state.clear()


def take_turns(model: Architecture, ways: Ways, length: int, state: list[Any]) -> list[Contender]:
    """Contenders that train the parameters in `state`, where they keep the optimizer's too."""
    state.append(jax.jit(transformer.optimizer_of(state[0]).init)(state[0]))
    tokens = jax.random.randint(jax.random.key(0), (BATCH, length + 1), 0, model.vocabulary)
    steps = [
        jax.jit(functools.partial(transformer.step, loss), donate_argnums=(0, 1)).lower(
            *state, tokens
        )
        for loss in ways.values()
    ]

    def contender(name: str, step: jax.stages.Lowered) -> Contender:
        compiled = step.compile()

        def launch() -> jax.Array:
            state[:], value = compiled(*state, tokens)
            return value

        work = BATCH * length * 1e12
        return Contender(name, launch, work, memory=peak_memory(compiled), fills_queue=True)

    with ThreadPoolExecutor() as pool:  # An unrolled model takes long to compile.
        return list(pool.map(contender, ways, steps))


@functools.cache
def torchao(model: Architecture) -> Rival | None:
    if importlib.util.find_spec("torchao") is None:
        return None
    script = Path(__file__).with_name("torchao_step.py")
    command = [sys.executable, *map(str, [script, TORCHAO_SECONDS, *map(int, model)])]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds, error, memory = json.loads(printed.splitlines()[-1])
    return Rival("torchao", Timing(seconds, error), memory)


def head(sizes: Sizes) -> Iterator[Case]:
    """The loss of Llama-3-8B's head and both gradients, with a bf16 weight."""
    ways: dict[str, Callable[..., jax.Array]] = {
        "plain bf16": transformer.cross_entropy,
        "bf16": jaxbf16.linear_cross_entropy,
        "FP8": OURS.cross_entropy,
    }
    for shape in (sizes(8192, 4096, 128_256), sizes(65_536, 4096, 128_256)):
        tokens, width, classes = shape
        x, w = normal(0, (tokens, width)), normal(1, (width, classes)) * 0.02
        labels = jax.random.randint(jax.random.key(0), (tokens,), 0, classes, jnp.int32)
        contenders = [
            jitted(name, jax.value_and_grad(fn, (0, 1)), [(x, w, labels)], 6 * tokens * w.size)
            for name, fn in ways.items()
        ]
        yield Case(label(shape), "TFLOP/s", contenders, LONG_TURN)
        ways.pop("plain bf16", None)  # It would need 50 GB for the longer batch.
