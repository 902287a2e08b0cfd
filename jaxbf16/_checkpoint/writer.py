"""Writes a checkpoint beside the old one, and then switches readers over in one step."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxbf16._checkpoint.folder import (
    CONFIG,
    INDEX,
    SHARD,
    SINGLE,
    SUFFIX,
    find_config,
    read_index,
    read_json,
)
from jaxbf16._checkpoint.model_config import describe_quantization
from jaxbf16._checkpoint.scales import fit_e8m0
from jaxbf16._checkpoint.staging import flush, locked, publish, staging_folder
from jaxbf16._checkpoint.tensor_file import write_tensors

# One shard is in host memory at a time.
MAX_SHARD_BYTES = 2 * 10**9

# Tensors that go into one file: a weight, with its scale if it has one.
Group = dict[str, np.ndarray]
Shapes = dict[str, jax.ShapeDtypeStruct]
# Files by their path in the folder. Each is a file to copy, or the content of a JSON file.
OtherFiles = Mapping[str, Path | Mapping[str, Any]]


def is_one_file(path: Path) -> bool:
    return path.name.endswith(SUFFIX) and not path.is_dir()


def write_checkpoint(
    path: Path,
    groups: Iterable[Group],
    config: Mapping[str, Any] | None,
    other_files: OtherFiles | None = None,
    check_destination: Callable[[], None] = lambda: None,
) -> None:
    """Writes all of it or nothing. Without `config`, one that is there is brought up to date.

    `check_destination` runs just before the switch, while no other save can change the folder.
    """
    one_file, other_files = is_one_file(path), other_files or {}
    folder, single = (path.parent, path.name) if one_file else (path, SINGLE)
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; give a folder, or a name ending in {SUFFIX}")
    if config is None:
        _present_config(path)  # A damaged one is better found before the long write.
    with staging_folder(folder, single) as staging:
        for name, content in other_files.items():
            _write_file(staging / name, content)
        limit = np.inf if one_file else MAX_SHARD_BYTES
        shards, e8m0_scales = _write_shards(staging, groups, limit)
        with locked(folder):
            check_destination()
            old_shards = set() if one_file else list_shards(folder)
            names = [*other_files, *_name_shards(staging, shards, folder, single)]
            if (config := _present_config(path) if config is None else config) is not None:
                stored = {name: x for shapes in shards.values() for name, x in shapes.items()}
                _write_file(staging / CONFIG, describe_quantization(config, stored, e8m0_scales))
                names.append(CONFIG)  # No rename changes two files, so it goes next to the switch.
            switch = _choose_switch(staging, folder, single)
            publish(staging, folder, [n for n in names if staging / n != switch[0]], switch)
            if not one_file and INDEX not in names:
                (folder / INDEX).unlink(missing_ok=True)
            for name in old_shards.difference(names):
                (folder / name).unlink(missing_ok=True)


def list_shards(folder: Path) -> set[str]:
    """The present checkpoint's shards, and any that an earlier one left behind.

    An index may reach into a subfolder, but what lies there may be another model.
    """
    names = {file.name for file in folder.glob("model-*") if SHARD.fullmatch(file.name)}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        listed = set(read_index(folder / INDEX).values())
        names |= {name for name in listed if name.endswith(SUFFIX) and name == Path(name).name}
    return {name for name in names if not (folder / name).is_dir()}


def _present_config(path: Path) -> dict[str, Any] | None:
    """The config to bring up to date. There is none for one shard, which is not the whole model."""
    file = None if SHARD.fullmatch(path.name) else find_config(path)
    return read_json(file) if file else None


def _write_shards(
    staging: Path, groups: Iterable[Group], limit: float
) -> tuple[dict[Path, Shapes], bool]:
    """Gives what each file holds, and whether E8M0 could hold every scale."""
    shards: dict[Path, Shapes] = {}
    pending: Group = {}
    pending_bytes, e8m0_scales = 0, True

    def write_pending() -> None:
        file = staging / f"{len(shards)}{SUFFIX}"
        write_tensors(file, pending)
        flush(file)
        shards[file] = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in pending.items()}
        pending.clear()

    for group in groups:
        size = sum(x.nbytes for x in group.values())
        if pending and pending_bytes + size > limit:
            write_pending()
            pending_bytes = 0
        pending.update(group)
        pending_bytes += size
        _, *scales = group.values()
        e8m0_scales &= all(map(fit_e8m0, scales))
    write_pending()
    return shards, e8m0_scales


def _name_shards(
    staging: Path, shards: Mapping[Path, Shapes], folder: Path, single: str
) -> list[str]:
    """Names them so that none replaces a file that the old index may point to, and indexes them."""
    if (count := len(shards)) == 1:
        next(iter(shards)).rename(staging / single)
        return [single]
    for attempt in itertools.count():
        tag = f"-{attempt}" if attempt else ""
        names = [f"model-{i + 1:05}-of-{count:05}{tag}{SUFFIX}" for i in range(count)]
        if not any(os.path.lexists(folder / name) for name in names):
            break
    weight_map: dict[str, str] = {}
    size = 0
    for name, (file, shapes) in zip(names, shards.items(), strict=True):
        file.rename(staging / name)
        weight_map |= dict.fromkeys(shapes, name)
        size += sum(x.size * x.dtype.itemsize for x in shapes.values())
    _write_file(staging / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    return [*names, INDEX]


def _choose_switch(staging: Path, folder: Path, single: str) -> tuple[Path, Path]:
    """The one rename that takes readers from the old checkpoint to the new."""
    if (staging / single).exists():
        return staging / single, folder / single
    if (folder / single).is_file() or (folder / single).is_symlink():
        return folder / single, staging / single  # It hides the index for as long as it is there.
    return staging / INDEX, folder / INDEX


def _write_file(file: Path, content: Path | Mapping[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        shutil.copyfile(content, file)
    else:
        file.write_text(json.dumps(content, indent=2) + "\n")
    flush(file)
