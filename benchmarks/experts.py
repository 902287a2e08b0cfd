"""The suites of `ragged_dot`, beside dense layers of the same FLOPs."""

import functools
from collections.abc import Iterator
from typing import Any

import deepgemm
import jax
import jax.numpy as jnp
import numpy as np
from case import LONG_TURN, ROW, TILE, Case, Sizes, forward_and_backward, jitted, label, normal
from gemms import with_transposed_scales

import jaxbf16
from jaxbf16 import Quantized, Recipe
from jaxbf16._ops.grouped.gemm import GroupedGemm
from jaxbf16._ops.op import Output

SHAPES = [(4096, 7168), (7168, 2048)]  # N, K.
GROUPS, MEAN_ROWS, SPREAD = 8, 4096, 0.3
SETS = 2

# The faster of XLA's two flags for lax.ragged_dot.
RAGGED_DOT_FLAGS: dict[str, Any] = {"xla_gpu_experimental_use_ragged_dot_grouped_gemm": True}


def drawn_sizes(seed: int, groups: int, mean: int) -> jax.Array:
    """Group sizes within SPREAD of the mean, which add up to `groups * mean`."""
    random = np.random.default_rng(seed)
    changes = (random.uniform(-SPREAD, SPREAD, groups // 2) * mean).round().astype(np.int32)
    return jnp.asarray(mean + random.permutation(np.concatenate([changes, -changes])))


def grouped_gemm(a: Quantized, w: Quantized, sizes: jax.Array) -> jax.Array:
    """The forward product alone."""
    op = GroupedGemm("auto", Output(jnp.dtype(jnp.bfloat16)), w.values.dtype, False, example_ndim=0)
    return op.over(sizes, a.shape[0], *jax.tree.leaves((with_transposed_scales(a), w)))[0]


def dense_gemm(a: Quantized, w: Quantized) -> jax.Array:
    backend: Any = "cuda" if jaxbf16.capabilities().fp8_gemm else "xla"
    return jaxbf16.fp8_gemm(with_transposed_scales(a), w, backend=backend)


def gemm(sizes: Sizes) -> Iterator[Case]:
    for mean, n, k in (sizes(MEAN_ROWS, *shape) for shape in SHAPES):
        m = GROUPS * mean
        sets = [
            (
                with_transposed_scales(jaxbf16.quantize(normal(2 * seed, (m, k)), ROW)),
                jaxbf16.quantize(normal(2 * seed + 1, (GROUPS, n, k)), TILE),
                drawn_sizes(seed, GROUPS, mean),
            )
            for seed in range(SETS)
        ]
        dense, flops = [(a, jax.tree.map(lambda x: x[0], w)) for a, w, _ in sets], 2 * m * n * k
        contenders = [
            jitted("dense", dense_gemm, dense, flops),
            jitted("grouped", grouped_gemm, sets, flops),
        ]
        if deepgemm.is_installed():
            contenders.append(deepgemm.grouped(sets, jax.jit(grouped_gemm)(*sets[0]), flops))
        yield Case(label((m, n, k)), "TFLOP/s", contenders, LONG_TURN / 2, ("burst", "sustained"))


def layer(sizes: Sizes) -> Iterator[Case]:
    def routed(fn: Any, x: jax.Array, w: jax.Array, dy: jax.Array, group_sizes: jax.Array) -> Any:
        return forward_and_backward(lambda x, w: fn(x, w, group_sizes), x, w, dy)

    ways = {
        "ragged_dot": jaxbf16.ragged_dot,
        'wgrad="tile"': functools.partial(jaxbf16.ragged_dot, recipe=Recipe(wgrad="tile")),
    }
    flags = RAGGED_DOT_FLAGS if jax.default_backend() == "gpu" else None
    for mean, n, k in (sizes(MEAN_ROWS, *shape) for shape in SHAPES):
        m = GROUPS * mean
        shapes, flops = [(m, k), (GROUPS, k, n), (m, n)], 6 * m * n * k
        sets = [
            (*(normal(3 * i + j, s) for j, s in enumerate(shapes)), drawn_sizes(i, GROUPS, mean))
            for i in range(SETS)
        ]
        dense = [(x, w[0], dy) for x, w, dy, _ in sets]
        contenders = [
            jitted("dense bf16", functools.partial(forward_and_backward, jnp.dot), dense, flops),
            *(
                jitted(name, functools.partial(routed, fn), sets, flops)
                for name, fn in ways.items()
            ),
            jitted(
                "lax.ragged_dot", functools.partial(routed, jax.lax.ragged_dot), sets, flops, flags
            ),
        ]
        yield Case(label((m, n, k)), "TFLOP/s", contenders, LONG_TURN)


def decoding(sizes: Sizes) -> Iterator[Case]:
    """64 groups averaging 8 rows, quantizing included. The work is reading the weights."""
    groups, mean = 64, 8
    for n, k in (sizes(*shape) for shape in SHAPES):
        w = jaxbf16.quantize(normal(0, (groups, n, k)), TILE)
        arguments = normal(1, (groups * mean, k)), w, drawn_sizes(0, groups, mean)
        stored = jax.jit(lambda x, w, group_sizes: jaxbf16.ragged_dot(x, w.mT, group_sizes))
        as_wide = normal(2, (groups, n, k // 2))
        contenders = [
            jitted("copy", jnp.copy, [(as_wide,)], 2 * as_wide.nbytes),
            jitted("ragged_dot", stored, [arguments], w.values.nbytes),
        ]
        yield Case(label(w.shape), "TB/s", contenders)
