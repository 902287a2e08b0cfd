"""`python -m jaxbf16 convert`: quantizes a model's folder, one tensor at a time."""

import argparse
import re
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxbf16._checkpoint.folder import CONFIG, INDEX, find_config, read_json
from jaxbf16._checkpoint.load import survey
from jaxbf16._checkpoint.save import to_host
from jaxbf16._checkpoint.selection import (
    caveats_of_config,
    caveats_of_weights,
    choose_weights,
    has_partial_blocks,
)
from jaxbf16._checkpoint.tensor_file import Stored
from jaxbf16._checkpoint.writer import Group, is_one_file, write_checkpoint
from jaxbf16._core.quantized import TILE, Quantized
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.quantize import quantize

_WEIGHT_FILE = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|onnx|onnx_data)$")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="the folder of a bf16, f16 or f32 model")
    parser.add_argument("destination", type=Path, help="the folder to write")
    parser.add_argument("--skip", metavar="REGEX", help="more weights to leave unquantized")
    parser.add_argument(
        "--skip-ragged",
        action="store_true",
        help="leave weights unquantized whose widths are not multiples of 128",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="write into a destination that is not empty"
    )


def convert(
    source: Path, destination: Path, *, skip: str | None, skip_ragged: bool, overwrite: bool
) -> None:
    source, destination = source.expanduser(), destination.expanduser()
    tensors = _wide_tensors(source)
    _check_destination(source, destination, overwrite)
    chosen = choose_weights(tensors, skip, skip_ragged)
    config = _read_config(source)
    for caveat in (*caveats_of_config(config), *caveats_of_weights(tensors, chosen, skip)):
        print(f"warning: {caveat}", file=sys.stderr)
    if config is None:  # one that stays in the destination must describe the new weights
        config = _read_config(destination)
    other_files = _list_other_files(source, destination, {x.file for x in tensors.values()})
    write_checkpoint(destination, _convert_each(tensors, chosen), config)
    for file in other_files:
        (destination / file).parent.mkdir(parents=True, exist_ok=True)
        (destination / file).unlink(missing_ok=True)  # it may be a link into the hub's cache
        shutil.copyfile(source / file, destination / file)
    print(
        f"Wrote {destination}: {len(chosen)} weights in FP8, {len(tensors) - len(chosen)} tensors "
        f"unchanged, and {len(other_files)} other files."
    )


def _read_config(path: Path) -> dict[str, Any] | None:
    return read_json(file) if (file := find_config(path)) else None


def _wide_tensors(source: Path) -> dict[str, Stored]:
    pairs = survey(source)
    for values, scales in pairs.values():
        if scales is not None:
            raise ValueError(f"{source} is quantized already: {values} is FP8")
    return {name: pairs[name].values for name in sorted(pairs, key=_in_order_of_layers)}


def _in_order_of_layers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _check_destination(source: Path, destination: Path, overwrite: bool) -> None:
    if is_one_file(destination) or destination.is_file():
        raise ValueError(f"the destination must be a folder, got the file {destination}")
    if not destination.exists():
        return
    if destination.samefile(source if source.is_dir() else source.parent):
        raise ValueError(f"{destination} holds the source, whose wide weights would be lost")
    if not overwrite and any(not file.name.startswith(".") for file in destination.iterdir()):
        raise ValueError(f"{destination} is not empty; --overwrite replaces the model in it")


@jax.jit
def _quantize_and_measure(weight: jax.Array) -> tuple[Quantized, jax.Array]:
    quantized, wide = quantize(weight, TILE), weight.astype(jnp.float32)
    largest = jnp.abs(wide).max(initial=0.0)  # dividing by it keeps the squares in range
    error = jnp.linalg.norm((dequantize(quantized) - wide) / largest)
    return quantized, jnp.where(largest == 0, 0.0, error / jnp.linalg.norm(wide / largest))


def _convert_each(tensors: Mapping[str, Stored], chosen: Mapping[str, Stored]) -> Iterator[Group]:
    total, width = sum(x.nbytes for x in tensors.values()), max(map(len, tensors))
    with tqdm(total=total, unit="B", unit_scale=True, desc="converting") as progress:
        for name, stored in tensors.items():
            row = f"{name:<{width}}  {' x '.join(map(str, stored.shape)):<15}"
            if name in chosen:
                quantized, error = _quantize_and_measure(stored.read())
                if not jnp.isfinite(quantized.scales).all():
                    raise ValueError(f"{stored} holds inf or NaN")
                progress.write(
                    f"{row}error {error:.2%}{'  ragged' if has_partial_blocks(stored) else ''}"
                )
                yield to_host(name, quantized)
            else:
                if len(stored.shape) > 1:
                    progress.write(f"{row}stays {stored.dtype}")
                yield {name: stored.read()}
            progress.update(stored.nbytes)


def _list_other_files(source: Path, destination: Path, converted: Collection[Path]) -> list[Path]:
    """The tokenizer, licence and so on, but no hidden folder and no other copy of the weights."""
    files = []
    for file in sorted(source.rglob("*")):
        relative = file.relative_to(source)
        hidden = any(part.startswith(".") for part in relative.parent.parts)
        in_destination = any(
            (source / folder).resolve() == destination.resolve() for folder in relative.parents
        )
        rewritten = file in converted or str(relative) in (CONFIG, INDEX)
        if not file.is_file() or hidden or in_destination or rewritten:
            continue
        if _WEIGHT_FILE.search(file.name.removesuffix(".index.json")):
            print(f"{relative} holds weights, and is not copied")
        else:
            files.append(relative)
    return files
