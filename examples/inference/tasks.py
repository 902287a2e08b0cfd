"""Generating tokens, and scoring them."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp

from inference.architecture import Architecture
from inference.model import Cache, decode, empty_cache, to_logits
from inference.weights import Params


def generate(
    model: Architecture,
    params: Params,
    prompt: Sequence[int],
    count: int,
    *,
    stop: Collection[int] = (),
    temperature: float = 0.0,
    seed: int = 0,
) -> Iterator[int]:
    """Up to `count` tokens. One program reads the prompt, and another serves every later step."""
    cache = empty_cache(model, params, len(prompt) + count)
    tokens, key = jnp.array(prompt, jnp.int32), jax.random.key(seed)
    for _ in range(count):
        tokens, cache = _step(model, temperature, params, tokens, cache, key)
        if (token := tokens.item()) in stop:
            return
        yield token


def perplexity(model: Architecture, params: Params, tokens: Sequence[int], context: int) -> float:
    """Predicts each token but the first once, in windows of `context` that start afresh."""
    starts = range(0, len(tokens) - 1, context)
    windows = (jnp.array(tokens[start : start + context + 1], jnp.int32) for start in starts)
    return math.exp(sum(float(_surprise(model, params, w)) for w in windows) / (len(tokens) - 1))


@functools.partial(jax.jit, static_argnames=("model", "temperature"), donate_argnames="cache")
def _step(
    model: Architecture,
    temperature: float,
    params: Params,
    tokens: jax.Array,
    cache: Cache,
    key: jax.Array,
) -> tuple[jax.Array, Cache]:
    hidden, cache = decode(model, params, tokens, cache)
    logits = to_logits(params, hidden[-1:])
    if temperature == 0:
        return logits.argmax(axis=-1), cache
    key = jax.random.fold_in(key, cache.length)
    return jax.random.categorical(key, logits / temperature), cache


@functools.partial(jax.jit, static_argnames="model")
def _surprise(model: Architecture, params: Params, window: jax.Array) -> jax.Array:
    hidden, _ = decode(model, params, window[:-1], empty_cache(model, params, len(window) - 1))
    log_probabilities = jax.nn.log_softmax(to_logits(params, hidden))
    return -jnp.take_along_axis(log_probabilities, window[1:, None], axis=-1).sum()
