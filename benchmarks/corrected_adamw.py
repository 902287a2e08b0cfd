"""The other way to keep AdamW in 4 bytes of state, which `jaxbf16.adamw` is measured against.

A 16-bit correction makes each bf16 parameter an exact float32. The mean and the root of the mean
square have 8 bits each, in blocks that share a scale. Both round stochastically.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxbf16._optim.stochastic_rounding import noise, places, step_key

BLOCK = 64


class EightBits(NamedTuple):
    """Holds the square roots of the magnitudes, which gives small ones finer steps."""

    codes: Array
    scales: Array

    @classmethod
    def of(cls, x: Array, dither: Array, dtype: Any) -> "EightBits":
        blocks = x.reshape(-1, BLOCK if x.size % BLOCK == 0 else x.size)
        roots = jnp.sqrt(jnp.abs(blocks))
        scales = jnp.maximum(roots.max(1, keepdims=True) / jnp.iinfo(dtype).max, 1e-18)
        codes = jnp.floor(roots / scales + dither.reshape(blocks.shape).astype(float) / 2**16)
        # A step is divided by the unsigned moment, which therefore must not round to zero.
        least = (roots > 0) & (jnp.iinfo(dtype).min == 0)
        signed = jnp.copysign(codes.clip(least.astype(float), jnp.iinfo(dtype).max), blocks)
        return cls(signed.astype(dtype), scales)

    def decoded(self, shape: tuple[int, ...]) -> Array:
        roots = self.codes.astype(float) * self.scales
        return (roots * jnp.abs(roots)).reshape(shape)


def corrected_adamw(learning_rate: Any, **options: Any) -> optax.GradientTransformation:
    """For parameters that are all bf16."""
    inner = optax.adamw(learning_rate, **options)

    def stored(key: Array, masters: Any, state: Any) -> tuple[Any, Any]:
        """The bf16 parameters, and the state."""
        adam, *others = state
        leaves, rounded, kept = [*map(jax.tree.leaves, (masters, adam.mu, adam.nu))], [], []
        for place, master, mu, nu in zip(places(leaves[0]), *leaves, strict=True):
            rounded.append(jax.lax.reduce_precision(master, 8, 7))
            correction = (master.view(jnp.int32) - rounded[-1].view(jnp.int32)).clip(max=2**15 - 1)
            moments = map(
                EightBits.of, (mu, jnp.sqrt(nu)), noise(key, place, mu.shape), (jnp.int8, jnp.uint8)
            )
            kept.append((correction.astype(jnp.int16), *moments))
        return jax.tree.unflatten(jax.tree.structure(masters), rounded), (adam.count, kept, others)

    def init(params: Any) -> Any:
        masters = optax.tree.cast(params, jnp.float32)
        return stored(jnp.uint32(0), masters, inner.init(masters))[1]

    def update(gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
        (count, kept, others), old = state, optax.tree.cast(params, jnp.float32)
        wide = [
            (
                (p.view(jnp.int32) + jnp.where(p == 0, 0, c.astype(jnp.int32))).view(jnp.float32),
                mu.decoded(p.shape),
                root.decoded(p.shape) ** 2,
            )
            for p, (c, mu, root) in zip(jax.tree.leaves(old), kept, strict=True)
        ]
        masters, mu, nu = (
            jax.tree.unflatten(jax.tree.structure(old), own) for own in zip(*wide, strict=True)
        )
        before = optax.ScaleByAdamState(count, mu, nu), *others
        steps, after = inner.update(optax.tree.cast(gradients, jnp.float32), before, masters)
        new, state = stored(step_key(0, count), optax.apply_updates(masters, steps), after)
        return optax.tree.cast(optax.tree.sub(new, old), jnp.bfloat16), state

    return optax.GradientTransformation(init, update)
