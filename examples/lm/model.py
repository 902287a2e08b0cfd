"""A Llama-style transformer over bytes: float32 parameters, bf16 activations.

It runs under `jax.set_mesh`, on a mesh from `lm.mesh`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxbf16
from lm.experts import bf16_moe, route
from lm.sharding import fuse_columns, shard_features, shard_tokens, shard_weights, split_columns

Params = dict[str, Any]
Linear = Callable[[Array, Array], Array]
"""Multiplies bf16 `x[..., K]` by `w[K, N]`, and returns bf16."""


class Layers(NamedTuple):
    """How the blocks multiply. `swiglu` and `moe` take the arguments of jaxbf16's.

    Attributes:
        prepare: What is applied to each of the blocks' weights once, before all the microbatches.
        head: The recipe of the head, which is in bf16 without one.
    """

    linear: Linear
    swiglu: Callable[..., Array]
    moe: Callable[..., Array]
    prepare: Callable[[Array], Array] = jnp.asarray
    head: jaxbf16.Recipe | None = None


VOCABULARY = 256
FP8_BLOCK = 128
_FEWEST_CHOSEN, _MOST_CHOSEN = 2, 8
_EXPERTS_PER_CHOSEN = 8
_ROTARY_BASE = 10_000.0
_NORM_EPSILON = 1e-6
_IMBALANCE_WEIGHT = 0.01


@dataclasses.dataclass(frozen=True)
class Model:
    width: int
    layers: int
    head_dim: int
    attention: Literal["xla", "cudnn"] = "xla"
    experts: int = 0  # With none, each block has one SwiGLU.
    tensor_shards: int = 1

    def __post_init__(self) -> None:
        if self.width % self.head_dim:
            raise ValueError(
                f"--width must be a multiple of the head size, {self.head_dim} on this device, "
                f"but is {self.width}"
            )
        if self.experts and self.experts < _FEWEST_CHOSEN:
            raise ValueError(f"--experts must be {_FEWEST_CHOSEN} or more, but is {self.experts}")

    @property
    def chosen(self) -> int:
        """How many of the experts a token takes."""
        return min(max(self.experts // _EXPERTS_PER_CHOSEN, _FEWEST_CHOSEN), _MOST_CHOSEN)

    @property
    def hidden(self) -> int:
        """The width of the SwiGLU, or of an expert. The chosen add up to about one SwiGLU."""
        dense = hidden_width(self.width)
        if not self.experts:
            return dense
        # Each tensor shard gets whole FP8 blocks, unless the model is too narrow for that.
        blocks = FP8_BLOCK * self.tensor_shards
        multiple = blocks if dense >= blocks else self.tensor_shards
        # A tie is rounded down, so that the CPU's preset gets 128 units and not 256.
        return max(1, math.ceil(dense / self.chosen / multiple - 0.5)) * multiple


def hidden_width(width: int) -> int:
    """The SwiGLU's width: Llama's 2.75 times the model's, rounded to suit matmul tiles."""
    multiple = min(width, 512)
    return round(2.75 * width / multiple) * multiple


def to_bf16(w: Array) -> Array:
    return w.astype(jnp.bfloat16)


def map_linear_weights(prepare: Callable[[Array], Array], params: Params) -> Params:
    blocks = [
        block | {name: prepare(block[name]) for name in ("qkv", "out", "gate", "up", "down")}
        for block in params["blocks"]
    ]
    return params | {"blocks": blocks}


def bf16_linear(x: Array, w: Array) -> Array:
    """The baseline. With both operands in bf16, both gradients are bf16 matmuls too."""
    # With several token axes, the gradient is ten times slower on a CPU in JAX 0.11.
    tokens = x.reshape(-1, x.shape[-1])
    return jnp.dot(tokens, w.astype(jnp.bfloat16)).reshape(*x.shape[:-1], -1)


def bf16_swiglu(x: Array, w_gate: Array, w_up: Array, w_down: Array) -> Array:
    gate, up = (shard_features(bf16_linear(x, w)) for w in (w_gate, w_up))
    return bf16_linear(jax.nn.silu(gate) * up, w_down)


BF16_LAYERS = Layers(bf16_linear, bf16_swiglu, bf16_moe, to_bf16)


def fp8_layers(recipe: jaxbf16.Recipe) -> Layers:
    return Layers(
        functools.partial(jaxbf16.matmul, recipe=recipe),
        functools.partial(jaxbf16.swiglu, recipe=recipe),
        functools.partial(jaxbf16.moe, recipe=recipe),
    )


@functools.partial(jax.jit, static_argnames="model")
def init_params(key: Array, model: Model) -> Params:
    embedding_key, head_key, *block_keys = jax.random.split(key, 2 + model.layers)
    params = {
        "embedding": jax.random.normal(embedding_key, (VOCABULARY, model.width)),
        "blocks": [_init_block(block_key, model) for block_key in block_keys],
        "final_norm": jnp.ones(model.width),
        # Small, so that the first predictions are near uniform at any width.
        "head": _init_weight(head_key, model.width, VOCABULARY, gain=model.width**-0.5),
    }
    return shard_weights(params)


def count_parameters(model: Model) -> int:
    shapes = jax.eval_shape(lambda: init_params(jax.random.key(0), model))
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def encode(params: Params, tokens: Array, model: Model, layers: Layers) -> tuple[Array, Array]:
    """What the head reads, `[batch, seq_len, width]`, and the routers' imbalance."""
    # A lookup's gradient is a scatter into 256 rows, which a GPU adds slowly and in any order.
    x = bf16_linear(jax.nn.one_hot(tokens, VOCABULARY, dtype=jnp.bfloat16), params["embedding"])
    x, imbalance = shard_tokens(x), jnp.zeros(())
    for block in params["blocks"]:
        x += _attention(block, _rms_norm(x, block["attention_norm"]), model, layers.linear)
        normed = shard_tokens(_rms_norm(x, block["swiglu_norm"]))
        matrices = block["gate"], block["up"], block["down"]
        if model.experts:
            experts, weights, own = route(normed, block["router"], model.chosen)
            y = layers.moe(normed, *matrices, experts, weights)
            imbalance += own
        else:
            y = layers.swiglu(normed, *matrices)
        x += shard_tokens(y)
    return shard_tokens(_rms_norm(x, params["final_norm"])), imbalance


def next_byte_loss(params: Params, batch: Array, model: Model, layers: Layers) -> Array:
    """Mean cross-entropy, in nats for each byte, over `batch[batch, seq_len + 1]`."""
    return objective_and_loss(params, batch, model, layers)[1]


def objective_and_loss(
    params: Params, batch: Array, model: Model, layers: Layers
) -> tuple[Array, Array]:
    """Training also asks routers to spread their tokens evenly."""
    tokens = batch.astype(jnp.int32)
    features, imbalance = encode(params, tokens[:, :-1], model, layers)
    loss = jaxbf16.linear_cross_entropy(features, params["head"], tokens[:, 1:], recipe=layers.head)
    return loss + _IMBALANCE_WEIGHT * imbalance, loss


def _init_block(key: Array, model: Model) -> Params:
    qkv_key, out_key, gate_up_key, down_key = jax.random.split(key, 4)
    width, hidden, residual_gain = model.width, model.hidden, (2 * model.layers) ** -0.5
    experts = (model.experts,) if model.experts else ()
    gate, up = jnp.split(_init_weight(gate_up_key, *experts, width, 2 * hidden), 2, axis=-1)
    # Queries, keys and values share a matrix, so that one product gives all three.
    block = {
        "attention_norm": jnp.ones(width),
        "qkv": fuse_columns(_init_weight(qkv_key, width, 3 * width), 3),
        "query_norm": jnp.ones(model.head_dim),
        "key_norm": jnp.ones(model.head_dim),
        "out": _init_weight(out_key, width, width, gain=residual_gain),
        "swiglu_norm": jnp.ones(width),
        "gate": gate,
        "up": up,
        "down": _init_weight(down_key, *experts, hidden, width, gain=residual_gain),
    }
    if model.experts:
        block["router"] = _init_weight(jax.random.fold_in(key, 4), width, model.experts)
    return block


def _init_weight(key: Array, *shape: int, gain: float = 1.0) -> Array:
    deviation: float = gain * shape[-2] ** -0.5
    return jax.random.normal(key, shape) * deviation


def _attention(block: Params, x: Array, model: Model, linear: Linear) -> Array:
    query, key, value = (
        part.reshape(*x.shape[:-1], -1, model.head_dim)
        for part in split_columns(linear(shard_tokens(x), block["qkv"]), 3)
    )
    # Normalizing queries and keys bounds the logits, whose growth derails short, wide runs.
    query = _rotate(_rms_norm(query, block["query_norm"]))
    key = _rotate(_rms_norm(key, block["key_norm"]))
    # cuDNN needs the three sharded alike, and its own sharding rule does not see to that.
    query, key, value = map(shard_features, (query, key, value))
    mixed = jax.nn.dot_product_attention(
        query, key, value, is_causal=True, implementation=model.attention
    )
    return shard_tokens(linear(shard_features(mixed).reshape(x.shape), block["out"]))


def _rms_norm(x: Array, gain: Array) -> Array:
    wide, gain = x.astype(jnp.float32), gain.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + _NORM_EPSILON)
    return (wide * jnp.broadcast_to(gain, x.shape)).astype(x.dtype)


def _rotate(x: Array) -> Array:
    """Rotary position embedding of `x[batch, seq_len, heads, head_dim]`."""
    _, seq_len, _, head_dim = x.shape
    frequencies = _ROTARY_BASE ** (-np.arange(0, head_dim, 2) / head_dim)
    angles = np.outer(np.arange(seq_len), frequencies).astype(np.float32)[None, :, None, :]
    cos, sin = np.cos(angles), np.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated = [first * cos - second * sin, first * sin + second * cos]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
