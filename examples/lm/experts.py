"""Sends each token to the two experts that its router ranks first."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

CHOSEN = 2


def mix_experts(
    x: Array, router: Array, experts: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """Gives the mixture, and a loss that is 1 when all experts get equally many tokens.

    `experts` takes rows that are sorted by expert, and how many each expert has.
    """
    tokens, count = x.reshape(-1, x.shape[-1]), router.shape[-1]
    logits = jnp.dot(tokens, router.astype(x.dtype)).astype(jnp.float32)
    top, chosen = jax.lax.top_k(logits, CHOSEN)
    order = jnp.argsort(chosen.ravel())
    inverse, sizes = jnp.argsort(order), jnp.bincount(chosen.ravel(), length=count)

    rows = _permute(jnp.repeat(tokens, CHOSEN, axis=0), order, inverse)
    results = _permute(experts(rows, sizes), inverse, order).reshape(len(tokens), CHOSEN, -1)
    mixed = jnp.sum(results.astype(jnp.float32) * jax.nn.softmax(top)[..., None], axis=1)
    shares = sizes.astype(jnp.float32) / len(order)
    imbalance = count * jnp.sum(shares * jax.nn.softmax(logits).mean(axis=0))
    return mixed.astype(x.dtype).reshape(x.shape), imbalance


@jax.custom_vjp
def _permute(x: Array, order: Array, inverse: Array) -> Array:
    """Its gradient is a gather too, which is much faster than the scatter that JAX would take."""
    return x[order]


_permute.defvjp(
    lambda x, order, inverse: (x[order], inverse), lambda inverse, dy: (dy[inverse], None, None)
)
