"""`python -m jaxbf16 convert`: quantizes a model's folder, one tensor at a time."""

import argparse
import math
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxbf16._amp.skip import is_skipped_by_default
from jaxbf16._checkpoint.folder import CONFIG, SUFFIX, find_config, read_json
from jaxbf16._checkpoint.load import survey
from jaxbf16._checkpoint.save import to_host
from jaxbf16._checkpoint.tensor_file import Stored
from jaxbf16._checkpoint.writer import Group, is_one_file, write_checkpoint
from jaxbf16._ops.checks import FLOATS
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.quantize import quantize
from jaxbf16._ops.quantized import BLOCK, TILE, Quantized

# Matrices that no matmul reads: per-head norms, and T5's table of position biases.
_NOT_LINEAR = re.compile(r"(norm|_bias)\.weight$")
_WEIGHT_FILE = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|onnx|onnx_data)$")
# Transformers builds these from Conv1D modules, which have no FP8 form there.
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt")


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
    tensors = _wide_tensors(source)
    _check_destination(source, destination, overwrite)
    chosen = _choose_weights(tensors, skip, skip_ragged)
    config_file = find_config(source)
    config = read_json(config_file) if config_file else None
    if config is None:
        _warn(f"{source} has no {CONFIG}, without which only load_checkpoint reads the result")
    elif config.get("model_type") in _TRANSPOSED_MODELS:
        _warn(f"{config['model_type']} stores weights [in, out], and they stay so: use w, not w.mT")
    if ragged := [x for x in chosen.values() if _is_ragged(x)]:
        _warn(
            f"{len(ragged)} of {len(chosen)} weights are ragged, such as {ragged[0].name} "
            f"{ragged[0].shape}: a width is not a multiple of {BLOCK}. jaxbf16 reads them exactly, "
            "but Transformers may misread or refuse them. --skip-ragged leaves them unquantized."
        )
    other_files = _list_other_files(source, destination)
    write_checkpoint(destination, _convert_each(tensors, chosen), config)
    for file in other_files:
        (destination / file).parent.mkdir(parents=True, exist_ok=True)
        (destination / file).unlink(missing_ok=True)  # it may be a link into the hub's cache
        shutil.copyfile(source / file, destination / file)
    print(
        f"Wrote {destination}: {len(chosen)} weights in FP8, {len(tensors) - len(chosen)} tensors "
        f"unchanged, and {len(other_files)} other files."
    )


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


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


def _is_ragged(weight: Stored) -> bool:
    return any(side % BLOCK for side in weight.shape)


def _choose_weights(
    tensors: Mapping[str, Stored], skip: str | None, skip_ragged: bool
) -> dict[str, Stored]:
    try:
        skipped = [_NOT_LINEAR, *([re.compile(skip)] if skip else [])]
    except re.error as error:
        raise ValueError(f"--skip {skip!r} is not a regular expression: {error}") from None
    candidates = {
        name: x
        for name, x in tensors.items()
        if x.dtype in FLOATS
        and not is_skipped_by_default(name)
        and not any(pattern.search(name) for pattern in skipped)
        and not (skip_ragged and _is_ragged(x))
    }
    if stacked := [x for name, x in candidates.items() if len(x.shape) > 2 and "expert" in name]:
        _warn(f"stacked experts, such as {stacked[0].name}, have no fixed layout and stay wide")
    chosen = {n: x for n, x in candidates.items() if len(x.shape) == 2 and n.endswith(".weight")}
    if not chosen:
        raise ValueError(
            f"none of the {len(tensors)} tensors is left to quantize: that takes a matrix named "
            "<module>.weight, which is not an embedding, a head or a router, and is not skipped"
        )
    return chosen


@jax.jit
def _quantize_and_measure(weight: jax.Array) -> tuple[Quantized, jax.Array]:
    quantized, wide = quantize(weight, TILE), weight.astype(jnp.float32)
    largest = jnp.abs(wide).max(initial=0.0)  # dividing by it keeps the squares in range
    error = jnp.linalg.norm((dequantize(quantized) - wide) / largest)
    return quantized, jnp.where(largest == 0, 0.0, error / jnp.linalg.norm(wide / largest))


def _convert_each(tensors: Mapping[str, Stored], chosen: Mapping[str, Stored]) -> Iterator[Group]:
    sizes = {name: math.prod(x.shape) * x.dtype.itemsize for name, x in tensors.items()}
    width = max(map(len, tensors))
    with tqdm(total=sum(sizes.values()), unit="B", unit_scale=True, desc="converting") as progress:
        for name, stored in tensors.items():
            row = f"{name:<{width}}  {' x '.join(map(str, stored.shape)):<15}"
            if name in chosen:
                quantized, error = _quantize_and_measure(stored.read())
                if not jnp.isfinite(quantized.scales).all():
                    raise ValueError(f"{stored} holds inf or NaN")
                progress.write(f"{row}error {error:.2%}{'  ragged' if _is_ragged(stored) else ''}")
                yield to_host(name, quantized)
            else:
                if len(stored.shape) > 1:
                    progress.write(f"{row}stays {stored.dtype}")
                yield {name: stored.read()}
            progress.update(sizes[name])


def _list_other_files(source: Path, destination: Path) -> list[Path]:
    """The tokenizer, licence and so on, but no hidden folder and no other copy of the weights."""
    files = []
    for file in sorted(source.rglob("*")):
        relative = file.relative_to(source)
        hidden = any(part.startswith(".") for part in relative.parent.parts)
        in_destination = any(
            (source / folder).resolve() == destination.resolve() for folder in relative.parents
        )
        if not file.is_file() or hidden or in_destination or relative == Path(CONFIG):
            continue
        if not _WEIGHT_FILE.search(file.name.removesuffix(".index.json")):
            files.append(relative)
        elif not (file.parent == source and file.name.startswith("model") and SUFFIX in file.name):
            print(f"{relative} holds weights, and is not copied")
    return files
