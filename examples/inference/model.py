"""The Llama decoder on whole sequences, for training."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from inference.architecture import Architecture
from inference.layers import feed_forward, norm, project, queries_keys_values
from inference.weights import Layer, Params, is_stack


def forward(
    model: Architecture, params: Params, tokens: jax.Array, *, recompute: bool = False
) -> jax.Array:
    """The hidden states of `tokens[batch, length]`. With `recompute`, layers keep only inputs."""
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"

    def block(x: jax.Array, layer: Layer) -> jax.Array:
        positions = jnp.arange(tokens.shape[1])
        normed = norm(model, x, layer["input_layernorm.weight"])
        q, k, v = queries_keys_values(model, layer, normed)
        q, k = _rotate(model, q, positions), _rotate(model, k, positions)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        x += project(model, layer, "self_attn.o_proj", lax.collapse(mixed, -2))
        normed = norm(model, x, layer["post_attention_layernorm.weight"])
        return x + feed_forward(model, layer, normed)

    apply, x = jax.checkpoint(block) if recompute else block, params.embedding[tokens]
    for layer in params.layers:
        if is_stack(layer):
            x, _ = lax.scan(lambda x, own: (apply(x, own), None), x, layer)
        else:
            x = apply(x, layer)
    return norm(model, x, params.norm)


def _rotate(model: Architecture, x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions.astype(jnp.float32)[:, None, None] * jnp.array([[model.frequencies]])
    cos, sin = (lax.broadcast_to_rank(turn(angles), x.ndim) for turn in (jnp.cos, jnp.sin))
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)
