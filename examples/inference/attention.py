"""Attention over a prompt, and over a cache of keys and values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# cuDNN's attention pays only if the batch has enough key heads in all to fill the GPU.
FEWEST_HEADS_FOR_CUDNN = 64


class Past(NamedTuple):
    """A layer's part of the cache. A stack of layers has one more leading axis."""

    keys: jax.Array  # [batch, kv_heads, capacity, head_dim]
    values: jax.Array


Depth = tuple[jax.Array, ...]  # A layer's index in its stack, or nothing if it is not in one.


def attend_to_prompt(
    q: jax.Array, k: jax.Array, v: jax.Array, past: Past, depth: Depth
) -> tuple[jax.Array, Past]:
    """Writes the start of the cache. Padding follows a prompt, so none of its tokens sees any."""
    kernel: Any = "cudnn" if _has_cudnn(q) and q.shape[1] > 1 else "xla"
    with jax.numpy_dtype_promotion("standard"):  # JAX's attention fails under "strict"
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
    return mixed, Past(_write(past.keys, depth, 0, k), _write(past.values, depth, 0, v))


def attend_to_past(
    lengths: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, past: Past, depth: Depth
) -> tuple[jax.Array, Past]:
    """For one token of each sequence, which is written after the `lengths` before it."""
    past = Past(_append(past.keys, depth, lengths, k), _append(past.values, depth, lengths, v))
    # Each key head is an entry of one batch, with its group of queries. That takes no transpose.
    keys, values = (lax.collapse(x[depth], 0, 2) for x in past)
    groups, seen = q.reshape(len(keys), -1, q.shape[-1]), jnp.repeat(lengths + 1, k.shape[2])
    # XLA would copy a layer out of its stack for cuDNN, but not for cuBLAS.
    if _has_cudnn(q) and len(keys) >= FEWEST_HEADS_FOR_CUDNN and not depth:
        mixed = jax.nn.dot_product_attention(
            groups[:, None],
            keys[:, :, None],
            values[:, :, None],
            key_value_seq_lengths=seen,
            implementation="cudnn",
        )
        return mixed.reshape(q.shape), past
    # A stack goes to cuBLAS, and XLA would pad each of its operands in a kernel of its own.
    padded = jnp.pad(groups, ((0, 0), (0, -groups.shape[1] % 8 if depth else 0), (0, 0)))
    scores = jnp.matmul(padded, keys.mT, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    is_seen = jnp.arange(keys.shape[1])[None, None] < seen[:, None, None]
    mixed = jax.nn.softmax(jnp.where(is_seen, scores, -jnp.inf)).astype(values.dtype) @ values
    return mixed[:, : groups.shape[1]].reshape(q.shape), past


def _has_cudnn(q: jax.Array) -> bool:
    """Its attention in bf16 needs an NVIDIA GPU that is Ampere or newer."""
    device = jax.devices()[0]
    fits = q.dtype == jnp.bfloat16 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 128
    return fits and "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8


def _write(cache: jax.Array, depth: Depth, start: int | jax.Array, new: jax.Array) -> jax.Array:
    """Puts `new[batch, length, kv_heads, head_dim]` at one position of every sequence."""
    new = lax.broadcast_to_rank(new.swapaxes(1, 2), cache.ndim)
    return lax.dynamic_update_slice(cache, new, (*depth, 0, 0, start, 0))


def _append(cache: jax.Array, depth: Depth, lengths: jax.Array, new: jax.Array) -> jax.Array:
    if len(new) == 1:
        return _write(cache, depth, lengths[0], new)
    # With an index for every leading axis, XLA scatters in place and transposes nothing.
    sequences, heads = jnp.indices(new.shape[::2], sparse=True)
    places = cache.at[*depth, sequences, heads, lengths[:, None]]
    return places.set(new[:, 0], mode="promise_in_bounds", unique_indices=True)
