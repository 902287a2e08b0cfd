"""Makes a model's config.json say of its quantization just what is true of the tensors."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxbf16._checkpoint.projections import EXPERTS, needs_dequantizing, unstored_modules
from jaxbf16._checkpoint.scales import input_scale_names
from jaxbf16._checkpoint.schemes import (
    KEY,
    WIDE_FORMATS,
    expert_keys,
    find_settings,
    is_settings,
    unsupported,
)
from jaxbf16._checkpoint.wide_modules import as_patterns, list_wide_modules, matches_any
from jaxbf16._core.dtypes import E4M3, FP8S
from jaxbf16._core.quantized import TILE

# Transformers reads the first, and vLLM the second.
_WIDE_LISTS = ("modules_to_not_convert", "ignored_layers")


def is_our_description(config: Mapping[str, Any]) -> bool:
    """Whether we wrote the settings. Older versions left contrary ones elsewhere in the config."""
    settings = config.get(KEY)
    return isinstance(settings, Mapping) and all(key in settings for key in ("fmt", *_WIDE_LISTS))


def describe_quantization(
    config: Mapping[str, Any], stored: Mapping[str, jax.ShapeDtypeStruct], e8m0_scales: bool
) -> dict[str, Any]:
    """`config`, with a `quantization_config` that is true of the `stored` tensors, or with none."""
    quantized = [name for name, x in stored.items() if x.dtype in FP8S]
    others = {key: value for key, value in config.items() if key != KEY}
    if not quantized:
        return _rewrite(others, None, fp8_experts=False)
    for name in quantized:
        if stored[name].dtype != E4M3:
            raise ValueError(
                f"{name!r} is {stored[name].dtype}, but readers of a config.json take FP8 weights "
                f"to be {E4M3}. Quantize to that, or save to a place without a config."
            )
    # The settings of another scheme say nothing of these tensors.
    old = next((settings for settings in find_settings(config) if not unsupported(settings)), {})
    matrices = [name for name, x in stored.items() if x.ndim >= 2]
    has_experts = any(map(EXPERTS.search, matrices))
    fp8_experts = any(map(EXPERTS.search, quantized)) if has_experts else None
    listed = [entry for key in (*_WIDE_LISTS, "ignore") for entry in _entries(old, key)]
    wide = list_wide_modules(stored, matrices, quantized, listed + unstored_modules(config))
    is_static = old.get("activation_scheme") == "static" and all(
        any(scale in stored for scale in input_scale_names(name)) for name in quantized
    )
    settings = {
        **_rewrite(_still_true(old, quantized, e8m0_scales), None, fp8_experts),
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if is_static else "dynamic",
        "weight_block_size": list(TILE),
        "modules_to_not_convert": as_patterns(wide, quantized),
        "ignored_layers": wide,
        **({"dequantize": True} if needs_dequantizing(config) else {}),
    }
    return _rewrite(others, settings, fp8_experts) | {KEY: settings}


def _rewrite(
    section: Mapping[str, Any], settings: Mapping[str, Any] | None, fp8_experts: bool | None
) -> dict[str, Any]:
    """Replaces or removes whatever else speaks of quantization, at any depth.

    `fp8_experts` says whether the experts are FP8. It is None if no tensor is named like an expert.
    A wide format that the config gives them is then kept, and any other becomes "fp8".
    """
    result: dict[str, Any] = {}
    for key, value in section.items():
        if is_settings(key, value):
            if key == KEY and settings:
                result[key] = settings
        elif key in expert_keys(section) and value is not None:
            if value in WIDE_FORMATS and not fp8_experts:
                result[key] = value
            elif fp8_experts is not False:
                result[key] = "fp8"
        elif isinstance(value, Mapping):
            result[key] = _rewrite(value, settings, fp8_experts)
        else:
            result[key] = value
    return result


def _still_true(old: Mapping[str, Any], quantized: list[str], e8m0_scales: bool) -> dict[str, Any]:
    kept = dict(old) if old.get("quant_method") == "fp8" else {}
    if kept.get("scale_fmt") == "ue8m0" and not e8m0_scales:
        del kept["scale_fmt"]
    if extra := _entries(kept, "modules_to_convert"):
        kept["modules_to_convert"] = [entry for entry in extra if matches_any(entry, quantized)]
    return kept


def _entries(settings: Mapping[str, Any], key: str) -> list[str]:
    entries = settings.get(key)
    return [e for e in entries if isinstance(e, str)] if isinstance(entries, list | tuple) else []
