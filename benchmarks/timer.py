"""The one timer that every case uses."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

WARM_UP_SECONDS = 1.0  # A GPU's clocks settle lower after about this long under load.
BURST_SECONDS, REST_SECONDS, BURSTS = 0.004, 0.02, 8


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a case's work.

    Attributes:
        launch: Starts `runs` runs without waiting for them.
        work: The FLOPs or bytes of one run.
        wait: Waits for the end of a launch, given what it returned.
        memory: The bytes of a launch's arguments, results and temporaries, if it is compiled.
        fills_queue: Whether a launch has so many kernels that it may wait for the device itself.
    """

    name: str
    launch: Callable[[], Any]
    work: float
    runs: int = 1
    wait: Callable[[Any], Any] = jax.block_until_ready
    memory: int | None = None
    fills_queue: bool = False


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: float  # For one run: the mean or median over turns.
    error: float  # The standard error of the mean, relative to that.


def seconds_per_launch(contender: Contender, launches: int) -> float:
    """From the end of one launch to the end of a later one, with the device's queue never empty.

    A launch that fills the queue returns when it is partly done, so the clock starts before it.
    """
    first = contender.launch()
    last = None if contender.fills_queue else contender.launch()
    contender.wait(first)
    start = time.perf_counter()
    if contender.fills_queue:
        last = contender.launch()
    for _ in range(launches - 1):
        last = contender.launch()
    contender.wait(last)
    return (time.perf_counter() - start) / launches


def launches_in(contender: Contender, seconds: float) -> int:
    seconds_per_launch(contender, 1)  # Compiles.
    per_launch, start = seconds_per_launch(contender, 3), time.perf_counter()
    launched = contender.launch()
    if (share := (time.perf_counter() - start) / per_launch) > 0.8 and not contender.fills_queue:
        print(f"Distrust {contender.name}: the host takes {share:.0%} of a launch's time")
    contender.wait(launched)
    return max(1, round(seconds / per_launch))


def summarized(rounds: Sequence[Sequence[float]], centre: Callable[..., Any]) -> list[Timing]:
    centres, errors = centre(rounds, axis=0), np.std(rounds, axis=0, ddof=1) / np.sqrt(len(rounds))
    return [
        Timing(seconds, error / seconds) for seconds, error in zip(centres, errors, strict=True)
    ]


def time_bursts(contenders: Sequence[Contender]) -> list[Timing]:
    """The median of short turns, each after a rest, so that the power limit has no time to act."""
    launches = [launches_in(contender, BURST_SECONDS) for contender in contenders]

    def burst(contender: Contender, count: int) -> float:
        time.sleep(REST_SECONDS)
        return seconds_per_launch(contender, count) / contender.runs

    return summarized([list(map(burst, contenders, launches)) for _ in range(BURSTS)], np.median)


def time_sustained(contenders: Sequence[Contender], seconds: float, turn: float) -> list[Timing]:
    """Keeps the device busy for `seconds` with each contender, in turns of about `turn` seconds."""
    turn = min(turn, seconds / 2)
    launches = [launches_in(contender, turn) for contender in contenders]

    # Each turn inherits the heat of the one before, so every contender follows every other.
    orders = itertools.cycle(itertools.permutations(range(len(contenders))))

    def one_round() -> list[float]:
        times = {i: seconds_per_launch(contenders[i], launches[i]) for i in next(orders)}
        return [times[i] / contender.runs for i, contender in enumerate(contenders)]

    warm_at = time.perf_counter() + min(WARM_UP_SECONDS, seconds)
    while time.perf_counter() < warm_at:
        one_round()
    return summarized([one_round() for _ in range(round(seconds / turn))], np.mean)
