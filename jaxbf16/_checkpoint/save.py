"""`save_checkpoint`: checks the tensors, and brings them to the host one at a time."""

import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxbf16._checkpoint.folder import local_path, read_json
from jaxbf16._checkpoint.scales import scale_names, weight_of_scale
from jaxbf16._checkpoint.tensor_file import DTYPES
from jaxbf16._checkpoint.writer import Group, write_checkpoint
from jaxbf16._core.checks import check_dtype
from jaxbf16._core.dtypes import FP8S
from jaxbf16._core.quantized import TILE, Quantized, check_quantized

Tensor = jax.Array | np.ndarray | Quantized


def save_checkpoint(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Tensor],
    *,
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
) -> None:
    """Writes tensors in the FP8 format of DeepSeek-V3 and Qwen3, bit for bit.

    The scales of a `Quantized` named `up.weight` are written as `up.weight_scale_inv`, in float32.
    If a tensor is sharded over several processes, all of them must make this call, and process 0
    writes. Otherwise call it from one process.

    An interrupted save leaves the old checkpoint whole, so the disk needs room for both. The old
    shards are removed afterwards, and other files, such as a tokenizer, are left alone. Of saves
    that overlap, the last to finish stays. That needs a file system on which `flock` holds among
    the machines that save. On any other, only saves to different files may overlap.

    Args:
        path: A local folder, or one file whose name ends in `.safetensors`. A folder gets shards of
            up to 2 GB and an index if one file would be larger. The host holds one file at a time.
        tensors: A flat mapping from names to arrays, and to weights `[out, in]` as `Quantized` in
            `(128, 128)` blocks.
        config: The model's `config.json`, as a mapping or a path. It is written with a
            `quantization_config` that lists the unquantized layers, or with none if no weight is
            FP8. Its earlier settings are kept while they are true of `tensors`. By default, a
            `config.json` that is there already is brought up to date, if `path` is its folder or
            that folder's `model.safetensors`.

    Raises:
        TypeError: `tensors` is nested, is being traced, or holds an FP8 array without scales.
        ValueError: A path is a URL, a name is one that the format reserves for scales, or a weight
            is not in 128x128 blocks. Or a weight is e5m2 and there is a config, which cannot
            describe that.
        OSError: The files could not be written.
    """
    path = local_path("save_checkpoint: path", path)
    _check_tensors(tensors)
    model_config = _check_config(config)
    groups = (to_host(name, tensor) for name, tensor in tensors.items())
    if not any(map(_spans_processes, jax.tree.leaves(dict(tensors)))):
        write_checkpoint(path, groups, model_config)
        return
    written = False
    try:
        if jax.process_index() == 0:
            write_checkpoint(path, groups, model_config)
            written = True
    finally:
        for _ in groups:  # every process joins every gather, even after a failure to write
            pass
        written = bool(multihost_utils.broadcast_one_to_all(np.int32(written)))
    if not written:
        raise OSError(f"save_checkpoint: process 0 could not write {path}")


def to_host(name: str, tensor: Tensor) -> Group:
    if isinstance(tensor, Quantized):
        return {name: _fetch(tensor.values), scale_names(name)[0]: _fetch(tensor.scales)}
    return {name: _fetch(tensor)}


def _spans_processes(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def _fetch(x: jax.Array | np.ndarray) -> np.ndarray:
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    with jax.enable_x64(True):
        if _spans_processes(x):
            return np.asarray(multihost_utils.process_allgather(x, tiled=True))
        # np.asarray(x) would cache its result in x, and so hold the whole model on the host.
        return np.asarray(jax.device_put(x, x.sharding, may_alias=False))


def _check_tensors(tensors: Any) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"save_checkpoint: tensors must map names to arrays, got {type(tensors).__name__}"
        )
    if not tensors:
        raise ValueError("save_checkpoint: tensors is empty")
    for name, tensor in tensors.items():
        what = f"save_checkpoint: tensors[{name!r}]"
        if not isinstance(name, str):
            raise TypeError(f"{what} must have a string for its name")
        if name == "__metadata__" or weight_of_scale(name) is not None:
            raise ValueError(f"{what} has a name that the format reserves for scales or metadata")
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tensor)):
            raise TypeError(f"{what} is being traced; save outside jit")
        if isinstance(tensor, Quantized):
            check_quantized(what, tensor, [TILE])
            if taken := [scale for scale in scale_names(name) if scale in tensors]:
                raise ValueError(f"{what} needs the name {taken[0]!r} for its scale")
        elif not isinstance(tensor, jax.Array | np.ndarray | np.generic):
            is_nested = isinstance(tensor, Mapping | list | tuple)
            hint = '; flatten a nested tree, with its keys joined by "."' if is_nested else ""
            raise TypeError(
                f"{what} must be an array or a Quantized, got {type(tensor).__name__}{hint}"
            )
        elif tensor.dtype in FP8S:
            raise TypeError(f"{what} is FP8 without scales; pass a Quantized")
        else:
            check_dtype(what, tensor.dtype, [d for d in DTYPES.values() if d not in FP8S])


def _check_config(config: Any) -> Mapping[str, Any] | None:
    if config is None:
        return None
    what = "save_checkpoint: config"
    if isinstance(config, str | os.PathLike):
        return read_json(local_path(what, config))
    if not isinstance(config, Mapping):
        raise TypeError(f"{what} must be a mapping or a path, got {type(config).__name__}")
    try:
        json.dumps(dict(config))
    except TypeError as error:
        raise TypeError(f"{what} must hold only JSON values: {error}") from None
    return config
