"""Turns a checkpoint's tensors into the model's parameters, wide or in FP8, and back."""

import itertools
import operator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxbf16
from inference.architecture import Architecture
from jaxbf16 import Quantized

Tensor = jax.Array | Quantized
Layer = dict[str, Any]

_EMBEDDING = "model.embed_tokens.weight"


class Params(NamedTuple):
    embedding: jax.Array
    layers: list[Layer]  # Each is one layer, or a run of like layers that is stacked for a scan.
    norm: jax.Array
    head: Tensor | None


def is_stack(layer: Layer) -> bool:
    return layer["input_layernorm.weight"].ndim == 2


def load_params(
    folder: Path, model: Architecture, *, fp8: bool, dtype: DTypeLike = jnp.bfloat16
) -> Params:
    return stacked(to_params(jaxbf16.load_checkpoint(folder), model, fp8=fp8, dtype=dtype))


def to_params(
    tensors: dict[str, Tensor], model: Architecture, *, fp8: bool, dtype: DTypeLike = jnp.bfloat16
) -> Params:
    """Empties `tensors`. With `fp8`, wide projections are quantized, unless some already are."""
    quantize = fp8 and not any(isinstance(x, Quantized) for x in tensors.values())

    def take(name: str, shape: tuple[int, ...], may_be_fp8: bool = False) -> Any:
        if name not in tensors:
            raise ValueError(f"the checkpoint lacks the tensor {name!r}")
        x = tensors.pop(name)
        if x.shape != shape:
            raise ValueError(f"{name!r} has shape {x.shape}, but config.json implies {shape}")
        if isinstance(x, Quantized):
            return x if fp8 and may_be_fp8 else jaxbf16.dequantize(x, dtype)
        if quantize and name.endswith("_proj.weight"):
            return jaxbf16.quantize(x, (128, 128))
        return x.astype(dtype)

    def take_layer(prefix: str) -> Layer:
        shapes = _layer_shapes(model)
        layer = {f"{m}.weight": take(f"{prefix}{m}.weight", s, True) for m, s in shapes.items()}
        biased = [m for m in shapes if m.endswith("_proj") and f"{prefix}{m}.bias" in tensors]
        return layer | {f"{m}.bias": take(f"{prefix}{m}.bias", shapes[m][:1]) for m in biased}

    table = (model.vocabulary, model.width)
    # Some tied models store the embedding twice. Training must not let the two drift apart.
    if model.tied and _same(tensors.get("lm_head.weight"), tensors.get(_EMBEDDING)):
        del tensors["lm_head.weight"]
    has_head = not model.tied or "lm_head.weight" in tensors
    params = Params(
        embedding=take(_EMBEDDING, table),
        layers=[take_layer(f"model.layers.{i}.") for i in range(model.layers)],
        norm=take("model.norm.weight", (model.width,)),
        head=take("lm_head.weight", table, True) if has_head else None,
    )
    # Rotary tables follow from the config, and activations are scaled afresh at each call.
    if unused := [n for n in tensors if not n.endswith((".inv_freq", ".input_scale"))]:
        raise ValueError(
            f"the checkpoint has tensors that are not supported, such as {unused[0]!r}"
        )
    return params


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if not (isinstance(a, jax.Array) and isinstance(b, jax.Array)):
        return False
    return a.dtype == b.dtype and bool(jnp.array_equal(a, b))


def to_tensors(params: Params) -> dict[str, Tensor]:
    layers = [
        jax.tree.map(operator.itemgetter(i if is_stack(layer) else ...), layer)
        for layer in params.layers
        for i in range(len(layer["input_layernorm.weight"]) if is_stack(layer) else 1)
    ]
    return {
        _EMBEDDING: params.embedding,
        **{
            f"model.layers.{i}.{name}": x for i, own in enumerate(layers) for name, x in own.items()
        },
        "model.norm.weight": params.norm,
        **({} if params.head is None else {"lm_head.weight": params.head}),
    }


def random_tensors(model: Architecture, seed: int) -> dict[str, Tensor]:
    """Those of a model that has not been trained."""
    keys = (jax.random.fold_in(jax.random.key(seed, impl="rbg"), i) for i in itertools.count())

    def weight(*shape: int) -> jax.Array:
        wide = jnp.ones(shape) if len(shape) == 1 else 0.02 * jax.random.normal(next(keys), shape)
        return wide.astype(jnp.bfloat16)

    def layer() -> Layer:
        shapes = _layer_shapes(model).items()
        biases = {
            f"{m}.bias": jnp.zeros(s[0], jnp.bfloat16)
            for m, s in shapes
            if m.endswith(model.biased)
        }
        return {f"{module}.weight": weight(*shape) for module, shape in shapes} | biases

    table, layers = (model.vocabulary, model.width), [layer() for _ in range(model.layers)]
    head = None if model.tied else weight(*table)
    return to_tensors(Params(weight(*table), layers, weight(model.width), head))


def _layer_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    head_norms = ["self_attn.q_norm", "self_attn.k_norm"] if model.head_norms else []
    return {
        "input_layernorm": (model.width,),
        "self_attn.q_proj": (queries, model.width),
        "self_attn.k_proj": (keys, model.width),
        "self_attn.v_proj": (keys, model.width),
        "self_attn.o_proj": (model.width, queries),
        **dict.fromkeys(head_norms, (model.head_dim,)),
        "post_attention_layernorm": (model.width,),
        "mlp.gate_proj": (model.hidden, model.width),
        "mlp.up_proj": (model.hidden, model.width),
        "mlp.down_proj": (model.width, model.hidden),
    }


def stacked(params: Params) -> Params:
    """A checkpoint may leave some layers wide, and so have several runs of like layers."""

    def stack(*parts: jax.Array) -> jax.Array:
        return jnp.stack(parts)

    runs = [list(run) for _, run in itertools.groupby(params.layers, jax.tree.structure)]
    # Popping frees each part once it is stacked, so the device never holds the model twice.
    stacks = [
        {name: jax.tree.map(stack, *(layer.pop(name) for layer in run)) for name in list(run[0])}
        for run in runs
    ]
    return params._replace(layers=stacks)
