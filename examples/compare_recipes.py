"""Trains one model in bf16 and with several FP8 settings, and compares the held-out losses.

A seed decides the first weights, and all runs see the same batches. bf16 always has two seeds or
more, and so shows how far chance alone moves the loss. With several seeds, each gap has its
standard error. The defaults suit an H100.

    python examples/compare_recipes.py
    python examples/compare_recipes.py --settings FP8 full-scales bf16-dgrad bf16-wgrad e5m2 head
    python examples/compare_recipes.py --settings FP8 head+adamw --seeds 2 --keep runs/
"""

import argparse
import functools
import hashlib
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from lm.batches import cut_batches
from lm.health import summarize_health
from lm.mesh import Shards, make_mesh
from lm.model import BF16_LAYERS, Model, count_parameters, fp8_layers
from lm.paths import local_folder
from lm.presets import Sizes, choose_attention, choose_head_dim
from lm.records import Records
from lm.report import check_plot_path
from lm.text import read_paths, read_standard_library
from lm.training import Run, train
from matplotlib.figure import Figure
from tabulate import tabulate

from jaxbf16 import Recipe

SIZES = Sizes(steps=2000, width=1024, layers=8, batch=16, seq_len=512)
FP8 = fp8_layers(Recipe())
# Each changes one thing from the default FP8. A name with "adamw" has bf16 parameters too.
SETTINGS = {
    "FP8": FP8,
    "tile-wgrad": fp8_layers(Recipe(wgrad="tile")),
    "bf16-wgrad": fp8_layers(Recipe(wgrad="bf16")),
    "bf16-dgrad": fp8_layers(Recipe(dgrad="bf16")),
    "forward-only": fp8_layers(Recipe(dgrad="bf16", wgrad="bf16")),
    "bf16-attention": FP8._replace(linear=BF16_LAYERS.linear),
    "bf16-swiglu": FP8._replace(swiglu=BF16_LAYERS.swiglu, moe=BF16_LAYERS.moe),
    "full-scales": fp8_layers(Recipe(power_of_two=False)),
    "e5m2": fp8_layers(Recipe(gradient_dtype=jnp.float8_e5m2)),
    "head": FP8._replace(head=Recipe()),
    "adamw": FP8,
    "head+adamw": FP8._replace(head=Recipe()),
}
TOLERANCE = 0.0025  # Of bf16's held-out loss.
WINDOWS = 40  # A curve is a running mean, over 1 / WINDOWS of the steps.


def compare(runs: Mapping[str, Sequence[Run]]) -> str:
    """Each setting's held-out losses. Their mean is set against bf16's on the same seeds."""
    baseline = np.array([run.held_out_loss for run in runs["bf16"]])
    bounds = {
        f"within {TOLERANCE:.2%}": TOLERANCE,
        "within bf16's spread": np.ptp(baseline) / baseline[0],
    }

    def cells(seeds: Sequence[Run]) -> list[str]:
        losses, same_seeds = np.array([run.held_out_loss for run in seeds]), baseline[: len(seeds)]
        gaps = (losses - same_seeds) / same_seeds.mean()
        error = f" ± {gaps.std(ddof=1) / len(gaps) ** 0.5:.2%}" if len(gaps) > 1 else ""
        in_bf16 = np.array([run.loss_in_bf16 for run in seeds], float)
        verdicts = ["yes" if abs(gaps.mean()) <= bound else "no" for bound in bounds.values()]
        of_evaluation = (losses - in_bf16).mean() / same_seeds.mean()
        return [_listed(losses), f"{gaps.mean():+.2%}{error}", f"{of_evaluation:+.2%}", *verdicts]

    rows = [[name, *cells(seeds)] for name, seeds in runs.items() if name != "bf16"]
    headers = ["setting", "held-out loss", "over bf16", "from evaluating in FP8", *bounds]
    return tabulate([["bf16", _listed(baseline)], *rows], headers, disable_numparse=True)


def _listed(losses: Iterable[float]) -> str:
    return ", ".join(f"{loss:.4f}" for loss in losses)


def plot(runs: Sequence[Run], title: str) -> Figure:
    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    figure.suptitle(title, parse_math=False)  # A `$` in a file's name starts no formula.
    losses, gaps = figure.subplots(1, 2)
    window = max(1, len(runs[0].losses) // WINDOWS)
    curves = [np.convolve(run.losses, np.ones(window) / window, "valid") for run in runs]
    steps = np.arange(window, window + len(curves[0]))
    for run, curve in zip(runs, curves, strict=True):
        losses.plot(
            steps, curve, linewidth=1, label=f"{run.name}: held-out {run.held_out_loss:.4f}"
        )
        gaps.plot(steps, 100 * (curve / curves[0] - 1), linewidth=1)
    losses.set(xlabel="step", ylabel=f"training loss, nats per byte (mean of {window} steps)")
    gaps.set(xlabel="step", ylabel=f"% over {runs[0].name}")
    losses.legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in vars(SIZES).items():
        option = f"--{name.replace('_', '-')}"
        parser.add_argument(option, type=int, default=default, help="default: %(default)s")
    add, defaults = parser.add_argument, list(SETTINGS)[:3]
    add("--settings", nargs="+", choices=SETTINGS, default=defaults, help="default: %(default)s")
    add("--seeds", type=int, choices=range(1, 10), default=1, metavar="N", help="for each setting")
    add("--experts", type=int, default=0, metavar="N", help="in each block; by default, none")
    add("--text", type=Path, nargs="+", help="files or folders; default: Python's standard library")
    add("--monitor", action="store_true", help="show the operands that each setting hurts most")
    add("--keep", type=local_folder, metavar="FOLDER", help="save each run there, and repeat none")
    add("--plot", type=Path, default="recipes.png", help="default: %(default)s")
    arguments, device = parser.parse_args(argv), jax.devices()[0]
    try:
        check_plot_path(arguments.plot)
        sizes = Sizes(**{name: getattr(arguments, name) for name in vars(SIZES)})
        corpus = read_paths(arguments.text) if arguments.text else read_standard_library()
        attention = choose_head_dim(device), choose_attention(device)
        model = Model(sizes.width, sizes.layers, *attention, arguments.experts)
        batches = cut_batches(corpus.text, batch=sizes.batch, seq_len=sizes.seq_len, seed=0)
        conditions = vars(sizes) | vars(model) | {"text": hashlib.sha256(corpus.text).hexdigest()}
        records = arguments.keep and Records(arguments.keep, conditions)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    def run(name: str, seed: int) -> Run:
        options = {
            "in_bf16": "adamw" in name,
            "monitor": arguments.monitor and name in SETTINGS,
            "evaluate_in_bf16": name in SETTINGS,
        }
        layers, label = SETTINGS.get(name, BF16_LAYERS), f"{name}, seed {seed}"
        afresh = functools.partial(
            train, label, layers, model, batches, steps=sizes.steps, seed=seed, **options
        )
        result = records.recall_or_train(label, afresh) if records else afresh()
        print(f"{label}: held-out loss {result.held_out_loss:.4f}", file=sys.stderr)
        if result.health:
            print(summarize_health(result.health))
        return result

    seeds = {"bf16": max(arguments.seeds, 2)} | dict.fromkeys(arguments.settings, arguments.seeds)
    with jax.set_mesh(make_mesh(Shards(1, 1), [device])):
        parameters = count_parameters(model)
        runs = {name: [run(name, seed) for seed in range(count)] for name, count in seeds.items()}

    passes = sizes.steps / len(batches.training)
    print(title := f"{parameters:,} parameters, {passes:.2f} passes over {corpus.name}")
    print(compare(runs))
    plot([*itertools.chain(*runs.values())], title).savefig(arguments.plot)
    print(f"Saved the loss curves to {arguments.plot}")


if __name__ == "__main__":
    main()
