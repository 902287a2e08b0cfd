"""The files of a checkpoint: their names, and which of them a reader takes."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxbf16._checkpoint.tensor_file import Stored, list_tensors

SUFFIX = ".safetensors"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
MISTRAL_CONFIG = "params.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SHARD = re.compile(r"model-\d+-of-\d+(-\d+)?\.safetensors")
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-\d+")
# A Path has one slash left of the two. A single letter is a Windows drive, and "::" chains URLs.
_URL = re.compile(r"\s*(\w+::)*[A-Za-z][\w+.-]+:/")


def local_path(what: str, path: str | os.PathLike[str]) -> Path:
    if _URL.match(text := os.fspath(path)):
        raise ValueError(
            f"{what} must be a local path, got the URL {text!r}. Mount the bucket, or copy the "
            "files to or from a local folder."
        )
    return Path(path).expanduser()


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object, got a {type(content).__name__}")
    return content


def read_index(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no 'weight_map' from tensors to files")
    for name, file in weight_map.items():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{index} puts {name!r} in {file!r}, which is no file of its folder")
    return {name: os.path.normpath(file) for name, file in weight_map.items()}


def find_config(path: Path) -> Path | None:
    """The config.json that describes the checkpoint. A file of any other name may be unrelated."""
    if not path.is_dir() and path.name != SINGLE and not SHARD.fullmatch(path.name):
        return None
    file = (path if path.is_dir() else path.parent) / CONFIG
    return file if file.exists() else None


def find_side_configs(path: Path, tensors: Mapping[str, Stored]) -> list[Path]:
    """The files besides config.json in which Model Optimizer and Mistral declare quantization."""
    names = [MODELOPT_CONFIG] if path.is_dir() or path.name == SINGLE else []
    if any(x.file.name.startswith("consolidated") for x in tensors.values()):
        names.append(MISTRAL_CONFIG)
    files = ((path if path.is_dir() else path.parent) / name for name in names)
    return [file for file in files if file.is_file()]


def find_tensors(path: Path) -> dict[str, Stored]:
    if is_file(path):
        return list_tensors(path)
    if not path.is_dir():
        raise FileNotFoundError(
            f"{path} does not exist. A checkpoint is a local folder or {SUFFIX} file; "
            "huggingface_hub.snapshot_download gives the folder of a model on the hub."
        )
    # Transformers too takes the single file where there are both. Saving relies on this order.
    if is_file(path / SINGLE):
        return list_tensors(path / SINGLE)
    if is_file(path / INDEX):
        return _find_in_shards(path / INDEX)
    # On other systems' disks, macOS puts a hidden "._name" beside each file.
    names = sorted(file.name for file in path.glob(f"[!.]*{SUFFIX}") if is_file(file))
    if len(names) == 1 and not _ONE_OF_SEVERAL.search(names[0]):
        return list_tensors(path / names[0])
    if len(indexes := list(path.glob(f"[!.]*{SUFFIX}.index.json"))) == 1 and is_file(indexes[0]):
        return _find_in_shards(indexes[0])
    found = f"It has {', '.join(names)}" if names else f"Only {SUFFIX} files can be read"
    raise FileNotFoundError(f"{path} has neither {SINGLE} nor {INDEX}. {found}.")


def is_file(path: Path) -> bool:
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(
            f"{path} is a link to {path.readlink()}, which is missing. "
            "To copy a model out of the hub's cache, use `cp -rL`."
        )
    return path.is_file()


def _find_in_shards(index: Path) -> dict[str, Stored]:
    shards: dict[str, dict[str, Stored]] = {}
    tensors = {}
    for name, shard in read_index(index).items():
        file = index.parent / shard
        if shard not in shards:
            if not is_file(file):
                raise FileNotFoundError(f"{file} is missing; {index.name} puts {name!r} in it")
            shards[shard] = list_tensors(file)
        if name not in shards[shard]:
            raise ValueError(f"{file} does not hold {name!r}, though {index.name} says so")
        tensors[name] = shards[shard][name]
    # Other readers take all that a listed file holds, named in the index or not.
    for held in shards.values():
        tensors |= {name: stored for name, stored in held.items() if name not in tensors}
    return tensors
