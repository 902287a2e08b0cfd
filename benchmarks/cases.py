"""What is measured. Each suite yields cases, and a case's first contender is its baseline."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama
import optax
from bare_cublaslt import BareCublasLt
from timer import Contender

import jaxbf16
from jaxbf16 import Quantized, Recipe
from jaxbf16._ops.quantize import Quantize

ROW, COLUMN, TILE = (1, 128), (128, 1), (128, 128)

GEMM_SHAPES = [  # M, N, K: DeepSeek-V3's layers, a square, and Llama-3-8B's MLP.
    (4096, 2112, 7168),
    (4096, 24576, 1536),
    (4096, 32768, 512),
    (4096, 7168, 16384),
    (4096, 4096, 7168),
    (4096, 7168, 2048),
    (8192, 8192, 8192),
    (8192, 14336, 4096),
    (8192, 4096, 14336),
    (14336, 4096, 8192),
]
LINEAR_SHAPES = [(8192, 4096, 14336), (8192, 14336, 4096), (8192, 8192, 8192)]  # Tokens, in, out.
NARROW_SHAPES = [(8192, 1024, 1024), (8192, 2048, 2048), (8192, 4096, 4096)]
INPUT_SETS = 4  # Runs rotate through these, so that no run finds its inputs in L2.

# Clocks wander under the power limit. Contenders that draw the same power take short turns, and so
# share the same clocks. Others need long turns, in which the clocks settle to their own draw.
SHORT_TURN, LONG_TURN = 0.03, 0.25


class Case(NamedTuple):
    name: str
    unit: str  # Of work / seconds / 1e12.
    contenders: list[Contender]
    turn: float = SHORT_TURN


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


def jitted(name: str, fn: Callable[..., Any], sets: Sequence[Any], work: float) -> Contender:
    program = jax.jit(lambda sets: [fn(*arguments) for arguments in sets])
    compiled = program.lower(sets).compile()
    use: Any = compiled.memory_analysis()
    memory = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
    return Contender(name, functools.partial(compiled, sets), work, len(sets), memory=memory)


def label(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def bare_cublaslt(sets: Sequence[Sequence[Quantized]], flops: float) -> Contender:
    library = BareCublasLt()
    results = [jnp.zeros((a.shape[0], b.shape[0]), jnp.bfloat16) for a, b in sets]
    launches = [library.plan(a, b, out) for (a, b), out in zip(sets, results, strict=True)]

    def launch_all() -> Any:
        for launch in launches:
            launch()
        return library.record()

    library.wait(launch_all())
    if not jnp.allclose(results[0], jaxbf16.fp8_gemm(*sets[0]), rtol=1e-2, atol=1e-2):
        raise RuntimeError("bare cuBLASLt and fp8_gemm disagree")
    return Contender("bare cuBLASLt", launch_all, flops, len(sets), library.wait)


def with_column_major_scales(values: jax.Array, scales: jax.Array, b: Quantized) -> jax.Array:
    """Bare cuBLASLt gets its scales in this layout, as `fp8_gemm` does from a traced `quantize`."""
    return jaxbf16.fp8_gemm(Quantized(values, scales.T, ROW), b)


def fp8_gemm(sizes: Sizes) -> Iterator[Case]:
    for m, n, k in (sizes(*shape) for shape in GEMM_SHAPES):
        wide, flops = input_sets((m, k), (n, k)), 2 * m * n * k
        stored = [(jaxbf16.quantize(a), jaxbf16.quantize(b, TILE)) for a, b in wide]
        laid_out = [(a.values, a.scales.T, b) for a, b in stored]
        can_call = jaxbf16.capabilities().fp8_gemm and k % 512 == 0
        contenders = [
            *([bare_cublaslt(stored, flops)] if can_call else []),
            jitted("fp8_gemm, same layout", with_column_major_scales, laid_out, flops),
            jitted("fp8_gemm, row-major scales", jaxbf16.fp8_gemm, stored, flops),
        ]
        yield Case(label((m, n, k)), "TFLOP/s", contenders)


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


def forward_and_backward(fn: Callable[..., jax.Array], *arguments: jax.Array) -> Any:
    y, pullback = jax.vjp(fn, *arguments[:-1])
    return y, pullback(arguments[-1])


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
    params = {
        name: normal(seed, shape).astype(jnp.float32) * shape[0] ** -0.5 + (len(shape) == 1)
        for seed, (name, shape) in enumerate(llama.shapes(width, hidden).items())
    }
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
    "fp8_gemm": fp8_gemm,
    "quantize": quantize,
    "split": split,
    "matmul": functools.partial(matmul, LINEAR_SHAPES),
    "narrow_matmul": functools.partial(matmul, NARROW_SHAPES),
    "bf16_gemm": bf16_gemm,
    "autocast": autocast,
    "clipping": clipping,
}
