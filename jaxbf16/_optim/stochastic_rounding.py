"""Rounding float32 to bf16 without bias, by noise that costs a few integer operations an element.

The noise is a hash of a key and the element's position in the whole array. So it does not depend on
the sharding, and XLA computes it inside the kernel that uses it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

DROPPED_BITS = np.uint32(16)
KEPT, DROPPED = np.uint32(0xFFFF0000), np.uint32(0x0000FFFF)


def mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: a bijection of uint32, in which each bit depends on all others."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


def derived_keys(seed: ArrayLike, step: jax.Array, count: int) -> jax.Array:
    """`uint32[count]`. Unlike `jax.random`'s keys, these depend on no setting."""
    of_seed = mix(~jnp.asarray(seed).astype(jnp.uint32))
    return mix(mix(of_seed + step.astype(jnp.uint32)) + jnp.arange(count, dtype=jnp.uint32))


def noise(key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Two independent arrays of 16 random bits, as uint32."""
    position = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        position += lax.broadcast_in_dim(jnp.arange(size, dtype=jnp.uint32) * stride, shape, [axis])
    # If the key came first, XLA would add it to the rows' positions in a kernel of its own.
    bits = mix(position + key)
    return bits & DROPPED, bits >> DROPPED_BITS


def rounded(x: jax.Array, noise: jax.Array) -> jax.Array:
    """One of the two bf16 neighbours of each element, whose mean is x. It is given in float32."""
    chosen = ((x.view(jnp.uint32) + noise) & KEPT).view(jnp.float32)
    return jnp.where(jnp.isnan(x), x, chosen)  # The sum could carry out of a NaN's bits.
