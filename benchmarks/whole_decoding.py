"""The suite that decodes whole language models, with the step of examples/generate.py."""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))

import jax
import jax.numpy as jnp
from case import LONG_TURN, Case, Sizes, jitted, normal, peak_memory
from inference import tasks
from inference.architecture import Architecture, read_architecture
from inference.decoding import Cache, empty_cache
from inference.weights import EXPERTS, Params, random_params, stacked
from timer import Contender

import jaxbf16

# As in each model's config.json.
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": {
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 8192,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
# The sequences in a batch, and the tokens that each has cached.
LOADS = {
    ("Llama-3-8B", "unrolled"): [(1, 1024), (32, 1024)],
    ("Llama-3-8B", "scanned"): [(1, 1024)],
    ("Qwen3-30B-A3B", "unrolled"): [(1, 1024), (1, 8192)],
}
# No size shrinks below these, so that every weight still has a whole block.
SMALLEST = {
    **dict.fromkeys(
        ["vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"], 128
    ),
    "num_hidden_layers": 2,
    "num_experts": 16,
}


def cases(sizes: Sizes) -> Iterator[Case]:
    """A token for each sequence, with FP8 weights and a bf16 head. The work is the bytes read."""
    copied = normal(0, sizes(32768, 8192))
    copy = jitted("copy", jnp.copy, [(copied,)], 2 * copied.nbytes)
    for (name, form), loads in LOADS.items():
        model = shrunk(CONFIGS[name], sizes)
        params = random_params(model, 0, fp8=True)
        params = stacked(params) if form == "scanned" else params
        for batch, whole in loads:
            [cached] = sizes(whole)
            contenders = [copy, *take_turns(model, params, batch, cached)]
            yield Case(f"{name}, {form}, {batch} x {cached}", "TB/s", contenders, LONG_TURN)


def shrunk(config: dict[str, Any], sizes: Sizes) -> Architecture:
    own = {key: max(*sizes(config[key]), least) for key, least in SMALLEST.items() if key in config}
    return read_architecture(config | own)


def ways(model: Architecture) -> dict[str, tasks.Step]:
    """Under `autocast`, the model sees its weights as arrays, and so takes its plain JAX path."""

    def step(model: Architecture, params: Params, state: tasks.State) -> tasks.State:
        after = tasks.step(model, 0.0, params, state)
        # Every step finds as many tokens cached.
        return after._replace(cache=after.cache._replace(lengths=state.cache.lengths))

    invariant = dataclasses.replace(model.recipe, batch_invariant=True)
    return {
        "our layers": functools.partial(step, model),
        "autocast": jaxbf16.autocast(functools.partial(step, model), fp8=model.recipe),
        "batch invariant": functools.partial(step, dataclasses.replace(model, recipe=invariant)),
    }


def take_turns(model: Architecture, params: Params, batch: int, cached: int) -> list[Contender]:
    """Contenders that share one cache."""
    like, tree = jax.tree.flatten(empty_cache(model, params, batch, cached + 1).layers)
    layers = jax.tree.unflatten(tree, [normal(seed, x.shape) for seed, x in enumerate(like)])
    cache = Cache(layers, jnp.full(batch, cached, jnp.int32))
    tokens = jax.random.randint(jax.random.key(0), (batch,), 0, model.vocabulary)
    state = [tasks.State(tokens, cache, jax.random.split(jax.random.key(0), batch))]
    work, runs = bytes_read(model, params, batch, cached), tasks.steps_per_launch()

    def contender(name: str, step: tasks.Step) -> Contender:
        compiled = tasks.compile_steps(step, runs, params, state[0])

        def launch() -> jax.Array:
            state[0], decoded = compiled(params, state[0])
            return decoded

        return Contender(name, launch, work, runs, memory=peak_memory(compiled))

    steps = ways(model)
    with ThreadPoolExecutor() as pool:  # An unrolled model takes long to compile.
        return list(pool.map(contender, steps, steps.values()))


def bytes_read(model: Architecture, params: Params, batch: int, cached: int) -> float:
    """The cache, the head and the layers. Of the experts, it counts those of one token."""

    def size(tree: Any) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    chosen = model.mixture.chosen / model.mixture.experts if model.mixture else 0
    layers = sum(
        size(w) * (chosen if name.startswith(EXPERTS) else 1)
        for layer in params.layers
        for name, w in layer.items()
    )
    of_token = 2 * model.layers * model.kv_heads * model.head_dim * params.embedding.dtype.itemsize
    return layers + size((params.norm, params.head)) + batch * cached * of_token
