"""The ways in which a model's settings declare quantization, and which of them can be read."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxbf16._core.quantized import TILE

KEY = "quantization_config"
# The second is compressed-tensors' old name. Mistral, MLX and Model Optimizer use the third.
_KEYS = (KEY, "compression_config", "quantization")
# These tell such settings from others of the same name, such as an audio codec's.
_MARKS = ("quant_method", "quant_algo", "qformat_weight", "load_in_4bit", "load_in_8bit")

WIDE_FORMATS = ("bf16", "bfloat16", "fp16", "float16", "fp32", "float32")


def is_settings(key: str, value: Any) -> bool:
    if key not in _KEYS or not isinstance(value, Mapping):
        return False
    return any(map(value.get, _MARKS)) or all(map(value.get, ("bits", "group_size")))


def expert_keys(section: Mapping[str, Any]) -> tuple[str, ...]:
    """Where DeepSeek-V4 and MiMo give their experts a format. MiMo's key has other uses too."""
    return ("expert_dtype", "store_dtype") if "quant_method" in section else ("expert_dtype",)


def sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The config, and all that is nested in it, such as a multimodal model's `text_config`."""
    yield config
    for value in config.values():
        if isinstance(value, Mapping):
            yield from sections(value)


def find_settings(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """All the settings of quantization in a config, starting with the outermost."""
    items = (item for section in sections(config) for item in section.items())
    return [value for key, value in items if is_settings(key, value)]


def unsupported_anywhere(config: Mapping[str, Any]) -> str | None:
    """Names the first quantization in a config that is not FP8 in 128x128 blocks."""
    for section in sections(config):
        for key in expert_keys(section):
            if section.get(key) not in (None, "fp8", *WIDE_FORMATS):
                return f"{key} {section[key]!r}"
    return next(filter(None, map(unsupported, find_settings(config))), None)


def unsupported(settings: Any) -> str | None:
    """Names the quantization if it is not FP8 in 128x128 blocks."""
    match settings:
        case {"quant_method": "fp8"}:
            block = settings.get("weight_block_size")
            return "per-tensor FP8" if block is None else _unsupported_block(block)
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            return next(filter(None, map(_unsupported_group, groups.values())), None)
        case {"quant_method": "quark", "global_quant_config": _}:
            weights = (part["weight"] for part in sections(settings) if part.get("weight"))
            return next(filter(None, map(_unsupported_by_quark, weights)), None)
        case {"quant_algo": str(algorithm)} | {"quantization": {"quant_algo": str(algorithm)}}:
            is_blockwise = algorithm.upper() in ("FP8_PB_WO", "FP8_BLOCK_SCALES")
            return None if is_blockwise else f"the modelopt algorithm {algorithm!r}"
        case {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK"}:
            return _unsupported_block([settings.get(f"block_size_{s}") for s in ("out", "in")])
        case {"qformat_weight": "fp8_e4m3"}:
            return "per-tensor FP8"
        case {"qformat_weight": name} | {"quant_method": name}:
            return f"the quantization method {name!r}"
        case {"bits": bits}:
            return f"{bits}-bit weights"
        case {"load_in_4bit": True} | {"load_in_8bit": True}:
            return "the quantization method 'bitsandbytes'"
        case _:
            return f"a {KEY} without a quant_method" if settings else None


def _unsupported_block(block: Any) -> str | None:
    return None if block in (list(TILE), TILE, "128x128") else f"a block size of {block}"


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


def _unsupported_by_quark(weight: Any) -> str | None:
    match weight:
        case {"dtype": "fp8_e4m3", "qscheme": "per_block"}:
            return _unsupported_block(weight.get("block_size"))
        case {"dtype": dtype, "qscheme": scheme}:
            return f"quark's {dtype} weights, {scheme}"
        case _:
            return "the quantization method 'quark', in several stages"
