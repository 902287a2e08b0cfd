"""The suites of one dense layer, beside `jnp.dot`."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from case import LONG_TURN, Case, Sizes, forward_and_backward, input_sets, jitted, label

import jaxbf16
from jaxbf16 import Recipe

LINEAR_SHAPES = [(8192, 4096, 14336), (8192, 14336, 4096), (8192, 8192, 8192)]  # Tokens, in, out.
NARROW_SHAPES = [(8192, 1024, 1024), (8192, 2048, 2048), (8192, 4096, 4096)]


def matmul(shapes: Sequence[tuple[int, int, int]], sizes: Sizes) -> Iterator[Case]:
    ways: dict[str, Callable[..., jax.Array]] = {
        "bf16": jnp.dot,
        "matmul": jaxbf16.matmul,
        'wgrad="tile"': functools.partial(jaxbf16.matmul, recipe=Recipe(wgrad="tile")),
    }
    for tokens, k, n in (sizes(*shape) for shape in shapes):
        sets, flops = input_sets((tokens, k), (k, n), (tokens, n)), 6 * tokens * k * n
        contenders = [
            jitted(name, functools.partial(forward_and_backward, fn), sets, flops)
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
