"""`python -m jaxbf16 convert`: takes a model's folder to FP8 or to bf16, one tensor at a time."""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxbf16._checkpoint.folder import find_config, local_path, read_json
from jaxbf16._checkpoint.other_files import plan_other_files
from jaxbf16._checkpoint.save import to_host
from jaxbf16._checkpoint.scales import (
    Pair,
    check_no_integer_weights,
    input_scale_names,
    read_scales,
)
from jaxbf16._checkpoint.selection import (
    Options,
    caveats_of_model,
    caveats_of_weights,
    has_partial_blocks,
    reasons_to_stay_wide,
    summarize,
)
from jaxbf16._checkpoint.survey import survey
from jaxbf16._checkpoint.tensor_file import Stored
from jaxbf16._checkpoint.writer import Group, is_one_file, write_checkpoint
from jaxbf16._core.quantized import BLOCK, TILE, Quantized
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.quantize import quantize


class Conversion(NamedTuple):
    """`convert` gives what to write for one of `tensors`, and a remark for its row of output."""

    tensors: Mapping[str, Stored]
    convert: Callable[[Stored], tuple[Group, str]]
    summary: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="the model's folder")
    parser.add_argument("destination", help="the folder to write")
    parser.add_argument(
        "--to", choices=["fp8", "bf16"], default="fp8", help="the format to write (default: fp8)"
    )
    parser.add_argument("--skip", metavar="REGEX", help="more weights to leave unquantized")
    parser.add_argument("--include", metavar="REGEX", help="more weights to quantize")
    parser.add_argument(
        "--skip-ragged",
        action="store_true",
        help="leave weights unquantized whose widths are not multiples of 128",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="write into a destination that is not empty"
    )


def convert(source: str, destination: str, *, to: str, overwrite: bool, **choices: Any) -> None:
    model, folder = local_path("the source", source), local_path("the destination", destination)
    options = Options(**choices)
    pairs = dict(sorted(survey(model).items(), key=lambda item: _in_order_of_layers(item[0])))
    config = read_json(file) if (file := find_config(model)) else None
    if to == "fp8":
        plan = _plan_fp8(model, pairs, config, options)
    else:
        plan = _plan_bf16(model, pairs, options)
    check_destination = functools.partial(_check_destination, model, folder, overwrite)
    check_destination()
    weight_files = {x.file for pair in pairs.values() for x in pair if x is not None}
    other_files = plan_other_files(model, folder, weight_files, overwrite)
    write_checkpoint(folder, _convert_each(plan), config, other_files, check_destination)
    print(f"Wrote {folder}: {len(other_files)} other files, {plan.summary}")


def _in_order_of_layers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _check_destination(source: Path, destination: Path, overwrite: bool) -> None:
    if is_one_file(destination) or destination.is_file():
        raise ValueError(f"the destination must be a folder, got the file {destination}")
    if not destination.exists():
        return
    if destination.samefile(source if source.is_dir() else source.parent):
        raise ValueError(f"{destination} holds the source, whose weights would be lost")
    if not overwrite and any(not file.name.startswith(".") for file in destination.iterdir()):
        raise ValueError(f"{destination} is not empty; --overwrite replaces the model in it")


def _convert_each(plan: Conversion) -> Iterator[Group]:
    total, width = sum(x.nbytes for x in plan.tensors.values()), max(map(len, plan.tensors))
    with tqdm(total=total, unit="B", unit_scale=True, desc="converting") as progress:
        for name, stored in plan.tensors.items():
            group, remark = plan.convert(stored)
            if len(stored.shape) > 1:
                # `progress.write` draws the bar again each time, which is slow for small tensors.
                progress.clear()
                print(f"{name:<{width}}  {' x '.join(map(str, stored.shape)):<15}{remark}")
            yield group
            progress.update(stored.nbytes)


def _plan_fp8(
    source: Path, pairs: Mapping[str, Pair], config: Mapping[str, Any] | None, options: Options
) -> Conversion:
    for values, scales in pairs.values():
        if scales is not None:
            raise ValueError(
                f"{source} is quantized already: {values} is FP8. --to bf16 widens it."
            )
    tensors = {name: pair.values for name, pair in pairs.items()}
    wide = reasons_to_stay_wide(tensors, config, options)
    for caveat in (*caveats_of_model(tensors, config), *caveats_of_weights(tensors, wide, options)):
        print(f"warning: {caveat}", file=sys.stderr)

    def convert(stored: Stored) -> tuple[Group, str]:
        if stored.name in wide:
            return {stored.name: stored.read()}, f"stays {stored.dtype}: {wide[stored.name]}"
        quantized, error = _quantize_and_measure(stored.read())
        if not jnp.isfinite(quantized.scales).all():
            raise ValueError(f"{stored} holds inf or NaN")
        remark = f"error {error:.2%}{'  ragged' if has_partial_blocks(stored) else ''}"
        return to_host(stored.name, quantized), remark

    counts = f"{len(tensors) - len(wide)} weights in FP8, and {len(wide)} tensors unchanged."
    return Conversion(tensors, convert, "\n".join([counts, *summarize(tensors, wide)]))


@jax.jit
def _quantize_and_measure(weight: jax.Array) -> tuple[Quantized, jax.Array]:
    quantized, wide = quantize(weight, TILE), weight.astype(jnp.float32)
    largest = jnp.abs(wide).max(initial=0.0)  # dividing by it keeps the squares in range
    error = jnp.linalg.norm((dequantize(quantized) - wide) / largest)
    return quantized, jnp.where(largest == 0, 0.0, error / jnp.linalg.norm(wide / largest))


def _plan_bf16(source: Path, pairs: Mapping[str, Pair], options: Options) -> Conversion:
    if options != Options():
        raise ValueError("--skip, --include and --skip-ragged go with --to fp8, not with --to bf16")
    scales = {name: pair.scales for name, pair in pairs.items() if pair.scales is not None}
    if not scales:
        raise ValueError(f"{source} has no FP8 weight to widen")
    dropped = {scale for name in scales for scale in input_scale_names(name) if scale in pairs}
    tensors = {name: pair.values for name, pair in pairs.items() if name not in dropped}
    check_no_integer_weights(tensors)

    def convert(stored: Stored) -> tuple[Group, str]:
        if stored.name not in scales:
            return {stored.name: stored.read()}, f"stays {stored.dtype}"
        wide, is_exact = _widen(stored, read_scales(scales[stored.name]))
        return {stored.name: wide}, "exact" if is_exact else "rounded to the nearest bf16"

    summary = f"{len(scales)} weights in bf16, and {len(tensors) - len(scales)} tensors unchanged."
    note = f" {len(dropped)} scales of FP8 inputs are left out." if dropped else ""
    return Conversion(tensors, convert, summary + note)


def _widen(stored: Stored, scales: np.ndarray) -> tuple[np.ndarray, bool]:
    """`dequantize`'s arithmetic, by rows of blocks. Unlike XLA, NumPy keeps subnormal numbers."""
    values, wide, is_exact = stored.read(), np.empty(stored.shape, jnp.bfloat16), True
    for *batch, row in np.ndindex(scales.shape[:-1]):
        rows = (*batch, slice(row * BLOCK, (row + 1) * BLOCK))
        by_column = np.repeat(scales[*batch, row], BLOCK)[: stored.shape[-1]]
        with np.errstate(over="ignore", invalid="ignore"):
            product = values[rows].astype(np.float32) * by_column
            wide[rows] = product
        rounded = wide[rows].astype(np.float32)
        if not np.isfinite(rounded).all():
            raise ValueError(f"{stored} holds inf or NaN, or is too large for bf16")
        is_exact &= np.array_equal(rounded, product)
    return wide, is_exact
