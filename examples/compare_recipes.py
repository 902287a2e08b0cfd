"""Trains one model in FP8 with each `wgrad`, and twice in bf16, and compares the held-out losses.

All runs see the same batches of Python's standard library. The second bf16 run starts from other
weights, and so shows how far chance alone moves the loss. The defaults suit an H100.

    python examples/compare_recipes.py
"""

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from lm.batches import cut_batches
from lm.mesh import Shards, make_mesh
from lm.model import BF16_LAYERS, Model, count_parameters, fp8_layers
from lm.presets import Sizes, choose_attention, choose_head_dim
from lm.report import check_plot_path
from lm.text import read_standard_library
from lm.training import Run, train
from matplotlib.figure import Figure
from tabulate import tabulate

from jaxbf16 import Recipe

SIZES = Sizes(steps=2000, width=1024, layers=8, batch=16, seq_len=512)
RECIPES = {
    "FP8": Recipe(),
    'FP8, wgrad="tile"': Recipe(wgrad="tile"),
    'FP8, wgrad="bf16"': Recipe(wgrad="bf16"),
}
TOLERANCE = 0.0025  # Of bf16's held-out loss.
WINDOWS = 40  # A curve is a running mean, over a window of which the run holds so many.


def compare(runs: Sequence[Run]) -> str:
    """A table of held-out losses. The first two runs are those in bf16."""
    gaps = [run.held_out_loss / runs[0].held_out_loss - 1 for run in runs]
    bounds = {f"within {TOLERANCE:.2%}": TOLERANCE, "within bf16's spread": abs(gaps[1])}
    rows = []
    for i, (run, gap) in enumerate(zip(runs, gaps, strict=True)):
        verdicts = ["yes" if abs(gap) <= bound else "no" for bound in bounds.values()]
        rows.append([run.name, run.held_out_loss, gap, *(verdicts if i > 1 else ["", ""])])
    headers = ["run", "held-out loss", "over bf16", *bounds]
    return tabulate(rows, headers, floatfmt=("", ".4f", "+.2%"))


def plot(runs: Sequence[Run], title: str) -> Figure:
    figure = Figure(figsize=(10, 4), dpi=110, layout="constrained")
    figure.suptitle(title)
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
    parser.add_argument("--plot", type=Path, default="recipes.png", help="default: %(default)s")
    arguments, device = vars(parser.parse_args(argv)), jax.devices()[0]
    try:
        check_plot_path(path := arguments.pop("plot"))
        sizes, corpus = Sizes(**arguments), read_standard_library()
        model = Model(sizes.width, sizes.layers, choose_head_dim(device), choose_attention(device))
        batches = cut_batches(corpus.text, batch=sizes.batch, seq_len=sizes.seq_len, seed=0)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    run = functools.partial(train, model=model, batches=batches, steps=sizes.steps)
    with jax.set_mesh(make_mesh(Shards(1, 1), [device])):
        parameters = count_parameters(model)
        runs = [run("bf16", BF16_LAYERS, seed=0), run("bf16, other weights", BF16_LAYERS, seed=1)]
        runs += [run(name, fp8_layers(r), seed=0) for name, r in RECIPES.items()]

    print(title := f"{parameters:,} parameters, {len(corpus.text):,} bytes of {corpus.name}")
    print(compare(runs))
    plot(runs, title).savefig(path)
    print(f"Saved the loss curves to {path}")


if __name__ == "__main__":
    main()
