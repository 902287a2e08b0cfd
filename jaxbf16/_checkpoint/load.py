"""`load_checkpoint`: checks all of a checkpoint's headers, then places one tensor at a time."""

import difflib
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxbf16._checkpoint.folder import local_path
from jaxbf16._checkpoint.scales import Pair, read_scales
from jaxbf16._checkpoint.survey import survey
from jaxbf16._core.checks import check_sharding
from jaxbf16._core.quantized import TILE, Quantized, sharding_of_scales


def load_checkpoint(
    path: str | os.PathLike[str], *, shardings: Mapping[str, Sharding | None] | None = None
) -> dict[str, jax.Array | Quantized]:
    """Reads a safetensors checkpoint, unquantized or in blockwise FP8.

    An FP8 weight and its scale, such as `weight_scale_inv`, become one `Quantized` in 128x128
    blocks, under the weight's name. Public models store weights as `[out, in]`, so multiply with
    `matmul(x, w.mT)`. A scale may be in any shard, and may be any float or E8M0 (as `F8_E8M0` or
    `U8`). It becomes float32, which rounds only float64. Every other tensor keeps its dtype and its
    bytes, a 64-bit one too.

    All headers are checked first. Then the tensors are read one at a time, and each process reads
    only its own devices' parts.

    Args:
        path: A model's local folder, or one `.safetensors` file. From a folder, this takes
            `model.safetensors`, or else the shards in `model.safetensors.index.json`, or else its
            only `.safetensors` file or its only index.
        shardings: Where to put tensors, by name. The others go to the default device. Scales follow
            their weight, and are replicated along any axis that they do not divide.

    Returns:
        Each tensor by its name.

    Raises:
        FileNotFoundError: The checkpoint or one of its shards is missing.
        ValueError: `path` is a URL, a file is damaged, a scale is missing or has the wrong shape,
            or `shardings` does not fit the tensors. Or the checkpoint has another scheme, which the
            error names: another block size, per-tensor or per-channel FP8, FP4 experts, or a method
            such as AWQ. Settings are found at any depth of `config.json`.
        OSError: Another program replaced a file during the load. The result never mixes two
            checkpoints.
    """
    pairs = survey(local_path("load_checkpoint: path", path))
    shardings = {} if shardings is None else shardings
    _check_shardings(shardings, pairs)
    return {name: _load(pair, shardings.get(name)) for name, pair in pairs.items()}


def _check_shardings(shardings: Any, pairs: Mapping[str, Pair]) -> None:
    what = "load_checkpoint: shardings"
    if not isinstance(shardings, Mapping):
        raise TypeError(f"{what} must map names to shardings, got {type(shardings).__name__}")
    for name, sharding in shardings.items():
        if name not in pairs:
            nearest = difflib.get_close_matches(str(name), pairs, n=1)
            hint = f"; the nearest is {nearest[0]!r}" if nearest else ""
            raise ValueError(f"{what} names {name!r}, which the checkpoint does not have{hint}")
        if sharding is not None:
            stored = pairs[name].values
            check_sharding(f"{what}[{name!r}]", sharding, str(stored), stored.shape)


def _load(pair: Pair, sharding: Sharding | None) -> jax.Array | Quantized:
    values = _place(pair.values.read, pair.values.shape, sharding)
    if pair.scales is None:
        return values
    scales = read_scales(pair.scales)
    sharding = sharding and sharding_of_scales(sharding, scales.shape)
    return Quantized(values, _place(scales.__getitem__, scales.shape, sharding), TILE)


def _place(
    read: Callable[[Any], np.ndarray], shape: tuple[int, ...], sharding: Sharding | None
) -> jax.Array:
    with jax.enable_x64(True):  # or else JAX narrows 64-bit tensors without a word
        if sharding is None:
            array = jax.device_put(read(...))
        else:
            array = jax.make_array_from_callback(shape, sharding, read)
    # Transfers are asynchronous, and each holds its host copy until it ends.
    return jax.block_until_ready(array)
