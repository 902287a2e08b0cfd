"""The operands that FP8 served worst in a run: a table, and their course over the steps."""

from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

import jaxbf16

_ROWS, _CURVES = 10, 4
_LABELS = {"error": "error of quantizing", "underflow": "flushed to zero"}


def over_steps(healths: Sequence[jaxbf16.Health]) -> jaxbf16.Health:
    """One `Health`, whose arrays are `[steps, operands]`."""
    return jax.tree.map(lambda *steps: np.stack(steps), *jax.device_get(healths))


def summarize_health(health: jaxbf16.Health) -> str:
    header, rule, *rows = str(health).splitlines()
    title = f"The worst of {len(rows)} FP8 operands, each at its worst step:"
    return "\n".join([title, header, rule, *rows[:_ROWS]])


def plot_health(figure: FigureBase, health: jaxbf16.Health) -> None:
    for axes, (statistic, label) in zip(figure.subplots(1, 2), _LABELS.items(), strict=True):
        curves = getattr(health, statistic)
        for operand in np.argsort(-curves.max(axis=0))[:_CURVES]:
            axes.plot(range(1, len(curves) + 1), curves[:, operand], label=health.names[operand])
        axes.set(xlabel="step", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
