"""The Llama decoder on one sequence, with a cache of keys and values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxbf16
from inference.architecture import Architecture
from inference.weights import Layer, Params, Tensor

# Inputs have outliers, and a full scale keeps each block's largest value exact.
RECIPE = jaxbf16.Recipe(power_of_two=False)


class Cache(NamedTuple):
    keys: jax.Array  # [layers, capacity, kv_heads, head_dim]
    values: jax.Array
    length: jax.Array


def empty_cache(model: Architecture, params: Params, capacity: int) -> Cache:
    model.check_length(capacity)
    shape, dtype = (model.layers, capacity, model.kv_heads, model.head_dim), params.embedding.dtype
    return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.int32(0))


def linear(x: jax.Array, w: Tensor) -> jax.Array:
    """The one place where FP8 and bf16 differ. Both store `w` as [out, in]."""
    return jaxbf16.matmul(x, w.mT, recipe=RECIPE) if isinstance(w, jaxbf16.Quantized) else x @ w.mT


def decode(
    model: Architecture, params: Params, tokens: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The hidden states of `tokens`, which follow those in the cache, and the longer cache."""

    def block(
        carry: tuple[jax.Array, Cache, int], layer: Layer
    ) -> tuple[tuple[jax.Array, Cache, int], None]:
        x, cache, depth = carry
        normed = _norm(model, x, layer["input_layernorm.weight"])
        attended, cache = _attend(model, layer, normed, cache, depth)
        x += attended
        normed = _norm(model, x, layer["post_attention_layernorm.weight"])
        gate, up = (_project(layer, f"mlp.{name}_proj", normed) for name in ("gate", "up"))
        x += _project(layer, "mlp.down_proj", jax.nn.silu(gate) * up)
        return (x, cache, depth + 1), None

    carry = params.embedding[tokens], cache, 0
    for stack in params.stacks:
        carry, _ = lax.scan(block, carry, stack)
    x, cache, _ = carry
    return _norm(model, x, params.norm), cache._replace(length=cache.length + len(tokens))


def to_logits(params: Params, hidden: jax.Array) -> jax.Array:
    head = params.embedding if params.head is None else params.head
    if isinstance(head, jaxbf16.Quantized):
        return linear(hidden, head).astype(jnp.float32)
    return jnp.matmul(hidden, head.mT, preferred_element_type=jnp.float32)


def _project(layer: Layer, module: str, x: jax.Array) -> jax.Array:
    y, bias = linear(x, layer[f"{module}.weight"]), layer.get(f"{module}.bias")
    return y if bias is None else y + bias[None]


def _norm(model: Architecture, x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + model.epsilon)
    return wide.astype(x.dtype) * jnp.broadcast_to(gain, x.shape)


def _rotate(model: Architecture, x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions.astype(jnp.float32)[:, None, None] * jnp.array([[model.frequencies]])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def _attend(
    model: Architecture, layer: Layer, x: jax.Array, cache: Cache, depth: int
) -> tuple[jax.Array, Cache]:
    positions = cache.length + jnp.arange(len(x))
    q, k, v = (
        _project(layer, f"self_attn.{name}_proj", x).reshape(len(x), -1, model.head_dim)
        for name in "qkv"
    )
    if model.head_norms:
        q = _norm(model, q, layer["self_attn.q_norm.weight"])
        k = _norm(model, k, layer["self_attn.k_norm.weight"])
    q, k = _rotate(model, q, positions), _rotate(model, k, positions)
    corner = (depth, cache.length, 0, 0)
    keys = lax.dynamic_update_slice(cache.keys, k[None], corner)
    values = lax.dynamic_update_slice(cache.values, v[None], corner)
    mask = jnp.arange(keys.shape[1])[None] <= positions[:, None]
    with jax.numpy_dtype_promotion("standard"):  # JAX's attention fails under "strict"
        mixed = jax.nn.dot_product_attention(q, keys[depth], values[depth], mask=mask[None, None])
    output = _project(layer, "self_attn.o_proj", mixed.reshape(len(x), -1))
    return output, Cache(keys, values, cache.length)
