"""The `quantization_config` of a model's config.json: checking theirs, and writing ours."""

from collections.abc import Mapping
from typing import Any

import jax

from jaxbf16._core.dtypes import E4M3, FP8S
from jaxbf16._core.quantized import TILE

KEY = "quantization_config"


def unsupported_scheme(config: Mapping[str, Any]) -> str | None:
    """Names the model's quantization if it is not FP8 in 128x128 blocks."""
    match config.get(KEY):
        case None:
            return None
        case {"quant_method": "fp8", **settings}:
            block = settings.get("weight_block_size")
            return "per-tensor FP8" if block is None else _unsupported_block(block)
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            return next(filter(None, map(_unsupported_group, groups.values())), None)
        case {"quant_method": method}:
            return f"the quantization method {method!r}"
        case _:
            return f"a {KEY} without a quant_method"


def describe_quantization(
    config: Mapping[str, Any], stored: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, Any]:
    """`config`, with a `quantization_config` that is true of the `stored` tensors, or with none."""
    described = {key: value for key, value in config.items() if key != KEY}
    quantized = [name for name, x in stored.items() if x.dtype in FP8S]
    if not quantized:
        return described
    for name in quantized:
        if stored[name].dtype != E4M3:
            raise ValueError(
                f"{name!r} is {stored[name].dtype}, but readers of a config.json take FP8 weights "
                f"to be {E4M3}. Quantize to that, or save to a place without a config."
            )
    wide = _wide_modules([name for name, x in stored.items() if x.ndim >= 2], quantized)
    described[KEY] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(TILE),
        "modules_to_not_convert": wide,  # Transformers' name
        "ignored_layers": wide,  # vLLM's
    }
    return described


def _wide_modules(matrices: list[str], quantized: list[str]) -> list[str]:
    """Readers expect FP8 in every linear layer that is not listed, even in a tied head."""
    modules = {name.rpartition(".")[0] for name in matrices if "." in name} | {"lm_head"}
    # Transformers holds all of a layer's experts in one module, and looks only for that one's name.
    modules |= {module for module in _parents(matrices) if module.endswith(("experts", "moe"))}
    return sorted(modules - _parents(quantized))


def _parents(names: list[str]) -> set[str]:
    return {name[:end] for name in names for end, letter in enumerate(name) if letter == "."}


def _unsupported_block(block: Any) -> str | None:
    return None if block in (list(TILE), "128x128") else f"a block size of {block}"


def _unsupported_group(group: Any) -> str | None:
    match group:
        case {"weights": {"type": kind, "num_bits": bits}} if (kind, bits) != ("float", 8):
            return f"{bits}-bit {kind} weights"
        case {"weights": {"symmetric": False}}:
            return "weights with zero points"
        case {"weights": {"strategy": "block", **settings}}:
            return _unsupported_block(settings.get("block_structure"))
        case {"weights": {"strategy": strategy}}:
            return f"per-{strategy} FP8"
        case _:
            return None
