"""Trains a small model with each way to keep AdamW's state, and compares the held-out losses.

The model first learns one half of Python's standard library, byte by byte. Then the float32 run's
model is tuned on the other half, at a rate at which most updates are too small for bf16. Norms and
products stay in float32, so that only the optimizer differs. This needs no GPU.
"""

import argparse
import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformer
from corrected_adamw import corrected_adamw
from jax import Array, lax
from tabulate import tabulate
from tqdm import tqdm
from transformer import Params

import jaxbf16

MODEL = transformer.Architecture(128, 384, 128, 256, layers=2, tied=False)
BATCH, LENGTH, HELD_OUT = 8, 64, 64
RATES = {"from scratch": 2e-3, "tuning": 2e-5}

Optimizer = Callable[..., optax.GradientTransformation]
WAYS: dict[str, Optimizer] = {
    "float32": optax.adamw,
    "float32, from rounded weights": optax.adamw,  # It shows what chance alone does.
    "bf16, rounded to the nearest": optax.adamw,
    "adamw": jaxbf16.adamw,
    "a correction and 8-bit moments": corrected_adamw,
}


def rounded(w: Array) -> Array:
    return lax.reduce_precision(w, 8, 7)


def linear(x: Array, w: Array) -> Array:
    return (lax.collapse(x, 0, -1).astype(jnp.float32) @ w).reshape(*x.shape[:-1], -1)


def swiglu(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return linear(jax.nn.silu(linear(x, gate)) * linear(x, up), down)


def cross_entropy(x: Array, w: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(linear(x, w), labels).mean()


loss = functools.partial(transformer.loss, parts=transformer.Parts(linear, swiglu, cross_entropy))


@functools.partial(jax.jit, static_argnums=(0, 1))
def trained(way: str, rate: float, params: Params, batches: Array) -> tuple[Params, Array]:
    """Also gives the loss on the last batches, which are held out."""
    steps = len(batches) - HELD_OUT
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 10, steps, rate / 10)
    is_matrix = jax.tree.map(lambda w: w.ndim > 1, params)
    by_kind = optax.partition({True: WAYS[way](schedule), False: optax.adamw(schedule)}, is_matrix)
    optimizer = optax.chain(jaxbf16.clip_by_global_norm(1), by_kind)
    if way != "float32":
        dtype = jnp.float32 if way.startswith("float32") else jnp.bfloat16
        params = jax.tree.map(lambda w: rounded(w).astype(dtype) if w.ndim > 1 else w, params)

    def step(carry: tuple[Params, optax.OptState], tokens: Array) -> tuple[Any, None]:
        params, state = carry
        gradients = jax.grad(loss)(optax.tree.cast(params, jnp.float32), tokens)
        updates, state = optimizer.update(optax.tree.cast_like(gradients, params), state, params)
        return (optax.apply_updates(params, updates), state), None

    (params, _), _ = lax.scan(step, (params, optimizer.init(params)), batches[:steps])
    params = optax.tree.cast(params, jnp.float32)
    return params, lax.map(functools.partial(loss, params), batches[steps:]).mean()


def sequences() -> np.ndarray:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    return text[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1).astype(np.int32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3, help="orders of the text")
    arguments = parser.parse_args()
    rows = sequences()
    losses = np.zeros((len(WAYS), len(RATES), arguments.seeds))
    for seed in tqdm(range(arguments.seeds), disable=None):
        params, rng = transformer.random_params(MODEL, False), np.random.default_rng(seed)
        for phase, (rate, half) in enumerate(
            zip(RATES.values(), np.array_split(rows, 2), strict=True)
        ):
            batches = rng.choice(half, (arguments.steps + HELD_OUT, BATCH), replace=False)
            results = [trained(way, rate, params, batches) for way in WAYS]
            losses[:, phase, seed] = [value for _, value in results]
            params = results[0][0]
    gaps = losses / losses[0] - 1
    table = [
        [way, *(", ".join(f"{gap:+.2%}" for gap in phase) for phase in own)]
        for way, own in zip(WAYS, gaps, strict=True)
    ]
    print(f"Held-out loss over float32's, which is {losses[0].round(4).tolist()}")
    print(tabulate(table[1:], ["parameters and moments", *RATES], "github"))


if __name__ == "__main__":
    main()
