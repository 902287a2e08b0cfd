"""What is measured. Each suite yields cases."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import experts
import gemms
import jax
import jax.numpy as jnp
import llama
import models
import optax
import steps
from case import (
    COLUMN,
    LONG_TURN,
    ROW,
    TILE,
    Case,
    Sizes,
    forward_and_backward,
    input_sets,
    jitted,
    label,
    normal,
)

import jaxbf16
from jaxbf16 import Quantized, Recipe
from jaxbf16._ops.quantize import Quantize

LINEAR_SHAPES = [(8192, 4096, 14336), (8192, 14336, 4096), (8192, 8192, 8192)]  # Tokens, in, out.
NARROW_SHAPES = [(8192, 1024, 1024), (8192, 2048, 2048), (8192, 4096, 4096)]


def both_orientations(x: jax.Array) -> tuple[Quantized, Quantized]:
    """The pass that `matmul` makes over an activation."""
    rows, columns = Quantize("auto", jnp.dtype(jnp.float8_e4m3fn), True, ROW, COLUMN).apply(x)
    return rows, columns.mT


def quantize(sizes: Sizes) -> Iterator[Case]:
    x = normal(0, sizes(32768, 8192))
    ways: dict[str, Callable[[jax.Array], Any]] = {
        "copy": jnp.copy,
        "1x128": lambda x: jaxbf16.quantize(x, ROW),
        "128x1": lambda x: jaxbf16.quantize(x, COLUMN),
        "128x1, transposed": lambda x: jaxbf16.quantize(x, COLUMN).mT,
        "128x128": lambda x: jaxbf16.quantize(x, TILE),
        "128x128, transposed": lambda x: jaxbf16.quantize(x, TILE).mT,
        "both orientations": both_orientations,
    }

    def bytes_moved(fn: Callable[[jax.Array], Any]) -> int:
        return sum(y.size * y.dtype.itemsize for y in [x, *jax.tree.leaves(jax.eval_shape(fn, x))])

    contenders = [jitted(name, fn, [(x,)], bytes_moved(fn)) for name, fn in ways.items()]
    yield Case(label(x.shape), "TB/s", contenders)


def split(sizes: Sizes) -> Iterator[Case]:
    for name, width, nranks in [("half", 8192, 2), ("odd width", 8191, 2), ("eighth", 2048, 8)]:
        [rows], [width] = sizes(65536), sizes(width)
        sets, moved = [(normal(0, (rows, width * nranks)),)], 2 * 2 * rows * width
        sliced = functools.partial(jax.lax.slice_in_dim, start_index=width, limit_index=2 * width)
        contenders = [
            jitted("XLA slice", functools.partial(sliced, axis=1), sets, moved),
            jitted("split", functools.partial(jaxbf16.split, rank=1, nranks=nranks), sets, moved),
        ]
        yield Case(f"{name}: {label((rows, width * nranks))}", "TB/s", contenders)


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


def autocast(sizes: Sizes) -> Iterator[Case]:
    length, hidden, width = sizes(4096, 14336, 4096)
    width = max(width, llama.HEAD_DIM)
    params = llama.random_params(width, hidden)
    x, dy = (normal(seed, (2, length, width)).astype(jnp.float32) for seed in (10, 11))
    flops = 6 * 2 * length * sum(w.size for w in params.values())  # Attention is not counted.
    ways = {"bf16 by hand": llama.by_hand_in_bf16, "autocast": jaxbf16.autocast(llama.block)}
    contenders = [
        jitted(name, functools.partial(forward_and_backward, fn), [(params, x, dy)], flops)
        for name, fn in ways.items()
    ]
    yield Case(f"Llama block, {label(x.shape)}", "TFLOP/s", contenders, LONG_TURN / 2)


def clipping(sizes: Sizes) -> Iterator[Case]:
    """8 float32, 8 bf16 and 8 f16 matrices, and a vector beside each: 1 GB."""
    tree = [
        normal(seed, shape).astype(dtype)
        for seed, dtype in enumerate([jnp.float32, jnp.bfloat16, jnp.float16] * 8)
        for shape in (sizes(4096, 4096), sizes(4096))
    ]
    tree = [leaf / 4096 for leaf in tree]  # Or Optax's f16 squares would overflow.
    moved = 3 * sum(leaf.nbytes for leaf in tree)  # Two reads and a write.
    ways = {"Optax": optax.clip_by_global_norm(1.0), "jaxbf16": jaxbf16.clip_by_global_norm(1.0)}
    contenders = [
        jitted(name, way.update, [(tree, way.init(tree))], moved) for name, way in ways.items()
    ]
    yield Case(f"{len(tree)} leaves", "TB/s", contenders)


SUITES: dict[str, Callable[[Sizes], Iterator[Case]]] = {
    "large_gemm": gemms.large,
    "small_gemm": gemms.small,
    "gradient_gemm": gemms.gradient,
    "auto": gemms.auto,
    "epilogues": gemms.epilogues,
    "decoding": gemms.decoding,
    "cublaslt_call": gemms.cublaslt_call,
    "quantize": quantize,
    "split": split,
    "matmul": functools.partial(matmul, LINEAR_SHAPES),
    "narrow_matmul": functools.partial(matmul, NARROW_SHAPES),
    "grouped_gemm": experts.gemm,
    "experts": experts.layer,
    "expert_decoding": experts.decoding,
    "bf16_gemm": bf16_gemm,
    "autocast": autocast,
    "fp8_autocast": models.training,
    "fp8_decoding": models.decoding,
    "block": steps.block,
    "step": steps.step,
    "clipping": clipping,
}
