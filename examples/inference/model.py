"""The Llama decoder: on whole sequences for training, or on one with a cache of keys and values."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

import jaxbf16
from inference.architecture import Architecture
from inference.weights import Layer, Params, Tensor, is_stack

# Inputs have outliers, and a full scale keeps each block's largest value exact.
RECIPE = jaxbf16.Recipe(power_of_two=False)

T = TypeVar("T")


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


def forward(
    model: Architecture, params: Params, tokens: jax.Array, *, recompute: bool = False
) -> jax.Array:
    """The hidden states of `tokens[batch, length]`. With `recompute`, layers keep only inputs."""
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"

    def block(x: jax.Array, layer: Layer) -> jax.Array:
        q, k, v = _queries_keys_values(model, layer, x, jnp.arange(tokens.shape[1]))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        return _after_attention(model, layer, x, mixed)

    x = _through_layers(
        jax.checkpoint(block) if recompute else block, params.embedding[tokens], params
    )
    return _norm(model, x, params.norm)


def decode(
    model: Architecture, params: Params, tokens: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The hidden states of `tokens`, which follow those in the cache, and the longer cache."""
    positions = cache.length + jnp.arange(len(tokens))
    mask = (jnp.arange(cache.keys.shape[1])[None] <= positions[:, None])[None, None]

    def block(carry: tuple[jax.Array, Cache, int], layer: Layer) -> tuple[jax.Array, Cache, int]:
        x, cache, depth = carry
        q, k, v = _queries_keys_values(model, layer, x, positions)
        corner = (depth, cache.length, 0, 0)
        keys = lax.dynamic_update_slice(cache.keys, k[None], corner)
        values = lax.dynamic_update_slice(cache.values, v[None], corner)
        with jax.numpy_dtype_promotion("standard"):  # JAX's attention fails under "strict"
            mixed = jax.nn.dot_product_attention(q, keys[depth], values[depth], mask=mask)
        return (
            _after_attention(model, layer, x, mixed),
            Cache(keys, values, cache.length),
            depth + 1,
        )

    x, cache, _ = _through_layers(block, (params.embedding[tokens], cache, 0), params)
    return _norm(model, x, params.norm), cache._replace(length=cache.length + len(tokens))


def to_logits(params: Params, hidden: jax.Array) -> jax.Array:
    head = params.embedding if params.head is None else params.head
    if isinstance(head, jaxbf16.Quantized):
        return linear(hidden, head).astype(jnp.float32)
    return jnp.matmul(hidden, head.mT, preferred_element_type=jnp.float32)


def _through_layers(block: Callable[[T, Layer], T], carry: T, params: Params) -> T:
    for layer in params.layers:
        if is_stack(layer):
            carry, _ = lax.scan(lambda carry, own: (block(carry, own), None), carry, layer)
        else:
            carry = block(carry, layer)
    return carry


def _project(layer: Layer, module: str, x: jax.Array) -> jax.Array:
    y = linear(x, layer[f"{module}.weight"])
    if f"{module}.lora_A" in layer:
        y += x @ layer[f"{module}.lora_A"].mT @ layer[f"{module}.lora_B"].mT
    if f"{module}.bias" in layer:
        y += jnp.broadcast_to(layer[f"{module}.bias"], y.shape)
    return y


def _norm(model: Architecture, x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + model.epsilon)
    return wide.astype(x.dtype) * jnp.broadcast_to(gain, x.shape)


def _rotate(model: Architecture, x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions.astype(jnp.float32)[:, None, None] * jnp.array([[model.frequencies]])
    cos, sin = (lax.broadcast_to_rank(turn(angles), x.ndim) for turn in (jnp.cos, jnp.sin))
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def _queries_keys_values(
    model: Architecture, layer: Layer, x: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    normed, in_heads = (
        _norm(model, x, layer["input_layernorm.weight"]),
        (*x.shape[:-1], -1, model.head_dim),
    )
    q, k, v = (
        _project(layer, f"self_attn.{name}_proj", normed).reshape(in_heads) for name in "qkv"
    )
    if model.head_norms:
        q = _norm(model, q, layer["self_attn.q_norm.weight"])
        k = _norm(model, k, layer["self_attn.k_norm.weight"])
    return _rotate(model, q, positions), _rotate(model, k, positions), v


def _after_attention(
    model: Architecture, layer: Layer, x: jax.Array, mixed: jax.Array
) -> jax.Array:
    x += _project(layer, "self_attn.o_proj", lax.collapse(mixed, -2))
    normed = _norm(model, x, layer["post_attention_layernorm.weight"])
    gate, up = (_project(layer, f"mlp.{name}_proj", normed) for name in ("gate", "up"))
    return x + _project(layer, "mlp.down_proj", jax.nn.silu(gate) * up)
