"""One Llama-3-8B block, with float32 parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from case import Sizes, normal
from jax import Array

import jaxbf16

HEAD_DIM = 128
QKV = ("query", "key", "value")

Params = dict[str, Array]


def shapes(width: int, hidden: int, keys: int | None = None) -> dict[str, tuple[int, ...]]:
    keys = keys or max(width // 4, HEAD_DIM)
    return {
        "attention_norm": (width,),
        "query": (width, width),
        "key": (width, keys),
        "value": (width, keys),
        "out": (width, width),
        "swiglu_norm": (width,),
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }


def random_params(width: int, hidden: int, seed: int = 0, keys: int | None = None) -> Params:
    named = shapes(width, hidden, keys).items()
    return {
        name: normal(seed * len(named) + i, shape).astype(jnp.float32) * shape[0] ** -0.5
        + (len(shape) == 1)
        for i, (name, shape) in enumerate(named)
    }


def inputs(sizes: Sizes, blocks: int = 1) -> tuple[list[Params], Array, Array, int]:
    """The blocks' parameters, x, dy, and the FLOPs of both passes without attention."""
    length, hidden, width = sizes(4096, 14336, 4096)
    width = max(width, HEAD_DIM)
    params = [random_params(width, hidden, seed) for seed in range(blocks)]
    x, dy = (normal(seed, (2, length, width)) for seed in (100, 101))
    return params, x, dy, 6 * 2 * length * sum(w.size for w in jax.tree.leaves(params))


def block(
    params: Params,
    x: Array,
    linear: Callable[[Array, Array], Array] = jnp.matmul,
    swiglu: Callable[..., Array] | None = None,
    attention: Callable[..., Array] | None = None,
) -> Array:
    """Computes in the dtype of its arguments, but for norms and attention."""
    normed = rms_norm(x, params["attention_norm"])
    mixed = (attention or attend)(*(linear(normed, params[name]) for name in QKV))
    x += linear(mixed, params["out"])
    normed = rms_norm(x, params["swiglu_norm"])
    if swiglu:
        return x + swiglu(normed, params["gate"], params["up"], params["down"])
    gate, up = linear(normed, params["gate"]), linear(normed, params["up"])
    return x + linear(jax.nn.silu(gate) * up, params["down"])


def in_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:-1], -1, HEAD_DIM)


def attend(query: Array, key: Array, value: Array) -> Array:
    # cuDNN's attention takes 16 bits only, so a float32 model casts around it too.
    q, k, v = (in_heads(x.astype(jnp.bfloat16)) for x in (query, key, value))
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
    return mixed.reshape(query.shape).astype(query.dtype)


def in_fp8(recipe: jaxbf16.Recipe) -> Callable[[Params, Array], Array]:
    linear, swiglu = (functools.partial(f, recipe=recipe) for f in (jaxbf16.matmul, jaxbf16.swiglu))
    return functools.partial(block, linear=linear, swiglu=swiglu)


def to_bf16(tree: Any) -> Any:
    """Casts all but the norms' gains."""
    return jax.tree.map(lambda a: a.astype(jnp.bfloat16) if a.ndim > 1 else a, tree)


def by_hand_in_bf16(params: Params, x: Array) -> Array:
    params, narrow = to_bf16((params, x))
    return block(params, narrow).astype(x.dtype)


def rms_norm(x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-6)
    return (wide * jnp.broadcast_to(gain, x.shape).astype(jnp.float32)).astype(x.dtype)
