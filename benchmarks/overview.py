"""Draws the README's plot from what run.py measured.

python benchmarks/run.py narrow_matmul matmul large_gemm
python benchmarks/overview.py benchmark-results/results.json --out docs/speed.png
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from report import Row, by_contender, read_results

NARROW, WIDE, GEMMS = "narrow_matmul, sustained", "matmul, sustained", "large_gemm, sustained"
OURS, OURS_TOO, OTHERS = "#1f5fa8", "#7fb2e5", "#a6a6a6"


def draw_layers(axes: Axes, rows: Sequence[Row]) -> None:
    (_, baseline), *recipes = by_contender(rows).items()
    shapes = [row.case.split(" x ") for row in baseline]  # Tokens, in, out.
    for (name, own), offset, color in zip(recipes, (-0.2, 0.2), (OURS, OURS_TOO), strict=True):
        speeds = [row.relative for row in own]
        bars = axes.bar([i + offset for i in range(len(own))], speeds, 0.4, label=name, color=color)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(shapes)), [f"{k}\nx {n}" for _, k, n in shapes])
    axes.axhline(1, color="black", linestyle="--", linewidth=0.8, label="bf16")
    axes.set(title=f"A linear layer on {shapes[0][0]} tokens, forward and backward", ymargin=0.2)
    axes.set(xlabel="the weight's shape", ylabel="speed over bf16")
    axes.legend(loc="upper left", ncols=3, frameon=False)


def draw_gemms(axes: Axes, rows: Sequence[Row]) -> None:
    rates = {
        name: statistics.geometric_mean(row.rate for row in own)
        for name, own in by_contender(rows).items()
    }
    names = sorted(rates, key=rates.__getitem__)
    colors = [OURS if name == "ours" else OTHERS for name in names]
    bars = axes.bar(names, [rates[name] for name in names], color=colors)
    axes.bar_label(bars, fmt="%.0f", fontsize=8)
    axes.set(title="Large GEMMs", ylabel="TFLOP/s", ymargin=0.2)
    axes.set_xlabel(f"geometric mean over {len(rows) // len(names)} shapes")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, nargs="+", help="one results.json, or several")
    parser.add_argument("--out", type=Path, required=True, help="the image to write")
    arguments = parser.parse_args(argv)
    suites: dict[str, list[Row]] = {}
    for path in arguments.results:
        try:
            own, setting = read_results(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is not a results.json of run.py: {error!r}")
        suites |= own
    if missing := [suite for suite in (NARROW, WIDE, GEMMS) if suite not in suites]:
        parser.error(f"the results lack these suites: {'; '.join(missing)}")

    figure = Figure(figsize=(10, 3.8), dpi=110, layout="constrained")
    figure.suptitle(f"{setting}, under sustained load")
    layers, gemms = figure.subplots(1, 2, width_ratios=[3, 2])
    draw_layers(layers, suites[NARROW] + suites[WIDE])
    draw_gemms(gemms, suites[GEMMS])
    figure.savefig(arguments.out)


if __name__ == "__main__":
    main()
