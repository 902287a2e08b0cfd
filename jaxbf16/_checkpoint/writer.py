"""Writes a checkpoint beside the old one, and then switches readers over in one step."""

import contextlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxbf16._checkpoint.folder import CONFIG, INDEX, SHARD, SINGLE, SUFFIX, read_index
from jaxbf16._checkpoint.model_config import describe_quantization
from jaxbf16._checkpoint.tensor_file import write_tensors

# One shard is in host memory at a time.
MAX_SHARD_BYTES = 2 * 10**9
_STAGING = ".unfinished-save-"

# Tensors that go into one file: a weight, with its scale if it has one.
Group = dict[str, np.ndarray]
Shapes = dict[str, jax.ShapeDtypeStruct]


def is_one_file(path: Path) -> bool:
    return path.name.endswith(SUFFIX) and not path.is_dir()


def write_checkpoint(path: Path, groups: Iterable[Group], config: Mapping[str, Any] | None) -> None:
    one_file = is_one_file(path)
    folder, single = (path.parent, path.name) if one_file else (path, SINGLE)
    old_shards = set() if one_file else _list_shards(folder)
    with _staging(folder, single) as staging:
        shards = _write_shards(staging, groups, np.inf if one_file else MAX_SHARD_BYTES)
        if config is not None:
            stored = {name: x for shapes in shards.values() for name, x in shapes.items()}
            _write_json(staging / CONFIG, describe_quantization(config, stored))
        if len(shards) == 1:
            next(iter(shards)).rename(staging / single)
            new_shards = []
        else:
            new_shards = _write_index(staging, shards, folder)
        for file in staging.iterdir():
            _flush(file)
        _publish(staging, folder, new_shards, single)
    if not one_file and not new_shards:
        (folder / INDEX).unlink(missing_ok=True)
    for name in old_shards - {single, *new_shards}:
        (folder / name).unlink(missing_ok=True)


def _list_shards(folder: Path) -> set[str]:
    """Those of the present checkpoint, and any that an earlier one left behind."""
    names = {file.name for file in folder.glob("model-*") if SHARD.fullmatch(file.name)}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        names |= {name for name in read_index(folder / INDEX).values() if name.endswith(SUFFIX)}
    return names


@contextlib.contextmanager
def _staging(folder: Path, target: str) -> Iterator[Path]:
    """A hidden folder on the same file system, so that its files can be renamed into place."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; give a folder, or a name ending in {SUFFIX}")
    folder.mkdir(parents=True, exist_ok=True)
    prefix = f"{_STAGING}{target}-"
    for entry in folder.iterdir():
        if entry.name.startswith(prefix):  # from a process that was killed
            shutil.rmtree(entry, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as staging:
        yield Path(staging)


def _write_shards(staging: Path, groups: Iterable[Group], limit: float) -> dict[Path, Shapes]:
    shards: dict[Path, Shapes] = {}
    pending: Group = {}

    def write_pending() -> None:
        file = staging / str(len(shards))
        write_tensors(file, pending)
        shards[file] = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in pending.items()}
        pending.clear()

    for group in groups:
        if pending and sum(x.nbytes for x in (pending | group).values()) > limit:
            write_pending()
        pending.update(group)
    write_pending()
    return shards


def _write_index(staging: Path, shards: Mapping[Path, Shapes], folder: Path) -> list[str]:
    """Names the shards so that none replaces a file that the old index may point to."""
    count = len(shards)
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
    _write_json(staging / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    return names


def _publish(staging: Path, folder: Path, shards: list[str], single: str) -> None:
    """Moves the files in. The last step switches readers over; short of it, all is undone."""
    # No rename changes two files, so the config goes as near to the switch as it can.
    names = [*shards, *(name for name in (INDEX, CONFIG) if (staging / name).exists())]
    if not shards:
        last = staging / single, folder / single
    elif (folder / single).exists():  # it hides the index for as long as it is there
        last = folder / single, staging / single
    else:
        names.remove(INDEX)
        last = staging / INDEX, folder / INDEX
    replaced = [name for name in names if (folder / name).exists()]
    for name in replaced:
        shutil.copy2(folder / name, staging / f"old-{name}")
    try:
        for name in names:
            os.replace(staging / name, folder / name)
        os.replace(*last)
    except BaseException:
        if last[0].exists():
            for name in names:
                if name in replaced:
                    os.replace(staging / f"old-{name}", folder / name)
                else:
                    (folder / name).unlink(missing_ok=True)
        raise
    if os.name == "posix":
        _flush(folder)  # the switch must reach the disk before the old shards leave it


def _write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
