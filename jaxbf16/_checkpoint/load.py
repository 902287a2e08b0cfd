"""`load_checkpoint`: checks all of a checkpoint's headers, then places one tensor at a time."""

import difflib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxbf16._checkpoint.folder import find_config, find_tensors, read_json
from jaxbf16._checkpoint.model_config import unsupported_scheme
from jaxbf16._checkpoint.scales import Pair, pair_with_scales, read_scales
from jaxbf16._core.checks import check_sharding
from jaxbf16._core.dtypes import FP8S
from jaxbf16._core.quantized import TILE, Quantized, sharding_of_scales


def load_checkpoint(
    path: str | os.PathLike[str], *, shardings: Mapping[str, Sharding | None] | None = None
) -> dict[str, jax.Array | Quantized]:
    """Reads a safetensors checkpoint, wide or in blockwise FP8, and keeps its bytes exactly.

    An FP8 weight and its `weight_scale_inv` or `weight_scale` become one `Quantized` `[out, in]`
    under the weight's name, with float32 scales. Use it as `matmul(x, w.mT)`.

    Args:
        path: A model's folder, or one `.safetensors` file.
        shardings: Where to put tensors, by name; the others go to the default device. Scales
            follow their weight, and are replicated along any axis that they do not divide.

    Returns:
        Each tensor by its name.

    Raises:
        FileNotFoundError: The checkpoint or one of its shards is missing.
        ValueError: It is damaged, or is quantized otherwise than in 128x128 blocks of FP8.
        OSError: Another program replaced it meanwhile.
    """
    pairs = survey(Path(path).expanduser())
    shardings = {} if shardings is None else shardings
    _check_shardings(shardings, pairs)
    return {name: _load(pair, shardings.get(name)) for name, pair in pairs.items()}


def survey(path: Path) -> dict[str, Pair]:
    """What a checkpoint holds. This finds every fault, and reads no tensor."""
    tensors = find_tensors(path)
    config = find_config(path)
    if config and (scheme := unsupported_scheme(read_json(config))):
        narrow = [f" for {x}" for x in tensors.values() if x.dtype in FP8S]
        raise ValueError(
            f"{config} declares {scheme}{narrow[0] if narrow else ''}. Only FP8 in 128x128 blocks "
            "is supported: convert the wide model with `python -m jaxbf16 convert`."
        )
    return pair_with_scales(tensors)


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
