"""Results as a table, as JSON and as a plot."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from tabulate import tabulate

import jaxbf16


class Row(NamedTuple):
    case: str
    contender: str
    microseconds: float
    error: float
    rate: float
    unit: str
    relative: float  # The rate over that of the case's baseline.
    memory: int | None


def by_contender(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {row.contender: [r for r in rows if r.contender == row.contender] for row in rows}


def table(rows: Sequence[Row]) -> str:
    headers = ["case", "contender", "us", "error", rows[0].unit, f"over {rows[0].contender}", "MB"]
    lines: list[list[str | float | None]] = [
        [
            r.case,
            r.contender,
            r.microseconds,
            r.error,
            r.rate,
            r.relative,
            r.memory and r.memory / 1e6,
        ]
        for r in rows
    ]
    for name, own in list(by_contender(rows).items())[1:]:
        if len(own) > 1:
            mean = statistics.geometric_mean(row.relative for row in own)
            lines.append(["geometric mean", name, None, None, None, mean, None])
    return tabulate(lines, headers, "github", floatfmt=("", "", ".1f", ".1%", ".5g", ".3f", ".0f"))


def write_results(suites: dict[str, list[Row]], setting: str, path: Path) -> None:
    tables = {suite: [row._asdict() for row in rows] for suite, rows in suites.items()}
    record = {"setting": setting, "jaxbf16": jaxbf16.__version__, "suites": tables}
    path.write_text(json.dumps(record, indent=2) + "\n")


def read_results(path: Path) -> tuple[dict[str, list[Row]], str]:
    """The suites and the setting that `write_results` was given."""
    record = json.loads(path.read_bytes())
    suites = {suite: [Row(**row) for row in rows] for suite, rows in record["suites"].items()}
    return suites, record["setting"]


def plot(suites: dict[str, list[Row]], title: str, path: Path) -> None:
    heights = [len(rows) + 6 for rows in suites.values()]
    figure = Figure(figsize=(9, 0.16 * sum(heights) + 1), layout="constrained")
    figure.suptitle(title)
    grid = figure.add_gridspec(len(suites), height_ratios=heights)
    for i, (suite, rows) in enumerate(suites.items()):
        axes, contenders = figure.add_subplot(grid[i]), by_contender(rows)
        cases, step = list(dict.fromkeys(row.case for row in rows)), 0.85 / len(contenders)
        for j, (name, own) in enumerate(contenders.items()):
            places = [cases.index(row.case) + (j - (len(contenders) - 1) / 2) * step for row in own]
            bars = axes.barh(places, [row.rate for row in own], step, label=name)
            axes.bar_label(bars, [f"{row.relative:.2f}x" for row in own], padding=2, fontsize=7)
        axes.set_yticks(range(len(cases)), cases)
        axes.set(title=suite, xlabel=rows[0].unit, xmargin=0.08)
        axes.invert_yaxis()
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    figure.savefig(path, dpi=120)
