"""The Llama block in Flax NNX."""

from typing import Any

import jax
import jax.numpy as jnp
import llama
from flax import nnx
from jax import Array


class Block(nnx.Module):
    """`llama.block`, as a user of Flax would write it."""

    def __init__(self, params: llama.Params) -> None:
        def layer(w: Array) -> nnx.Module:
            given: Any = lambda *_: w  # noqa: E731
            if w.ndim == 1:
                return nnx.RMSNorm(len(w), dtype=jnp.bfloat16, scale_init=given, rngs=nnx.Rngs(0))
            return nnx.Linear(
                len(w), w.shape[1], use_bias=False, kernel_init=given, rngs=nnx.Rngs(0)
            )

        self.layers = nnx.Dict({name: layer(w) for name, w in params.items()})

    def __call__(self, x: Array) -> Array:
        def linear(name: str, x: Array) -> Array:
            return self.layers[name](x).astype(x.dtype)

        normed = self.layers["attention_norm"](x)
        x += linear("out", llama.attend(*(linear(name, normed) for name in llama.QKV)))
        normed = self.layers["swiglu_norm"](x)
        return x + linear("down", jax.nn.silu(linear("gate", normed)) * linear("up", normed))
