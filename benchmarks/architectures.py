"""One layer of each of four families of models, with its weights in the family's own layout.

Attention is replaced by a cheap mixing of its inputs, for only the weights' products matter here.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax
from jax.sharding import NamedSharding

Params = Mapping[str, Array]
Product = Callable[..., Array]  # It takes `einsum`'s subscripts, x, and the weight's name.

# d is the width, n the heads, k the keys' heads, h a head, f a hidden width, and e the experts.
LLAMA = {"q": "dnh", "k": "dkh", "v": "dkh", "out": "nhd", "gate": "df", "up": "df", "down": "fd"}
GEMMA = {"q": "ndh", "kv": "ckdh", "out": "nhd", "gates": "cdf", "down": "fd"}
FUSED = {"qkv": "dtnh", "out": "nhd", "gates": "dcf", "down": "fd"}
QWEN = {name: LLAMA[name] for name in ("q", "k", "v", "out")}
DEEPSEEK = {
    **{"q_down": "dq", "q": "qnr", "kv_down": "dl", "kv": "vnw", "out": "nhd"},
    **{name: LLAMA[name] for name in ("gate", "up", "down")},
}
EXPERTS = {"gates of experts": "edx", "ups of experts": "edx", "downs of experts": "exd"}


def gated(product: Product, x: Array) -> Array:
    gate, up = (product("f", x, name) for name in ("gate", "up"))
    return product("d", jax.nn.silu(gate) * up, "down")


def fused_gates(product: Product, x: Array) -> Array:
    gates = product("cf", x, "gates")
    return product("d", jax.nn.gelu(gates[:, :, 0]) * gates[:, :, 1], "down")


def mixed(query: Array, key: Array, value: Array) -> Array:
    heads, size = query.shape[2], value.shape[3]
    grouped = query[..., :size].reshape(*key.shape[:3], heads // key.shape[2], size)
    scores = jnp.tanh(grouped * key[:, :, :, None, :size])
    return (scores * value[:, :, :, None]).reshape(*query.shape[:3], size)


def separate_attention(product: Product, x: Array) -> Array:
    heads = product("nh", x, "q"), product("kh", x, "k"), product("kh", x, "v")
    return product("d", mixed(*heads), "out")


def gemma_attention(product: Product, x: Array) -> Array:
    query, both = product("nh", x, "q"), product("ckh", x, "kv")
    return product("d", mixed(query, both[:, :, 0], both[:, :, 1]), "out")


def fused_attention(product: Product, x: Array) -> Array:
    three = product("tnh", x, "qkv")
    return product("d", mixed(*(three[:, :, i] for i in range(3))), "out")


def latent_attention(product: Product, x: Array) -> Array:
    query = product("nr", product("q", x, "q_down"), "q")
    latent = product("l", x, "kv_down")
    both = product("nw", latent[..., : latent.shape[-1] // 128 * 128], "kv")
    return product("d", mixed(query, *jnp.split(both, 2, -1)), "out")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """`sizes` has that of each axis in `weights`. With experts, a token chooses eight at most."""

    weights: Mapping[str, str]
    blocks: tuple[Callable[[Product, Array], Array], ...]
    sizes: Mapping[str, int]

    def shape(self, axes: str) -> tuple[int, ...]:
        return tuple(({"c": 2, "t": 3} | dict(self.sizes))[axis] for axis in axes)


def llama(**sizes: int) -> Architecture:
    return Architecture(LLAMA, (separate_attention, gated), {"h": 128} | sizes)


def gemma(**sizes: int) -> Architecture:
    return Architecture(GEMMA, (gemma_attention, fused_gates), sizes)


def fused_llama(**sizes: int) -> Architecture:
    return Architecture(FUSED, (fused_attention, fused_gates), {"h": 128} | sizes)


def qwen(**sizes: int) -> Architecture:
    return Architecture(QWEN | EXPERTS, (separate_attention,), {"h": 128} | sizes)


def deepseek(**sizes: int) -> Architecture:
    heads = {"h": 128, "r": 192, "w": 256, "l": sizes["v"] + 64}
    return Architecture(DEEPSEEK | EXPERTS, (latent_attention, gated), heads | sizes)


MODELS = {
    "Llama-2-7B, fused": fused_llama(d=4096, n=32, f=11008),
    "Llama-3-8B": llama(d=4096, n=32, k=8, f=14336),
    "Llama-3-70B": llama(d=8192, n=64, k=8, f=28672),
    "Gemma-2-9B": gemma(d=3584, n=16, k=8, h=256, f=14336),
    "Gemma-3-27B": gemma(d=5376, n=32, k=16, h=128, f=21504),
    "Qwen3-30B-A3B": qwen(d=2048, n=32, k=4, e=128, x=768),
    "Qwen3-235B-A22B": qwen(d=4096, n=64, k=4, e=128, x=1536),
    "DeepSeek-V3": deepseek(d=7168, n=128, q=1536, v=512, f=2048, e=256, x=2048),
}

MESH_AXES = "replicas", "shards", "experts", "tensor"
BATCH = MESH_AXES[:3]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a layer lies on a mesh that has `MESH_AXES`.

    Attributes:
        sequence: Whether the tensor axis shards the sequence between the blocks.
        einsum: What multiplies by a weight.
    """

    model: Architecture
    mesh: jax.sharding.Mesh
    sequence: bool = False
    einsum: Callable[..., Array] = jnp.einsum

    def of_features(self, axes: str) -> list[str | None]:
        fits = dict(zip(axes, self.model.shape(axes), strict=True))
        tensor = [a for a in axes if a in "nkfx" and fits[a] % self.mesh.shape["tensor"] == 0]
        return ["tensor" if axis in tensor else None for axis in axes]

    def of_weight(self, axes: str) -> P:
        """The width is fully sharded, or in a weight that lacks it, the axis that is contracted."""
        spec: list[Any] = self.of_features(axes)
        if "e" in axes:
            spec[0] = "experts"
        spec[max(axes.find("d"), 0)] = "shards" if "e" in axes else ("shards", "experts")
        return P(*spec)

    @property
    def of_stream(self) -> P:
        return P(BATCH, "tensor" if self.sequence else None)

    def shardings(self) -> tuple[dict[str, NamedSharding], NamedSharding]:
        """Those of the weights, and of x."""
        specs = {name: self.of_weight(axes) for name, axes in self.model.weights.items()}
        place = functools.partial(NamedSharding, self.mesh)
        return jax.tree.map(place, (specs, self.of_stream))

    def multiply(self, subscripts: str, x: Array, w: Array, spec: P) -> Array:
        if self.mesh.explicit_axes:
            return self.einsum(subscripts, x, w, out_sharding=spec)
        return lax.with_sharding_constraint(self.einsum(subscripts, x, w), spec)

    def dense(self, params: Params, x: Array) -> Array:
        """All of the layer but its experts."""

        def product(features: str, x: Array, name: str) -> Array:
            axes = self.model.weights[name]
            contracted = "".join(axis for axis in axes if axis not in features)
            spec = P(BATCH, None, *self.of_features(features))
            subscripts = f"bs{contracted},{axes}->bs{features}"
            return self.multiply(
                subscripts, x, params[name], self.of_stream if features == "d" else spec
            )

        for block in self.model.blocks:
            x += block(product, x)
        return x
