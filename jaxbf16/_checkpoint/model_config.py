"""Makes a model's config.json say of its quantization just what is true of the tensors."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxbf16._checkpoint.projections import EXPERTS, needs_dequantizing
from jaxbf16._checkpoint.scales import input_scale_names
from jaxbf16._checkpoint.schemes import (
    EXPERT_KEYS,
    KEY,
    WIDE_FORMATS,
    find_settings,
    is_settings,
    unsupported,
)
from jaxbf16._core.dtypes import E4M3, FP8S
from jaxbf16._core.quantized import TILE

# Transformers reads the first, and vLLM the second.
_WIDE_LISTS = ("modules_to_not_convert", "ignored_layers")


def is_our_description(config: Mapping[str, Any]) -> bool:
    """Whether we wrote the settings. Older versions left contrary ones elsewhere in the config."""
    settings = config.get(KEY)
    if not isinstance(settings, Mapping):
        return False
    ours = {"quant_method", "fmt", "activation_scheme", "weight_block_size", *_WIDE_LISTS}
    return set(settings) == ours and settings[_WIDE_LISTS[0]] == settings[_WIDE_LISTS[1]]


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
    fp8_experts = any(map(EXPERTS.search, quantized)) or not any(map(EXPERTS.search, matrices))
    listed = [entry for key in (*_WIDE_LISTS, "ignore") for entry in _entries(old, key)]
    wide = sorted({*_wide_modules(stored, quantized), *_still_wide(listed, stored, quantized)})
    is_static = old.get("activation_scheme") == "static" and all(
        any(scale in stored for scale in input_scale_names(name)) for name in quantized
    )
    settings = {
        **_rewrite(_still_true(old, quantized, e8m0_scales), None, fp8_experts),
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if is_static else "dynamic",
        "weight_block_size": list(TILE),
        **dict.fromkeys(_WIDE_LISTS, wide),
        **({"dequantize": True} if needs_dequantizing(config) else {}),
    }
    return _rewrite(others, settings, fp8_experts) | {KEY: settings}


def _rewrite(
    section: Mapping[str, Any], settings: Mapping[str, Any] | None, fp8_experts: bool
) -> dict[str, Any]:
    """Replaces or removes whatever else speaks of quantization, at any depth."""
    result: dict[str, Any] = {}
    for key, value in section.items():
        if is_settings(key, value):
            if key == KEY and settings:
                result[key] = settings
        elif key in EXPERT_KEYS and value not in (None, *WIDE_FORMATS):
            if fp8_experts:
                result[key] = "fp8"
        elif key == "expert_dtype" and fp8_experts and value is not None:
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
        kept["modules_to_convert"] = [entry for entry in extra if _matches_any(entry, quantized)]
    return kept


def _entries(settings: Mapping[str, Any], key: str) -> list[str]:
    entries = settings.get(key)
    return [e for e in entries if isinstance(e, str)] if isinstance(entries, list | tuple) else []


def _wide_modules(stored: Mapping[str, jax.ShapeDtypeStruct], quantized: list[str]) -> set[str]:
    """Readers expect FP8 in every linear layer that is not listed, even in a tied head."""
    matrices = [name for name, x in stored.items() if x.ndim >= 2]
    modules = {name.rpartition(".")[0] for name in matrices if "." in name} | {"lm_head"}
    # Transformers holds all of a layer's experts in one module, and looks only for that one's name.
    modules |= {module for module in _parents(matrices) if module.endswith(("experts", "moe"))}
    return modules - _parents(quantized)


def _still_wide(listed: list[str], stored: Iterable[str], quantized: list[str]) -> list[str]:
    """Those of an earlier list's names and patterns that cover no FP8 weight."""
    if not listed:
        return []
    modules, holding_fp8 = _parents(stored), _parents(quantized)
    # Readers also match a name against the end of a module's.
    holding_fp8 |= {m[end + 1 :] for m in holding_fp8 for end, dot in enumerate(m) if dot == "."}
    siblings = {name.rsplit(".", 2)[0] for name in quantized}

    def is_wide(entry: str) -> bool:
        if not re.fullmatch(r"[\w.]+", entry):
            return not entry.startswith("re:") and not _matches_any(entry, quantized)
        # A module that is not stored, such as `qkv_proj`, may be one that fuses its siblings.
        may_fuse_fp8 = entry not in modules and entry.rpartition(".")[0] in siblings
        return entry.strip(".") not in holding_fp8 and not may_fuse_fp8

    return list(filter(is_wide, set(listed)))


def _matches_any(entry: str, names: list[str]) -> bool:
    """Readers take an entry for a regular expression or a glob. One that is neither may match."""
    try:
        return any(map(re.compile(re.sub(r"(?<!\.)\*", ".*", entry)).search, names))
    except re.error:
        return True


def _parents(names: Iterable[str]) -> set[str]:
    return {name[:end] for name in names for end, letter in enumerate(name) if letter == "."}
