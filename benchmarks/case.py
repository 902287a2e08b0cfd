"""What a case is made of. Its baseline is its rival, or else its first contender."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from timer import Contender, Timing

Load = Literal["burst", "sustained"]

ROW, COLUMN, TILE = (1, 128), (128, 1), (128, 128)

INPUT_SETS = 4  # Runs rotate through these, so that no run finds its inputs in L2.

# Clocks wander under the power limit. Contenders that draw the same power take short turns, and so
# share the same clocks. Others need long turns, in which the clocks settle to their own draw.
SHORT_TURN, LONG_TURN = 0.03, 0.25


class Rival(NamedTuple):
    """A baseline that was timed in a process of its own, on the work of the first contender."""

    name: str
    timing: Timing
    memory: int


class Case(NamedTuple):
    name: str
    unit: str  # Of work / seconds / 1e12.
    contenders: list[Contender]
    turn: float = SHORT_TURN
    loads: tuple[Load, ...] = ("sustained",)
    rival: Rival | None = None


class Sizes(NamedTuple):
    """Divides every axis by `shrink`, for a trial run on a small device."""

    shrink: int = 1

    def __call__(self, *shape: int) -> tuple[int, ...]:
        return tuple(size // self.shrink for size in shape)


@functools.partial(jax.jit, static_argnums=1)
def normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
    # Zeros draw less power, and so run faster than real data does.
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape).astype(jnp.bfloat16)


def input_sets(*shapes: tuple[int, ...]) -> list[list[jax.Array]]:
    return [
        [normal(i * len(shapes) + j, shape) for j, shape in enumerate(shapes)]
        for i in range(INPUT_SETS)
    ]


def forward_and_backward(fn: Callable[..., jax.Array], *arguments: Any) -> Any:
    y, pullback = jax.vjp(fn, *arguments[:-1])
    return y, pullback(arguments[-1])


def peak_memory(compiled: Any) -> int:
    """XLA holds a program's arguments, results and temporaries for the whole of its run."""
    use = compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
    return held - use.alias_size_in_bytes


def jitted(
    name: str,
    fn: Callable[..., Any],
    sets: Sequence[Any],
    work: float,
    flags: dict[str, Any] | None = None,
) -> Contender:
    program = jax.jit(lambda sets: [fn(*arguments) for arguments in sets])
    compiled = program.lower(sets).compile(flags)
    return Contender(
        name, functools.partial(compiled, sets), work, len(sets), memory=peak_memory(compiled)
    )


def looped(
    name: str,
    fn: Callable[[Any, Any], Any],
    sets: Sequence[Any],
    work: float,
    result: Any,
    passes: int,
) -> Contender:
    """A launch makes several passes over `sets`, so that quick work outlasts the host's.

    `fn` gets a set and its own last result, which has the shapes of `result`. Reusing those buffers
    keeps the CUDA graph as it is.
    """
    results = [jax.tree.map(jnp.zeros_like, result) for _ in sets]
    once = jax.jit(fn)

    def run_all(sets: Sequence[Any], last: list[Any]) -> Any:
        def one_pass(_: Any, last: list[Any]) -> list[Any]:
            return list(map(once, sets, last))

        return jax.lax.fori_loop(0, passes, one_pass, last), jnp.zeros(0)

    compiled = jax.jit(run_all, donate_argnums=1, keep_unused=True).lower(sets, results).compile()

    def launch() -> jax.Array:
        results[:], done = compiled(sets, results)
        return done  # The next launch takes the results, but this can still be waited for.

    return Contender(name, launch, work, passes * len(sets))


def label(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))
