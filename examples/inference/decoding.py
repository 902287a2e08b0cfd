"""The Llama decoder on a batch of sequences, with a cache of keys and values.

On a GPU, even the smallest kernel adds microseconds to a token, so a block has as few as it can.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from inference.architecture import Architecture
from inference.attention import Depth, Past, attend_to_past, attend_to_prompt
from inference.layers import feed_forward, norm, project, queries_keys_values
from inference.weights import Layer, Params, is_stack


class Cache(NamedTuple):
    layers: list[Past]  # One for each of `Params.layers`.
    lengths: jax.Array  # [batch]


def empty_cache(model: Architecture, params: Params, batch: int, capacity: int) -> Cache:
    # XLA splits a long sum over the values into aligned parts, and would pad a copy to fit them.
    multiple = max(64, 2 ** (capacity // 32).bit_length())
    shape = (batch, model.kv_heads, capacity + -capacity % multiple, model.head_dim)

    def zeros(layer: Layer) -> jax.Array:
        stack = layer["input_layernorm.weight"].shape[:-1]
        return jnp.zeros((*stack, *shape), params.embedding.dtype)

    layers = [Past(zeros(layer), zeros(layer)) for layer in params.layers]
    return Cache(layers, jnp.zeros(batch, jnp.int32))


def prefill(
    model: Architecture, params: Params, tokens: jax.Array, lengths: jax.Array, capacity: int
) -> tuple[jax.Array, Cache]:
    """The hidden states of `tokens[batch, length]`, and a cache of each row's first `lengths`."""
    empty = empty_cache(model, params, len(tokens), capacity)
    positions = jnp.arange(tokens.shape[1])[None]
    hidden, layers = _run(model, params, tokens, positions, attend_to_prompt, empty.layers)
    return hidden, Cache(layers, lengths)


def decode(
    model: Architecture, params: Params, tokens: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The hidden states of `tokens[batch]`, which follow those cached, and the longer cache."""
    attend, positions = functools.partial(attend_to_past, cache.lengths), cache.lengths[:, None]
    hidden, layers = _run(model, params, tokens[:, None], positions, attend, cache.layers)
    return hidden[:, 0], Cache(layers, cache.lengths + 1)


def _run(
    model: Architecture,
    params: Params,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Callable[..., tuple[jax.Array, Past]],
    pasts: list[Past],
) -> tuple[jax.Array, list[Past]]:
    rotate = _rotation(model, positions)

    def block(layer: Layer, depth: Depth, x: jax.Array, past: Past) -> tuple[jax.Array, Past]:
        normed = _fused_norm(model, x, layer["input_layernorm.weight"])
        q, k, v = queries_keys_values(model, layer, normed)
        mixed, past = attend(rotate(q), rotate(k), v, past, depth)
        x += project(model, layer, "self_attn.o_proj", lax.collapse(mixed, -2))
        normed = _fused_norm(model, x, layer["post_attention_layernorm.weight"])
        return x + feed_forward(model, layer, normed), past

    def block_of(stack: Layer, i: jax.Array, carry: Any) -> tuple[jax.Array, Past]:
        return block(jax.tree.map(lambda w: w[i], stack), (i,), *carry)

    x, written = params.embedding[tokens], []
    for layer, past in zip(params.layers, pasts, strict=True):
        if is_stack(layer):
            # As a scan's input and output, the cache would be copied. Carried, it stays in place.
            body = functools.partial(block_of, layer)
            x, past = lax.fori_loop(0, len(past.keys), body, (x, past))
        else:
            x, past = block(layer, (), x, past)
        written.append(past)
    return _fused_norm(model, x, params.norm), written


def _fused_norm(model: Architecture, x: jax.Array, gain: jax.Array) -> jax.Array:
    """XLA makes one kernel of a norm and the sum before it, but only for several rows."""
    if x.size > model.width:
        return norm(model, x, gain)
    rows = jnp.where(jnp.arange(2)[:, None, None] == 0, x, 0)
    # The barrier keeps the slice in that kernel, and out of the GEMMs that follow.
    return lax.optimization_barrier(norm(model, rows, gain)[:1])


def _rotation(model: Architecture, positions: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Rotates any `[batch, length, heads, head_dim]` for `positions[batch, length]`."""
    angles = jnp.tensordot(positions.astype(jnp.float32), jnp.array(model.frequencies), 0)
    angles = jnp.stack([-angles, angles], axis=2)[:, :, None]
    # Without the barrier, XLA computes these again in every layer.
    cos, sin = lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))

    def rotate(x: jax.Array) -> jax.Array:
        halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
        return (halves * cos + jnp.flip(halves, -2) * sin).astype(x.dtype).reshape(x.shape)

    return rotate
