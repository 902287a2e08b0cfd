"""Reads a Llama-family config.json, and refuses by name what the model here does not compute."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbf16 import Recipe

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
# Inputs have outliers, and a full scale keeps each block's largest value exact.
RECIPE = Recipe(power_of_two=False)


@dataclasses.dataclass(frozen=True)
class Mixture:
    """The experts that take the MLP's place in some `layers`."""

    experts: int
    chosen: int  # By each token.
    hidden: int
    normalized: bool  # Whether the weights of a token's choices add up to one.
    layers: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    tied: bool
    head_norms: bool
    biased: tuple[str, ...]  # The projections that have a bias, if their weights are new.
    frequencies: tuple[float, ...]
    max_length: int
    length_setting: str
    mixture: Mixture | None
    recipe: Recipe = RECIPE  # For the weights that are in FP8.

    def check_length(self, length: int) -> None:
        if length > self.max_length:
            raise ValueError(
                f"{length} tokens are more than the model's {self.length_setting} of "
                f"{self.max_length}, which is not supported"
            )


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    _require("model_type", config.get("model_type"), MODEL_TYPES)
    _require("hidden_act", config.get("hidden_act", "silu"), ("silu", "swish"))
    _require("rope_interleaved", config.get("rope_interleaved", False), (False,))
    limits = {"max_position_embeddings": _count(config, "max_position_embeddings", 2048)}
    # Within its window, sliding attention is ordinary attention.
    slides = config.get("use_sliding_window", config["model_type"] != "qwen3_moe")
    if config.get("sliding_window") and slides:
        limits["sliding_window"] = _count(config, "sliding_window")
    width, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    head_dim = _count(config, "head_dim", width // heads)
    kv_heads = _count(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(
            f"config.json: num_key_value_heads {kv_heads} must divide num_attention_heads {heads}"
        )
    return Architecture(
        vocabulary=_count(config, "vocab_size"),
        width=width,
        hidden=_count(config, "intermediate_size"),
        layers=_count(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        epsilon=_number(config, "rms_norm_eps", 1e-6),
        tied=config.get("tie_word_embeddings", False),
        head_norms=config["model_type"] in ("qwen3", "qwen3_moe"),
        biased=_biased(config),
        frequencies=tuple(_rotary_frequencies(config, head_dim).tolist()),
        max_length=min(limits.values()),
        length_setting=min(limits, key=limits.__getitem__),
        mixture=_mixture(config) if config["model_type"] == "qwen3_moe" else None,
    )


def _mixture(config: Mapping[str, Any]) -> Mixture | None:
    # Transformers 5 renames the count when it saves a model.
    spelling = "num_local_experts" if "num_local_experts" in config else "num_experts"
    if config.get(spelling) == 0:
        return None
    experts, chosen = _count(config, spelling), _count(config, "num_experts_per_tok")
    if chosen > experts:
        raise ValueError(f"config.json: num_experts_per_tok {chosen} exceeds {spelling} {experts}")
    dense = config.get("mlp_only_layers") or []
    if not isinstance(dense, list) or not all(isinstance(i, int) for i in dense):
        raise ValueError(f"config.json: mlp_only_layers must list layers' numbers, got {dense!r}")
    step, depth = _count(config, "decoder_sparse_step", 1), _count(config, "num_hidden_layers")
    if not (layers := tuple(i for i in range(step - 1, depth, step) if i not in dense)):
        return None
    hidden = _count(config, "moe_intermediate_size")
    return Mixture(experts, chosen, hidden, bool(config.get("norm_topk_prob")), layers)


def _biased(config: Mapping[str, Any]) -> tuple[str, ...]:
    if config["model_type"] == "qwen2":
        return "q_proj", "k_proj", "v_proj"
    attention = ("q_proj", "k_proj", "v_proj", "o_proj") if config.get("attention_bias") else ()
    return attention + (("gate_proj", "up_proj", "down_proj") if config.get("mlp_bias") else ())


def _number(config: Mapping[str, Any], setting: str, default: float | None = None) -> float:
    value = default if config.get(setting) is None else config[setting]
    if value is None:
        raise ValueError(f"config.json lacks {setting!r}")
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json: {setting} must be a positive number, got {value!r}")
    return float(value)


def _count(config: Mapping[str, Any], setting: str, default: int | None = None) -> int:
    if not (value := _number(config, setting, default)).is_integer():
        raise ValueError(f"config.json: {setting} must be a whole number, got {value!r}")
    return int(value)


def _require(setting: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(repr, supported))
        raise ValueError(f"config.json: {setting} {value!r} is not supported, only {choices}")


def _rotary_frequencies(config: Mapping[str, Any], head_dim: int) -> np.ndarray:
    # Transformers 5 gathers in rope_parameters what was at the top level and in rope_scaling.
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    _require("rope_type", kind, ("default", "linear", "llama3"))
    _require("partial_rotary_factor", rope.get("partial_rotary_factor") or 1, (1,))
    frequencies = _number(rope, "rope_theta", 1e4) ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "default":
        return frequencies
    slowed = frequencies / _number(rope, "factor")
    if kind == "linear":
        return slowed
    # A pair that turned often in the original context keeps its speed; one that did not is slowed.
    turns = frequencies * _number(rope, "original_max_position_embeddings") / (2 * np.pi)
    few, many = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
    kept = np.interp(turns, [few, many], [0, 1])
    return kept * frequencies + (1 - kept) * slowed
