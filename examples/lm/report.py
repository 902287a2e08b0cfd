"""The summary table and the plot of the loss curves."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lm.health import plot_health
from lm.training import Run

_FINAL_STEPS = 10


def summarize(runs: Sequence[Run]) -> str:
    """A row for each run, with its speed over the first one's. Losses are in nats for each byte."""
    rows = [f"{'':6}{'first loss':>12}{'final loss':>12}{'held-out':>12}{'tokens/s':>12}   speed"]
    for run in runs:
        final_loss = statistics.fmean(run.losses[-_FINAL_STEPS:])
        speed = run.tokens_per_second / runs[0].tokens_per_second
        rows.append(
            f"{run.name:6}{run.losses[0]:12.3f}{final_loss:12.3f}{run.held_out_loss:12.3f}"
            f"{run.tokens_per_second:12,.0f}{speed:7.2f}x"
        )
    return "\n".join(rows)


def check_plot_path(path: Path) -> None:
    """Raises now if saving would fail after training."""
    if path.is_dir():
        raise ValueError(f"--plot: {path} is a folder; name a file, such as {path / 'loss.png'}")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot: {path} must end in an image format, such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"--plot: the folder {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--plot: {path} is not writable")


def plot_losses(runs: Sequence[Run], title: str) -> Figure:
    """Under the losses, a run that was monitored gets a row for its worst operands."""
    healths = [run.health for run in runs if run.health]
    figure = Figure(figsize=(8, 4.5 + 3.5 * len(healths)), dpi=150, layout="constrained")
    top, *rows = figure.subfigures(1 + len(healths), squeeze=False).flat
    for row, health in zip(rows, healths, strict=True):
        plot_health(row, health)
    axes = top.subplots()
    for index, run in enumerate(runs):
        label = (
            f"{run.name}: held-out {run.held_out_loss:.3f}, {run.tokens_per_second:,.0f} tokens/s"
        )
        # The curves nearly coincide, so the one underneath is thicker.
        linewidth = 2.5 if index == 0 else 1
        axes.plot(range(1, len(run.losses) + 1), run.losses, label=label, linewidth=linewidth)
    # The title holds file names, in which a `$` starts no formula.
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="step", ylabel="training loss (nats per byte)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
