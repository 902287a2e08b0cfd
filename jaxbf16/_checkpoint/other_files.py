"""The files beside a model's weights: which of them `convert` copies, and that it harms none."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxbf16._checkpoint.folder import (
    CONFIG,
    INDEX,
    MISTRAL_CONFIG,
    MODELOPT_CONFIG,
    SINGLE,
    find_config,
    is_file,
    read_json,
)
from jaxbf16._checkpoint.model_config import describe_quantization
from jaxbf16._checkpoint.schemes import find_settings
from jaxbf16._checkpoint.staging import UNFINISHED, check_replaceable
from jaxbf16._checkpoint.writer import OtherFiles, list_shards

_WEIGHT_FILE = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|onnx|onnx_data)$")


def plan_other_files(
    source: Path, destination: Path, converted: Collection[Path], overwrite: bool
) -> OtherFiles:
    """The tokenizer, licence and so on, but no hidden folder and no other copy of the weights."""
    files = list(_walk(source, destination, [source.resolve()])) if source.is_dir() else []
    planned: dict[str, Path | dict[str, Any]] = {}
    for file in files:
        name = file.relative_to(source).as_posix()
        if _WEIGHT_FILE.search(name.removesuffix(".index.json")):
            if file not in converted and name != INDEX:
                print(f"{name} holds weights, and is not copied")
        elif not (file.is_file() if file.name.startswith(".") else is_file(file)):
            print(f"{name} is not a file, and is not copied")
        elif name == MODELOPT_CONFIG:
            print(f"{name} describes the source's quantization, and is not copied")
        elif not overwrite and os.path.lexists(destination / name):
            print(f"{name} is in the destination already, and stays as it is")
        elif name != CONFIG:
            check_replaceable(destination, name)
            planned[name] = _without_quantization(file) if name == MISTRAL_CONFIG else file
    if os.path.lexists(destination / MODELOPT_CONFIG):
        print(
            f"warning: the destination's {MODELOPT_CONFIG} describes another model, and stays. "
            "Remove it, or other programs may misread the new one.",
            file=sys.stderr,
        )
    _check_source_survives(
        [*converted, *files, find_config(source) or source], destination, planned
    )
    return planned


def _walk(folder: Path, destination: Path, parents: list[Path]) -> Iterator[Path]:
    """Follows links to folders. `parents` are the real paths of the folders that led here."""
    for entry in sorted(folder.iterdir()):
        # The root of a volume has a lost+found, which only the superuser may list.
        if entry.name in (".git", "lost+found") or entry.name.startswith(UNFINISHED):
            continue
        if not entry.is_dir():
            yield entry
        elif not entry.name.startswith(".") and (real := entry.resolve()) != destination.resolve():
            if any(parent.is_relative_to(real) for parent in parents):
                raise ValueError(f"cannot copy {entry}: it is a link to {real}, which holds it")
            yield from _walk(entry, destination, [*parents, real])


def _without_quantization(file: Path) -> Path | dict[str, Any]:
    try:
        content = read_json(file)
    except ValueError as error:  # The name is a common one, so this may be any program's file.
        print(f"{error}. It is copied as it is.")
        return file
    return describe_quantization(content, {}, False) if find_settings(content) else file


def _check_source_survives(files: Iterable[Path], destination: Path, planned: OtherFiles) -> None:
    """Refuses if a file of the source is, or is a link through, one that would be replaced."""
    names = {SINGLE, INDEX, CONFIG, *list_shards(destination), *planned}
    replaced = {_identity(destination / n): n for n in names if os.path.lexists(destination / n)}
    for file in files:
        for name in filter(None, map(replaced.get, map(_identity, _chain_of_links(file)))):
            if planned.get(name) != file:  # A file that is replaced by its own copy loses nothing.
                raise ValueError(
                    f"the source's {file} is {destination / name}, and would be lost. "
                    "Choose another destination."
                )


def _chain_of_links(file: Path) -> Iterator[Path]:
    if not file.exists():
        return
    yield file
    while file.is_symlink():
        yield (file := file.parent.resolve() / file.readlink())


def _identity(entry: Path) -> tuple[int, int, str]:
    """Is the same by whatever path the folder is reached, but differs between hard links."""
    folder = entry.parent.stat()
    return folder.st_dev, folder.st_ino, entry.name
