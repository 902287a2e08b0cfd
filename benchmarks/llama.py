"""One Llama-3-8B block, with float32 parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

HEAD_DIM = 128

Params = dict[str, Array]


def shapes(width: int, hidden: int) -> dict[str, tuple[int, ...]]:
    keys = max(width // 4, HEAD_DIM)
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


def block(params: Params, x: Array) -> Array:
    """Computes in the dtype of its arguments, but for norms and attention."""
    normed = _rms_norm(x, params["attention_norm"])
    # cuDNN's attention takes 16 bits only, so a float32 model casts around it too.
    query, key, value = (
        (normed @ params[name]).astype(jnp.bfloat16).reshape(*x.shape[:-1], -1, HEAD_DIM)
        for name in ("query", "key", "value")
    )
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation=kernel)
    x += mixed.reshape(x.shape).astype(x.dtype) @ params["out"]
    normed = _rms_norm(x, params["swiglu_norm"])
    return x + (jax.nn.silu(normed @ params["gate"]) * (normed @ params["up"])) @ params["down"]


def by_hand_in_bf16(params: Params, x: Array) -> Array:
    params, narrow = jax.tree.map(
        lambda a: a.astype(jnp.bfloat16) if a.ndim > 1 else a, (params, x)
    )
    return block(params, narrow).astype(x.dtype)


def _rms_norm(x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-6)
    return (wide * jnp.broadcast_to(gain, x.shape)).astype(x.dtype)
