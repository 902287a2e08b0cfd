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
from inference.expert_tensors import stack_experts
from jaxbf16 import Quantized

Tensor = jax.Array | Quantized
Layer = dict[str, Any]

ROUTER, EXPERTS = "mlp.gate", "mlp.experts"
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
    return to_params(jaxbf16.load_checkpoint(folder), model, fp8=fp8, dtype=dtype)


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
        if name.endswith(f"{ROUTER}.weight"):
            return jaxbf16.dequantize(x) if isinstance(x, Quantized) else x.astype(jnp.float32)
        if isinstance(x, Quantized):
            return x if fp8 and may_be_fp8 else jaxbf16.dequantize(x, dtype)
        if quantize and name.endswith("_proj.weight"):
            return jaxbf16.quantize(x, (128, 128))
        return x.astype(dtype)

    def take_layer(depth: int) -> Layer:
        prefix, shapes = f"model.layers.{depth}.", _layer_shapes(model, depth)
        if ROUTER in shapes:
            stack_experts(tensors, prefix + EXPERTS, *shapes[f"{EXPERTS}.gate_proj"])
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
        layers=[take_layer(depth) for depth in range(model.layers)],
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


def random_params(model: Architecture, seed: int, *, fp8: bool) -> Params:
    """Untrained parameters. With `fp8`, each projection is quantized as soon as it is drawn."""
    keys = (jax.random.fold_in(jax.random.key(seed, impl="rbg"), i) for i in itertools.count())

    def weight(module: str, shape: tuple[int, ...]) -> Any:
        wide = jnp.ones(shape) if len(shape) == 1 else 0.02 * jax.random.normal(next(keys), shape)
        wide = wide if module == ROUTER else wide.astype(jnp.bfloat16)
        return jaxbf16.quantize(wide, (128, 128)) if fp8 and module.endswith("_proj") else wide

    def layer(depth: int) -> Layer:
        shapes = _layer_shapes(model, depth).items()
        biases = {
            f"{m}.bias": jnp.zeros(s[0], jnp.bfloat16)
            for m, s in shapes
            if m.endswith(model.biased)
        }
        return {f"{module}.weight": weight(module, shape) for module, shape in shapes} | biases

    table, layers = (model.vocabulary, model.width), list(map(layer, range(model.layers)))
    head = None if model.tied else weight("lm_head", table)
    return Params(weight("embed_tokens", table), layers, weight("norm", (model.width,)), head)


def _layer_shapes(model: Architecture, depth: int) -> dict[str, tuple[int, ...]]:
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    head_norms = ["self_attn.q_norm", "self_attn.k_norm"] if model.head_norms else []
    shapes: dict[str, tuple[int, ...]] = {
        "input_layernorm": (model.width,),
        "self_attn.q_proj": (queries, model.width),
        "self_attn.k_proj": (keys, model.width),
        "self_attn.v_proj": (keys, model.width),
        "self_attn.o_proj": (model.width, queries),
        **dict.fromkeys(head_norms, (model.head_dim,)),
        "post_attention_layernorm": (model.width,),
    }
    if not (mixture := model.mixture) or depth not in mixture.layers:
        return shapes | _mlp_shapes("mlp", model.width, model.hidden)
    shapes[ROUTER] = (mixture.experts, model.width)
    return shapes | _mlp_shapes(EXPERTS, model.width, mixture.hidden, mixture.experts)


def _mlp_shapes(module: str, width: int, hidden: int, *stack: int) -> dict[str, tuple[int, ...]]:
    return {
        f"{module}.gate_proj": (*stack, hidden, width),
        f"{module}.up_proj": (*stack, hidden, width),
        f"{module}.down_proj": (*stack, width, hidden),
    }


def stacked(params: Params) -> Params:
    """Stacks each run of like layers for a scan, and empties the layers of `params`.

    A checkpoint that keeps only some layers in FP8 has several runs.
    """

    def stack(*parts: jax.Array) -> jax.Array:
        return jnp.stack(parts)

    def kind(layer: Layer) -> tuple[Any, ...]:
        return jax.tree.structure(layer), [x.dtype for x in jax.tree.leaves(layer)]

    runs = [list(run) for _, run in itertools.groupby(params.layers, kind)]
    # Popping frees each part once it is stacked, so the device never holds the model twice.
    stacks = [
        {name: jax.tree.map(stack, *(layer.pop(name) for layer in run)) for name in list(run[0])}
        for run in runs
    ]
    return params._replace(layers=stacks)
