"""The suites of ops that only move memory."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from case import COLUMN, ROW, TILE, Case, Sizes, jitted, label, normal
from corrected_adamw import corrected_adamw
from timer import Contender

import jaxbf16
from jaxbf16 import Quantized
from jaxbf16._ops.quantize import Quantize


def both_orientations(x: jax.Array) -> tuple[Quantized, Quantized]:
    """The pass that `matmul` makes over an activation."""
    rows, columns = Quantize("auto", jnp.dtype(jnp.float8_e4m3fn), True, ROW, COLUMN).apply(x)
    return rows, columns.mT


def quantize(sizes: Sizes) -> Iterator[Case]:
    x = normal(0, sizes(32768, 8192))
    ways: dict[str, Callable[[jax.Array], Any]] = {
        "copy": jnp.copy,
        "1x128": lambda x: jaxbf16.quantize(x, ROW),
        "128x1": lambda x: jaxbf16.quantize(x, COLUMN),
        "128x1, transposed": lambda x: jaxbf16.quantize(x, COLUMN).mT,
        "128x128": lambda x: jaxbf16.quantize(x, TILE),
        "128x128, transposed": lambda x: jaxbf16.quantize(x, TILE).mT,
        "both orientations": both_orientations,
    }

    def bytes_moved(fn: Callable[[jax.Array], Any]) -> int:
        return sum(y.size * y.dtype.itemsize for y in [x, *jax.tree.leaves(jax.eval_shape(fn, x))])

    contenders = [jitted(name, fn, [(x,)], bytes_moved(fn)) for name, fn in ways.items()]
    yield Case(label(x.shape), "TB/s", contenders)


def split(sizes: Sizes) -> Iterator[Case]:
    for name, width, nranks in [("half", 8192, 2), ("odd width", 8191, 2), ("eighth", 2048, 8)]:
        [rows], [width] = sizes(65536), sizes(width)
        sets, moved = [(normal(0, (rows, width * nranks)),)], 2 * 2 * rows * width
        sliced = functools.partial(jax.lax.slice_in_dim, start_index=width, limit_index=2 * width)
        contenders = [
            jitted("XLA slice", functools.partial(sliced, axis=1), sets, moved),
            jitted("split", functools.partial(jaxbf16.split, rank=1, nranks=nranks), sets, moved),
        ]
        yield Case(f"{name}: {label((rows, width * nranks))}", "TB/s", contenders)


def clipping(sizes: Sizes) -> Iterator[Case]:
    """8 float32, 8 bf16 and 8 f16 matrices, and a vector beside each: 1 GB."""
    tree = [
        normal(seed, shape).astype(dtype)
        for seed, dtype in enumerate([jnp.float32, jnp.bfloat16, jnp.float16] * 8)
        for shape in (sizes(4096, 4096), sizes(4096))
    ]
    tree = [leaf / 4096 for leaf in tree]  # Or Optax's f16 squares would overflow.
    moved = 3 * sum(leaf.nbytes for leaf in tree)  # Two reads and a write.
    ways = {"Optax": optax.clip_by_global_norm(1.0), "jaxbf16": jaxbf16.clip_by_global_norm(1.0)}
    contenders = [
        jitted(name, way.update, [(tree, way.init(tree))], moved) for name, way in ways.items()
    ]
    yield Case(f"{len(tree)} leaves", "TB/s", contenders)


def adamw(sizes: Sizes) -> Iterator[Case]:
    """A step on four of Llama-3-8B's largest matrices. The work is the bytes that it must move."""
    narrow = [normal(seed, sizes(4096, 14336)) for seed in range(4)]

    def contender(name: str, optimizer: optax.GradientTransformation, dtype: Any) -> Contender:
        params, gradients = ([0.02 * w.astype(dtype) for w in narrow] for _ in range(2))
        state = [params, jax.jit(optimizer.init)(params)]

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params: Any, moments: Any, gradients: Any) -> Any:
            updates, moments = optimizer.update(gradients, moments, params)
            params = optax.apply_updates(params, updates)
            return [params, moments], params[0][0, 0]

        compiled = step.lower(*state, gradients).compile()

        def launch() -> jax.Array:
            state[:], done = compiled(*state, gradients)
            return done

        return Contender(
            name, launch, sum(x.nbytes for x in jax.tree.leaves([state, state, gradients]))
        )

    contenders = [
        jitted("copy", jnp.copy, [(jnp.stack(narrow),)], 2 * sum(w.nbytes for w in narrow)),
        contender("Optax in float32", optax.adamw(1e-6), jnp.float32),
        contender("adamw", jaxbf16.adamw(1e-6), jnp.bfloat16),
        contender("a correction and 8-bit moments", corrected_adamw(1e-6), jnp.bfloat16),
    ]
    yield Case(f"4 x {label(narrow[0].shape)}", "TB/s", contenders)
