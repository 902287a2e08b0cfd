"""The router of a mixture of experts, and the experts themselves where they are not in FP8."""

import jax
import jax.numpy as jnp
from jax import lax

from inference.architecture import Mixture

TOKENS_AT_ONCE = 512  # This bounds memory, for each token may go through every expert.


def route(mixture: Mixture, x: jax.Array, router: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's experts and their weights, both `[..., chosen]`."""
    logits = jnp.matmul(x.astype(jnp.float32), router.mT, precision="highest")
    top, experts = _top_k(logits, mixture.chosen)
    if mixture.normalized:
        return experts, jax.nn.softmax(top)
    return experts, jnp.exp(top - jax.nn.logsumexp(logits, axis=-1, keepdims=True))


def _top_k(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` without its sort, whose stages wait for each other. This compares all at once."""
    index = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)
    own, other = x[..., :, None], x[..., None, :]
    is_ahead = (other > own) | ((other == own) & (index[..., None, :] < index[..., :, None]))
    is_kth = jax.nn.one_hot(is_ahead.sum(axis=-1), k, dtype=bool, axis=-2)
    top, indices = (jnp.where(is_kth, a[..., None, :], 0) for a in (x, index))
    # A NaN shares the first place. A sum of indices could be out of range, which `moe` would skip.
    return top.sum(axis=-1), indices.max(axis=-1)


def wide_moe(
    x: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """`jaxbf16.moe` in plain JAX. A few tokens read their own experts, and more go through all."""

    def swiglu(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down

    def of_token(arguments: tuple[jax.Array, ...]) -> jax.Array:
        x, chosen, weights = arguments
        if 2 * experts.size <= len(gate):
            copies = jnp.tile(x, (len(chosen), 1))
            results = jax.vmap(swiglu)(copies, gate[chosen], up[chosen], down[chosen])
        else:
            results = jax.vmap(swiglu, (None, 0, 0, 0))(x, gate, up, down)[chosen]
        return (weights[:, None] * results.astype(jnp.float32)).sum(axis=0).astype(x.dtype)

    flat = tuple(lax.collapse(a, 0, -1) for a in (x, experts, weights))
    return lax.map(of_token, flat, batch_size=TOKENS_AT_ONCE).reshape(x.shape)
