"""The parts of a decoder's block, which training and decoding share."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

import jaxbf16
from inference.architecture import Architecture
from inference.expert_tensors import PROJECTIONS
from inference.experts import route, wide_moe
from inference.weights import EXPERTS, ROUTER, Layer, Params, Tensor
from jaxbf16 import Quantized


def linear(model: Architecture, x: jax.Array, w: Tensor) -> jax.Array:
    """In FP8 and in bf16, `w` is stored as [out, in]."""
    if isinstance(w, Quantized):
        return jaxbf16.matmul(x, w.mT, recipe=model.recipe)
    return x @ w.mT


def project(model: Architecture, layer: Layer, module: str, x: jax.Array) -> jax.Array:
    return _with_adapter_and_bias(layer, module, x, linear(model, x, layer[f"{module}.weight"]))


def norm(model: Architecture, x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + model.epsilon)
    # With the gain first, XLA's kernel loads it before the sum, and not after.
    return jnp.broadcast_to(gain, x.shape) * wide.astype(x.dtype)


def queries_keys_values(
    model: Architecture, layer: Layer, x: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each is `[..., heads, head_dim]`, for a normed `x[..., width]`."""
    modules, in_heads = [f"self_attn.{n}_proj" for n in "qkv"], (*x.shape[:-1], -1, model.head_dim)
    products = _linears(model, x, [layer[f"{module}.weight"] for module in modules])
    q, k, v = (
        _with_adapter_and_bias(layer, module, x, y).reshape(in_heads)
        for module, y in zip(modules, products, strict=True)
    )
    if model.head_norms:
        q = norm(model, q, layer["self_attn.q_norm.weight"])
        k = norm(model, k, layer["self_attn.k_norm.weight"])
    return q, k, v


def feed_forward(model: Architecture, layer: Layer, x: jax.Array) -> jax.Array:
    if model.mixture and f"{ROUTER}.weight" in layer:
        gate, up, down = (layer[f"{EXPERTS}.{name}.weight"].mT for name in PROJECTIONS)
        experts, weights = route(model.mixture, x, layer[f"{ROUTER}.weight"])
        if isinstance(gate, Quantized):
            return jaxbf16.moe(x, gate, up, down, experts, weights, recipe=model.recipe)
        return wide_moe(x, gate, up, down, experts, weights)
    # A bias or an adapter is an array, and `swiglu` has no place for one.
    if all(isinstance(w, Quantized) for name, w in layer.items() if name.startswith("mlp.")):
        gate, up, down = (layer[f"mlp.{name}.weight"].mT for name in PROJECTIONS)
        return jaxbf16.swiglu(x, gate, up, down, recipe=model.recipe)
    gate, up = (project(model, layer, f"mlp.{name}_proj", x) for name in ("gate", "up"))
    return project(model, layer, "mlp.down_proj", jax.nn.silu(gate) * up)


def to_logits(model: Architecture, params: Params, hidden: jax.Array) -> jax.Array:
    head = params.embedding if params.head is None else params.head
    if isinstance(head, Quantized):
        return linear(model, hidden, head).astype(jnp.float32)
    if hidden.shape[:-1] == (1,):  # For cuBLAS to take one row, XLA would widen the whole head.
        return to_logits(model, params, jnp.pad(hidden, ((0, 1), (0, 0))))[:1]
    return jnp.matmul(hidden, head.mT, preferred_element_type=jnp.float32)


def _linears(model: Architecture, x: jax.Array, weights: list[Tensor]) -> Iterable[jax.Array]:
    """The products of one input with several weights."""
    if all(isinstance(w, Quantized) for w in weights):
        return jaxbf16.matmuls(x, *(w.mT for w in weights), recipe=model.recipe)
    return (linear(model, x, w) for w in weights)


def _with_adapter_and_bias(layer: Layer, module: str, x: jax.Array, y: jax.Array) -> jax.Array:
    if f"{module}.lora_A" in layer:
        y += x @ layer[f"{module}.lora_A"].mT @ layer[f"{module}.lora_B"].mT
    if f"{module}.bias" in layer:
        y += jnp.broadcast_to(layer[f"{module}.bias"], y.shape)
    return y
