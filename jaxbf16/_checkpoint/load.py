"""`load_checkpoint`: checks all of a checkpoint's headers, then places one tensor at a time."""

import difflib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxbf16._checkpoint.folder import (
    find_config,
    find_side_configs,
    find_tensors,
    local_path,
    read_json,
)
from jaxbf16._checkpoint.model_config import is_our_description
from jaxbf16._checkpoint.scales import (
    Pair,
    check_no_integer_weights,
    find_integer_weight,
    is_narrow,
    pair_with_scales,
    read_scales,
    scale_names,
)
from jaxbf16._checkpoint.schemes import KEY, find_settings, unsupported, unsupported_anywhere
from jaxbf16._core.checks import check_sharding
from jaxbf16._core.dtypes import FP8S
from jaxbf16._core.quantized import TILE, Quantized, sharding_of_scales


def load_checkpoint(
    path: str | os.PathLike[str], *, shardings: Mapping[str, Sharding | None] | None = None
) -> dict[str, jax.Array | Quantized]:
    """Reads a safetensors checkpoint, wide or in blockwise FP8, and keeps its bytes exactly.

    An FP8 weight and its scale, such as `weight_scale_inv`, become one `Quantized` `[out, in]`
    under the weight's name, with float32 scales. Use it as `matmul(x, w.mT)`.

    Args:
        path: A model's local folder, or one `.safetensors` file.
        shardings: Where to put tensors, by name; the others go to the default device. Scales
            follow their weight, and are replicated along any axis that they do not divide.

    Returns:
        Each tensor by its name.

    Raises:
        FileNotFoundError: The checkpoint or one of its shards is missing.
        ValueError: It is damaged, or is quantized otherwise than in 128x128 blocks of FP8.
        OSError: Another program replaced it meanwhile.
    """
    pairs = survey(local_path("load_checkpoint: path", path))
    shardings = {} if shardings is None else shardings
    _check_shardings(shardings, pairs)
    return {name: _load(pair, shardings.get(name)) for name, pair in pairs.items()}


def survey(path: Path) -> dict[str, Pair]:
    """What a checkpoint holds. This finds every fault, and reads no tensor."""
    tensors = find_tensors(path)
    file = find_config(path)
    config = read_json(file) if file else {}
    narrow = sorted(filter(is_narrow, tensors.values()), key=lambda x: x.dtype not in FP8S)

    def refuse(declaring: Path | None, scheme: str | None) -> None:
        if scheme:
            raise ValueError(
                f"{declaring} declares {scheme}{f' for {narrow[0]}' if narrow else ''}. Only FP8 "
                "in 128x128 blocks is supported: convert the wide model with "
                "`python -m jaxbf16 convert`."
            )

    refuse(file, unsupported(config.get(KEY)))
    # Settings elsewhere are often left over in a model that has been widened or saved again.
    is_foreign = bool(narrow) and not is_our_description(config)
    if is_foreign or find_integer_weight(tensors):
        refuse(file, unsupported_anywhere(config))
    if is_foreign and find_settings(config):
        check_no_integer_weights(tensors)
    # Saving leaves these files as they are, so they do not speak for scales named as ours are.
    elif is_foreign and not all(scale_names(x.name)[0] in tensors for x in narrow):
        for side_config in find_side_configs(path, tensors):
            refuse(side_config, unsupported_anywhere(read_json(side_config)))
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
