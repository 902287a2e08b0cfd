"""How the format ties an FP8 weight to its scale."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbf16._checkpoint.tensor_file import Stored
from jaxbf16._core.dtypes import FP8S
from jaxbf16._core.quantized import TILE, scales_shape

# DeepSeek's, which we write, and that of compressed-tensors. Both multiply, despite the name.
SCALE_SUFFIXES = ("_scale_inv", "_scale")
# DeepSeek-V4 and Mistral put these in place of `weight`. Ordinary tensors have such names too.
_MODULE_SCALES = ("scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")


class Pair(NamedTuple):
    values: Stored
    scales: Stored | None


def scale_names(weight: str) -> list[str]:
    """The names that its scale can have. We write the first."""
    return [weight + suffix for suffix in SCALE_SUFFIXES]


def input_scale_names(weight: str) -> list[str]:
    """Where a model with static activations keeps the scale of this weight's input."""
    return _beside(weight, _INPUT_SCALES) or [f"{weight}_{name}" for name in _INPUT_SCALES]


def _beside(weight: str, names: tuple[str, ...]) -> list[str]:
    module, dot, last = weight.rpartition(".")
    return [module + dot + name for name in names] if last == "weight" else []


def weight_of_scale(name: str) -> str | None:
    """The weight whose scale `name` must be. Names such as `logit_scale` are ordinary tensors."""
    weight, _, _ = name.rpartition("_scale")
    is_scale = weight.rpartition(".")[2] == "weight" and name in scale_names(weight)
    return weight if is_scale else None


def pair_with_scales(tensors: Mapping[str, Stored]) -> dict[str, Pair]:
    """Joins each FP8 weight to its scale. A weight or a scale without its partner is an error."""
    scales = {name: _find_scale(x, tensors) for name, x in tensors.items() if x.dtype in FP8S}
    taken = {scale.name for scale in scales.values()}
    pairs = {name: Pair(x, scales.get(name)) for name, x in tensors.items() if name not in taken}
    for name, (stored, _) in pairs.items():
        if (weight := weight_of_scale(name)) is not None:
            problem = f"is {tensors[weight].dtype}, not FP8" if weight in tensors else "is missing"
            raise ValueError(f"{stored} is a scale, but its weight {weight!r} {problem}")
    # We never write these names, so they mark a model in which they always mean a scale.
    if any(name.rpartition(".")[2] in _MODULE_SCALES for name in taken):
        check_no_integer_weights(tensors)
    return pairs


def looks_quantized(x: Stored) -> bool:
    """Whether it could be a quantized weight: FP8, or integers, into which 4 bits are packed."""
    is_packed = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize <= 4
    is_weight = "weight" in x.name.rpartition(".")[2]  # as are `qweight` and `weight_packed`
    return x.dtype in FP8S or (is_packed and is_weight and len(x.shape) >= 2)


def find_integer_weight(tensors: Mapping[str, Stored]) -> Stored | None:
    """The first integer weight that has a scale beside it."""
    integers = (x for x in tensors.values() if looks_quantized(x) and x.dtype not in FP8S)
    return next((x for x in integers if tensors.keys() & _beside(x.name, _MODULE_SCALES)), None)


def check_no_integer_weights(tensors: Mapping[str, Stored]) -> None:
    if weight := find_integer_weight(tensors):
        raise ValueError(
            f"{weight} is {weight.dtype} and has a scale. That looks like packed FP4 or integer "
            "quantization, which is not supported."
        )


def fit_e8m0(scales: np.ndarray) -> bool:
    """Whether each is a power of two in the range of that format."""
    return bool(((np.frexp(scales)[0] == 0.5) & (scales >= 2.0**-127)).all())


def read_scales(scales: Stored) -> np.ndarray:
    raw = scales.read()
    # Some writers store E8M0 exponents as plain bytes.
    return (raw.view(jnp.float8_e8m0fnu) if raw.dtype == np.uint8 else raw).astype(np.float32)


def _find_scale(weight: Stored, tensors: Mapping[str, Stored]) -> Stored:
    names = scale_names(weight.name)
    found = [tensors[name] for name in names if name in tensors]
    if not found:
        names += _beside(weight.name, _MODULE_SCALES)
        found = [tensors[name] for name in names if name in tensors]
    if not found:
        raise ValueError(
            f"{weight} is FP8, but the checkpoint has neither {' nor '.join(map(repr, names))}. "
            "If this file is one of several, load their folder."
        )
    if len(found) > 1:
        raise ValueError(f"{weight} has two scales: {found[0]} and {found[1]}")
    [scale] = found
    # Model Optimizer keeps an axis of one for each side of a block.
    if len(weight.shape) == 2 and len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):
        scale = dataclasses.replace(scale, shape=scale.shape[::2])
    _check_scale(weight, scale)
    return scale


def _check_scale(weight: Stored, scale: Stored) -> None:
    if len(weight.shape) < 2:
        raise ValueError(f"{weight} is FP8 of shape {weight.shape}, and blocks need two axes")
    if not jnp.issubdtype(scale.dtype, jnp.floating) and scale.dtype != np.uint8:
        raise ValueError(f"{scale} must be a float or an E8M0 exponent, got {scale.dtype}")
    if scale.shape != (expected := scales_shape(weight.shape, TILE)):
        raise ValueError(
            f"{scale} must have shape {expected} for a weight of shape {weight.shape} in 128x128 "
            f"blocks, got {scale.shape}{_guess_scheme(weight.shape, scale.shape)}"
        )


def _guess_scheme(weight: tuple[int, ...], scale: tuple[int, ...]) -> str:
    sides = [1, 16, 32, 64, 128, 256, 512]
    blocks = [(r, c) for r in sides for c in sides if scales_shape(weight, (r, c)) == scale]
    if np.prod(scale) == 1:
        scheme = "per-tensor FP8"
    elif scale in (weight[:-1], (*weight[:-1], 1)):
        scheme = "per-channel FP8"
    elif blocks:
        scheme = "a block size of {}x{}".format(*blocks[0])
    else:
        return ""
    return f". That looks like {scheme}, which is not supported."
