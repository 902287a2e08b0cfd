"""Generating tokens, and scoring them."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from inference.architecture import Architecture
from inference.decoding import Cache, decode, prefill
from inference.layers import to_logits
from inference.weights import Params, is_stack

# Small kernels that do not depend on each other then run side by side.
CONCURRENT: dict[str, Any] = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
# cuBLAS reads a layer's cache inside its stack. For a GEMM of its own, XLA would copy that out.
ONLY_CUBLAS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}


class State(NamedTuple):
    tokens: jax.Array  # [batch]. They are the newest, and are not in the cache yet.
    cache: Cache
    keys: jax.Array  # [batch], for sampling.


Step = Callable[[Params, State], State]


def generate(
    model: Architecture,
    params: Params,
    prompts: Sequence[Sequence[int]],
    count: int,
    *,
    stop: Collection[int] = (),
    temperature: float = 0.0,
    seed: int = 0,
) -> Iterator[dict[int, int]]:
    """Up to `count` times, the next token of each sequence that has not stopped, by its number.

    Sequence i is sampled as it would be alone, with `seed + i`. All compiling is done before the
    first tokens come.
    """
    if not prompts or not all(prompts):
        raise ValueError("there must be a prompt, and each must have a token")
    model.check_length(max(map(len, prompts)) + count)
    running = list(range(len(prompts)))
    for new in itertools.islice(_stream(model, params, prompts, count, temperature, seed), count):
        if not (running := [i for i in running if new[i] not in stop]):
            return
        yield {i: new[i] for i in running}


def perplexity(model: Architecture, params: Params, tokens: Sequence[int], context: int) -> float:
    """Predicts each token but the first once, in windows of `context` that start afresh."""
    starts = range(0, len(tokens) - 1, context)
    windows = (jnp.array(tokens[start : start + context + 1], jnp.int32) for start in starts)
    return math.exp(sum(float(_surprise(model, params, w)) for w in windows) / (len(tokens) - 1))


def step(model: Architecture, temperature: float, params: Params, state: State) -> State:
    hidden, cache = decode(model, params, state.tokens, state.cache)
    return _sample(temperature, to_logits(model, params, hidden), cache, state.keys)


def steps_per_launch() -> int:
    """The host takes longer to pass a model's arrays than a GPU takes for one step."""
    return 1 if jax.default_backend() == "cpu" else 8


def compile_steps(fn: Step, count: int, params: Params, state: State) -> Any:
    """A launch of `count` steps, which gives the last state and `tokens[count, batch]`."""

    def steps(params: Params, state: State) -> tuple[State, jax.Array]:
        def one(before: State, _: None) -> tuple[State, jax.Array]:
            after = fn(params, before)
            return after, after.tokens

        return lax.scan(one, state, length=count)

    options = CONCURRENT | (ONLY_CUBLAS if any(map(is_stack, params.layers)) else {})
    # The state is donated, so the cache grows in place and a CUDA graph keeps its addresses.
    return jax.jit(steps, donate_argnums=1).lower(params, state).compile(options)


def _stream(
    model: Architecture,
    params: Params,
    prompts: Sequence[Sequence[int]],
    count: int,
    temperature: float,
    seed: int,
) -> Iterator[list[int]]:
    """The tokens of `count` steps, and of a few more if the last launch has room for them."""
    lengths = np.array(list(map(len, prompts)), np.int32)
    padded = np.array([np.pad(own, (0, lengths.max() - len(own))) for own in prompts], np.int32)
    keys = jnp.stack([jax.random.key(seed + i) for i in range(len(prompts))])
    together = steps_per_launch()
    launches = math.ceil((count - 1) / together)
    capacity = padded.shape[1] + launches * together
    state = _start(model, temperature, capacity, params, padded, lengths, keys)
    first = state.tokens.copy()
    if launches:
        one_step = functools.partial(step, model, temperature)
        advance = compile_steps(one_step, together, params, state)
        # A first run loads the kernels. The real steps then write over what it has cached.
        state, _ = jax.block_until_ready(advance(params, state))
        cache = state.cache._replace(lengths=jnp.array(lengths))
        state = State(first.copy(), cache, state.keys)
    yield first.tolist()
    earlier = np.empty((0, len(prompts)), np.int32)
    for _ in range(launches):
        state, tokens = advance(params, state)
        yield from earlier.tolist()  # The device has the next launch to run meanwhile.
        earlier = tokens
    yield from earlier.tolist()


@functools.partial(jax.jit, static_argnames=("model", "temperature", "capacity"))
def _start(
    model: Architecture,
    temperature: float,
    capacity: int,
    params: Params,
    prompts: jax.Array,
    lengths: jax.Array,
    keys: jax.Array,
) -> State:
    hidden, cache = prefill(model, params, prompts, lengths, capacity)
    last = hidden[jnp.arange(len(prompts)), lengths - 1]
    return _sample(temperature, to_logits(model, params, last), cache, keys)


def _sample(temperature: float, logits: jax.Array, cache: Cache, keys: jax.Array) -> State:
    if temperature == 0:
        return State(logits.argmax(axis=-1), cache, keys)
    own = jax.vmap(jax.random.fold_in)(keys, cache.lengths)
    return State(jax.vmap(jax.random.categorical)(own, logits / temperature), cache, keys)


@functools.partial(jax.jit, static_argnames="model")
def _surprise(model: Architecture, params: Params, window: jax.Array) -> jax.Array:
    length = len(window) - 1
    hidden, _ = prefill(model, params, window[None, :-1], jnp.array([length]), length)
    log_probabilities = jax.nn.log_softmax(to_logits(model, params, hidden[0]))
    return -jnp.take_along_axis(log_probabilities, window[1:, None], axis=-1).sum()
