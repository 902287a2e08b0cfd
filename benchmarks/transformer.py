"""Two whole language models, written as users write them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama
import optax
from case import Sizes, normal
from jax import Array, lax

import jaxbf16

BATCH, LENGTH = 2, 4096

Params = dict[str, Any]


class Architecture(NamedTuple):
    width: int
    hidden: int
    keys: int  # The width of all key heads together.
    vocabulary: int
    layers: int
    tied: bool

    def shrunk(self, sizes: Sizes) -> "Architecture":
        axes = (max(size, llama.HEAD_DIM) for size in sizes(*self[:4]))
        return Architecture._make([*axes, max(*sizes(self.layers), 2), self.tied])


ARCHITECTURES = {
    "Small": Architecture(2048, 6144, 1024, 151_936, layers=28, tied=True),  # Qwen3-1.7B.
    "Wide": Architecture(4096, 14336, 1024, 128_256, layers=8, tied=False),  # Llama-3-8B, cut.
}


class Parts(NamedTuple):
    """What a model is built from: `PLAIN` JAX, or `OURS`."""

    linear: Callable[[Array, Array], Array]
    swiglu: Callable[..., Array]
    cross_entropy: Callable[[Array, Array, Array], Array]


def linear(x: Array, w: Array) -> Array:
    return x @ w.astype(x.dtype)


def swiglu(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return linear(jax.nn.silu(linear(x, gate)) * linear(x, up), down)


def cross_entropy(x: Array, w: Array, labels: Array) -> Array:
    logits = linear(x, w).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def our_parts(recipe: jaxbf16.Recipe) -> Parts:
    layers: list[Any] = [jaxbf16.matmul, jaxbf16.swiglu, jaxbf16.linear_cross_entropy]
    return Parts._make(functools.partial(layer, recipe=recipe) for layer in layers)


PLAIN = Parts(linear, swiglu, cross_entropy)
OURS = our_parts(jaxbf16.Recipe())


@functools.partial(jax.jit, static_argnums=(0, 1))
def random_params(model: Architecture, scanned: bool) -> Params:
    shapes = llama.shapes(model.width, model.hidden, model.keys)

    def random(seed: Any, shape: tuple[int, ...]) -> Array:
        return jnp.ones(shape) if len(shape) == 1 else 0.02 * normal(seed, shape).astype(float)

    def block(layer: Array) -> Params:
        named = enumerate(shapes.items())
        return {name: random(layer * len(shapes) + i, shape) for i, (name, shape) in named}

    stack = lax.map(block, jnp.arange(1, model.layers + 1))
    layers = [{name: w[i] for name, w in stack.items()} for i in range(model.layers)]
    tables = ["embedding"] if model.tied else ["embedding", "head"]
    return {
        "blocks": stack if scanned else layers,
        "norm": jnp.ones(model.width),
        **{name: random(i, (model.vocabulary, model.width)) for i, name in enumerate(tables)},
    }


def rms_norm(x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
    return (wide * gain[None, None].astype(jnp.float32)).astype(x.dtype)


def rotated(x: Array) -> Array:
    half = llama.HEAD_DIM // 2
    angles = jnp.outer(jnp.arange(x.shape[1], dtype=float), 1e6 ** -jnp.linspace(0, 1, half, False))
    cos, sin = jnp.cos(angles)[None, :, None], jnp.sin(angles)[None, :, None]
    a, b = jnp.split(llama.in_heads(x).astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
    return turned.astype(x.dtype).reshape(x.shape)


def block(parts: Parts, x: Array, w: Params) -> Array:
    normed = rms_norm(x, w["attention_norm"])
    query, key, value = (parts.linear(normed, w[name]) for name in llama.QKV)
    x += parts.linear(llama.attend(rotated(query), rotated(key), value), w["out"])
    return x + parts.swiglu(rms_norm(x, w["swiglu_norm"]), w["gate"], w["up"], w["down"])


def loss(params: Params, tokens: Array, parts: Parts = PLAIN, recomputes: bool = False) -> Array:
    """Activations are bf16. Blocks are scanned if their parameters are stacked."""
    apply: Callable[[Array, Params], Array] = functools.partial(block, parts)
    if recomputes:
        apply = jax.checkpoint(apply, prevent_cse=isinstance(params["blocks"], list))
    x = params["embedding"][tokens[:, :-1]].astype(jnp.bfloat16)
    if isinstance(params["blocks"], list):
        x = functools.reduce(apply, params["blocks"], x)
    else:
        x, _ = lax.scan(lambda x, w: (apply(x, w), None), x, params["blocks"])
    head = params["head" if "head" in params else "embedding"]
    return parts.cross_entropy(rms_norm(x, params["norm"]), head.mT, tokens[:, 1:])


# By the dtype of the parameters.
OPTIMIZERS = {
    "float32": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-6)),
    "bfloat16": optax.chain(jaxbf16.clip_by_global_norm(1.0), jaxbf16.adamw(1e-6)),
}


def optimizer_of(params: Params) -> optax.GradientTransformation:
    return OPTIMIZERS[params["norm"].dtype.name]


def step(loss: Callable[..., Array], params: Params, state: Any, tokens: Array) -> Any:
    value, gradients = jax.value_and_grad(loss)(params, tokens)
    updates, state = optimizer_of(params).update(gradients, state, params)
    return (optax.apply_updates(params, updates), state), value
