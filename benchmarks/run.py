"""Times jaxbf16 against its baselines, and writes JSON and a plot."""

import argparse
import dataclasses
import os
from pathlib import Path

import jax
from case import Case, Load, Sizes
from report import Row, plot, table, write_results
from suites import SUITES
from timer import time_bursts, time_sustained

import jaxbf16


def measure(case: Case, load: Load, seconds: float) -> list[Row]:
    if load == "burst":
        timings = time_bursts(case.contenders)
    else:
        timings = time_sustained(case.contenders, seconds, case.turn)
    pairs = list(zip(case.contenders, timings, strict=True))
    if rival := case.rival:
        stand_in = dataclasses.replace(case.contenders[0], name=rival.name, memory=rival.memory)
        pairs.insert(0, (stand_in, rival.timing))
    rates = [contender.work / timing.seconds / 1e12 for contender, timing in pairs]
    return [
        Row(case.name, c.name, t.seconds * 1e6, t.error, rate, case.unit, rate / rates[0], c.memory)
        for (c, t), rate in zip(pairs, rates, strict=True)
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="a folder")
    parser.add_argument(
        "--seconds", type=float, default=1.5, help="of sustained load for a contender"
    )
    parser.add_argument("--shrink", type=int, default=1, help="divide every axis, for a trial")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}; there are {', '.join(SUITES)}")
    if not arguments.seconds > 0 or not 1 <= arguments.shrink <= 512:
        parser.error("--seconds must be positive, and --shrink from 1 to 512")
    if not (found := jaxbf16.capabilities()).fp8_gemm and arguments.shrink == 1:
        parser.error(f"{found.why}. To try the benchmarks on this device, pass --shrink 32.")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {arguments.out}: {error.strerror}")
    return arguments


def main() -> None:
    # A scanned model in bf16 needs more than JAX's usual share of an H100.
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both names set.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    arguments = parse_arguments()
    title = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
    print(title)
    results: dict[str, list[Row]] = {}
    # PyTorch runs for the whole models, and needs the GPU's memory to be free.
    for suite in sorted(arguments.suites or SUITES, key=lambda name: "whole_model" not in name):
        tables: dict[str, list[Row]] = {}
        for case in SUITES[suite](Sizes(arguments.shrink)):
            for load in case.loads:
                tables.setdefault(f"{suite}, {load}", []).extend(
                    measure(case, load, arguments.seconds)
                )
        for name, rows in tables.items():
            print(f"\n{name}\n{table(rows)}", flush=True)
        results |= tables
        # After each suite, so that an interrupted run keeps what it has measured.
        write_results(results, title, arguments.out / "results.json")

    plot(results, title, arguments.out / "results.png")
    print(f"\nWrote results.json and results.png in {arguments.out}")


if __name__ == "__main__":
    main()
