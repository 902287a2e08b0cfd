"""Draws the README's plot of whole models, from what run.py measured beside torchao.

python benchmarks/run.py whole_model whole_model_adamw
python benchmarks/overview.py benchmark-results/results.json --out docs/speed.png
"""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from report import Row, read_results

FLOAT32, ADAMW = "whole_model, sustained", "whole_model_adamw, sustained"
MODELS = {"Small": "Qwen3-1.7B's sizes", "Wide": "Eight layers of Llama-3-8B"}
OURS, OTHERS = "#1f5fa8", "#a6a6a6"

# The suite, the contender and the colour of each bar, from the top.
BARS = {
    "JAX in bf16": (FLOAT32, "bf16", OTHERS),
    "PyTorch with torchao's FP8": (FLOAT32, "torchao", OTHERS),
    "jaxbf16.autocast": (FLOAT32, "autocast", OURS),
    "jaxbf16's layers": (FLOAT32, "our layers", OURS),
    "The same with bf16 parameters": (ADAMW, "our layers", OURS),
}


def speeds_of(model: str, suites: dict[str, list[Row]]) -> list[float]:
    speeds = {
        (suite, row.contender): row.relative
        for suite, rows in suites.items()
        for row in rows
        if row.case == f"{model}, unrolled"
    }
    if missing := [f"{c} in {s}" for s, c, _ in BARS.values() if (s, c) not in speeds]:
        raise ValueError(f"the results for {model} lack {'; '.join(missing)}")
    return [speeds[suite, contender] for suite, contender, _ in BARS.values()]


def draw(axes: Axes, title: str, speeds: list[float]) -> None:
    bars = axes.barh(list(BARS), speeds, color=[color for *_, color in BARS.values()])
    axes.bar_label(bars, fmt="{:.2f}x", padding=3)
    axes.set(title=title, xticks=[], xmargin=0.18)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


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
    try:
        speeds = {title: speeds_of(model, suites) for model, title in MODELS.items()}
    except ValueError as error:
        parser.error(str(error))

    figure = Figure(figsize=(9, 2.6), dpi=110, layout="constrained")
    figure.suptitle(f"Training speed over torchao's ({setting})")
    for axes, title in zip(figure.subplots(1, len(speeds), sharey=True), speeds, strict=True):
        draw(axes, title, speeds[title])
    axes.invert_yaxis()
    figure.savefig(arguments.out)


if __name__ == "__main__":
    main()
