"""The suites of one dense layer, beside `jnp.dot`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from case import LONG_TURN, Case, Sizes, forward_and_backward, input_sets, jitted, label, looped
from timer import Contender

import jaxbf16
from jaxbf16 import Recipe

LINEAR_SHAPES = [(8192, 4096, 14336), (8192, 14336, 4096), (8192, 8192, 8192)]  # Tokens, in, out.
NARROW_SHAPES = [(8192, 1024, 1024), (8192, 2048, 2048), (8192, 4096, 4096)]
NARROW_PASSES = 16  # At a width of 1024, one pass ends before the host has launched the next.


def matmul(sizes: Sizes) -> Iterator[Case]:
    return _layer_cases(LINEAR_SHAPES, sizes, jitted)


def narrow_matmul(sizes: Sizes) -> Iterator[Case]:
    def contender(name: str, fn: Callable[..., Any], sets: Any, flops: float) -> Contender:
        result = jax.eval_shape(fn, *sets[0])
        return looped(name, lambda inputs, _: fn(*inputs), sets, flops, result, NARROW_PASSES)

    return _layer_cases(NARROW_SHAPES, sizes, contender)


def _layer_cases(
    shapes: Sequence[tuple[int, int, int]], sizes: Sizes, contender: Callable[..., Contender]
) -> Iterator[Case]:
    ways: dict[str, Callable[..., jax.Array]] = {
        "bf16": jnp.dot,
        "matmul": jaxbf16.matmul,
        'wgrad="tile"': functools.partial(jaxbf16.matmul, recipe=Recipe(wgrad="tile")),
    }
    for tokens, k, n in (sizes(*shape) for shape in shapes):
        sets, flops = input_sets((tokens, k), (k, n), (tokens, n)), 6 * tokens * k * n
        contenders = [
            contender(name, functools.partial(forward_and_backward, fn), sets, flops)
            for name, fn in ways.items()
        ]
        yield Case(label((tokens, k, n)), "TFLOP/s", contenders, LONG_TURN)


def bf16_gemm(sizes: Sizes) -> Iterator[Case]:
    [n] = sizes(8192)
    sets = input_sets((n, n), (n, n))
    contenders = [
        jitted("jnp.dot", lambda a, b: jnp.dot(a, b.T), sets, 2 * n**3),
        jitted("bf16_gemm", jaxbf16.bf16_gemm, sets, 2 * n**3),
    ]
    yield Case(label((n, n, n)), "TFLOP/s", contenders)
