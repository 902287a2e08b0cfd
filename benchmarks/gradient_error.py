"""Shows how far a whole model's gradient is from the one that float32 products give.

Each model is measured at its random start, and again after it has trained in float32 on Python's
standard library, byte by byte. The head stays in bf16. This needs no GPU.
"""

import argparse
import functools
from collections.abc import Callable

import adamw_loss
import jax
import numpy as np
import optax
import transformer
from adamw_loss import BATCH, HELD_OUT, sequences
from tabulate import tabulate
from transformer import Architecture, Params

import jaxbf16

MODELS = [
    Architecture(128, 384, 128, 256, layers=2, tied=False),
    Architecture(128, 384, 128, 256, layers=8, tied=False),
    Architecture(256, 768, 256, 256, layers=4, tied=False),
]
LEARNING_RATE, MEASURED_BATCHES = 1e-3, 4


def in_fp8(recipe: jaxbf16.Recipe) -> Callable[[Params, jax.Array], jax.Array]:
    parts = transformer.our_parts(recipe)._replace(cross_entropy=jaxbf16.linear_cross_entropy)
    return functools.partial(transformer.loss, parts=parts)


WAYS = {
    "bf16": jaxbf16.autocast(transformer.loss),
    "FP8": in_fp8(jaxbf16.Recipe()),
    "FP8 forward only": in_fp8(jaxbf16.Recipe(dgrad="bf16", wgrad="bf16")),
}

gradients = {way: jax.jit(jax.grad(loss)) for way, loss in WAYS.items()}
exact_gradient = jax.jit(jax.grad(adamw_loss.loss))


def relative_error(gradient: Params, exact: Params) -> float:
    return float(optax.tree.norm(optax.tree.sub(gradient, exact)) / optax.tree.norm(exact))


def errors(params: Params, tokens: np.ndarray) -> list[float]:
    """That of all parameters together for each of `WAYS`, and that of FP8's worst parameter."""
    exact = exact_gradient(params, tokens)
    found = {way: gradient(params, tokens) for way, gradient in gradients.items()}
    worst = max(jax.tree.leaves(jax.tree.map(relative_error, found["FP8"], exact)))
    return [*(relative_error(gradient, exact) for gradient in found.values()), worst]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    batches = np.random.default_rng(0).choice(sequences(), (steps + HELD_OUT, BATCH), replace=False)
    table = []
    for model in MODELS:
        start = transformer.random_params(model, False)
        trained, _ = adamw_loss.trained("float32", LEARNING_RATE, start, batches)
        for done, params in ((0, start), (steps, trained)):
            means = np.mean([errors(params, tokens) for tokens in batches[-MEASURED_BATCHES:]], 0)
            table.append([model.width, model.layers, done, *(f"{mean:.1%}" for mean in means)])
    print(tabulate(table, ["width", "layers", "steps", *WAYS, "FP8's worst"], "github"))


if __name__ == "__main__":
    main()
