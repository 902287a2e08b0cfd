"""Rounding float32 to bf16 without bias, by noise that costs a few integer operations an element.

The noise is a hash of a key and the element's place among all the parameters. So it does not depend
on the sharding, and XLA computes it inside the kernel that uses it.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

DROPPED_BITS = np.uint32(16)
KEPT, DROPPED = np.uint32(0xFFFF0000), np.uint32(0x0000FFFF)
GOLDEN_RATIO = np.uint32(0x9E3779B9)


def mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: a bijection of uint32, in which each bit depends on all others."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


def step_key(seed: ArrayLike, step: jax.Array) -> jax.Array:
    """A uint32. Unlike `jax.random`'s keys, it depends on no setting."""
    key = mix(mix(~jnp.asarray(seed).astype(jnp.uint32)) + step.astype(jnp.uint32))
    # Without the barrier, each element's thread would derive the key again.
    return lax.optimization_barrier(key)


def places(leaves: Iterable[Any]) -> list[int]:
    """How many elements precede each leaf."""
    sizes = (getattr(leaf, "size", 0) for leaf in leaves)
    return [*itertools.accumulate(sizes, initial=0)][:-1]


def noise(key: jax.Array, place: int, shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """Three uncorrelated arrays of 16 random bits, as uint32.

    XLA merges the kernels of leaves that read one array, and they then run at half the speed. So
    the place enters at the first axis, and leaves share nothing but scalars and iotas.
    """
    rows, rest = divmod(place, max(math.prod(shape[1:]), 1))
    position = jnp.uint32(rows % 2**32)
    for axis, size in enumerate(shape):
        index = lax.broadcast_to_rank(jnp.arange(size, dtype=jnp.uint32), axis + 1)
        position = position[..., None] * np.uint32(size % 2**32 if axis else 1) + index
    bits = mix(position + np.uint32(rest % 2**32) + key)
    return bits >> DROPPED_BITS, bits & DROPPED, (bits * GOLDEN_RATIO) >> DROPPED_BITS


def rounded(x: jax.Array, noise: jax.Array) -> jax.Array:
    """One of the two bf16 neighbours of each element, whose mean is x. It is given in float32."""
    chosen = ((x.view(jnp.uint32) + noise) & KEPT).view(jnp.float32)
    return jnp.where(jnp.isnan(x), x, chosen)  # The sum could carry out of a NaN's bits.
