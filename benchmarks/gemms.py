"""The suites that set our GEMM beside cuBLASLt's and DeepGEMM's."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import deepgemm
import jax
import jax.numpy as jnp
from bare_cublaslt import BareCublasLt
from case import LONG_TURN, ROW, TILE, Case, Sizes, input_sets, jitted, label, looped, normal
from gemm_shapes import LARGE, OTHER_MODELS, SMALL
from jax.typing import DTypeLike
from timer import Contender

import jaxbf16
from jaxbf16 import Quantized

# A pass is one CUDA graph of many products, each with operands and a result of its own, so that
# none is found in L2. XLA makes no graph of fewer than five.
FEWEST_RUNS, MOST_RUNS, PASS_SECONDS = 5, 48, 5e-4
LAUNCH_SECONDS = 4e-3  # A launch repeats its pass, until it outlasts the host's work for the next.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operands:
    """Scales of 1x128 blocks are held transposed, for every contender reads them so."""

    x: jax.Array
    w: jax.Array
    a: Quantized
    b: Quantized

    def quantized(self) -> tuple[Quantized, Quantized]:
        return with_transposed_scales(self.a), with_transposed_scales(self.b)


def with_transposed_scales(q: Quantized) -> Quantized:
    return dataclasses.replace(q, scales=q.scales.T) if q.block == ROW else q


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_operands(seed: int, shape: tuple[int, ...], b_block: tuple[int, int]) -> Operands:
    m, n, k = shape
    x, w = normal(2 * seed, (m, k)), normal(2 * seed + 1, (n, k))
    a, b = jaxbf16.quantize(x), jaxbf16.quantize(w, b_block)
    return Operands(x, w, with_transposed_scales(a), with_transposed_scales(b))


class Product:
    """One shape's operands, and contenders that multiply them."""

    def __init__(
        self, shape: Sequence[int], b_block: tuple[int, int] = TILE, dtype: DTypeLike = jnp.bfloat16
    ) -> None:
        m, n, k = self.shape = tuple(max(size, 1) for size in shape)
        self.name, self.flops, self.dtype = label(self.shape), 2 * m * n * k, dtype
        seconds = max(self.flops / 1.4e15, (m + n) * k / 3e12)
        runs = min(max(round(PASS_SECONDS / seconds), FEWEST_RUNS), MOST_RUNS)
        self.passes = math.ceil(LAUNCH_SECONDS / runs / max(seconds, 5e-6))
        if not jaxbf16.capabilities().fp8_gemm:
            runs = self.passes = 1
        self.sets = [random_operands(seed, self.shape, b_block) for seed in range(runs)]

    def contender(self, name: str, fn: Callable[[Operands, jax.Array], jax.Array]) -> Contender:
        result = jax.ShapeDtypeStruct(self.shape[:2], self.dtype)
        return looped(name, fn, self.sets, self.flops, result, self.passes)

    def fp8(self, name: str, backend: Any, accumulates: bool = False, **options: Any) -> Contender:
        def gemm(operands: Operands, last: jax.Array) -> jax.Array:
            return jaxbf16.fp8_gemm(
                *operands.quantized(),
                out_dtype=self.dtype,
                accumulate=last if accumulates else None,
                backend=backend if jaxbf16.capabilities().fp8_gemm else "xla",
                **options,
            )

        return self.contender(name, gemm)

    def bf16(self) -> Contender:
        return self.contender(
            "bf16", lambda o, _: jaxbf16.bf16_gemm(o.x, o.w, out_dtype=self.dtype)
        )

    def against_all(self) -> Case:
        contenders = [self.fp8("cuBLASLt", "cublaslt"), self.bf16(), self.fp8("ours", "cuda")]
        if deepgemm.is_installed():
            expected = jaxbf16.fp8_gemm(*self.sets[0].quantized(), out_dtype=self.dtype)
            contenders.append(
                deepgemm.contender([(o.a, o.b) for o in self.sets], expected, self.flops)
            )
        return Case(self.name, "TFLOP/s", contenders, LONG_TURN, ("burst", "sustained"))


def large(sizes: Sizes) -> Iterator[Case]:
    return (Product(sizes(*shape)).against_all() for shape in LARGE)


def small(sizes: Sizes) -> Iterator[Case]:
    return (Product(sizes(*shape)).against_all() for shape in SMALL)


def gradient(sizes: Sizes) -> Iterator[Case]:
    """The weight gradient's pairing: both operands in 1x128 blocks, and a float32 result."""
    return (Product(sizes(*shape), ROW, jnp.float32).against_all() for shape in LARGE)


def auto(sizes: Sizes) -> Iterator[Case]:
    for name, shape in OTHER_MODELS.items():
        product = Product(sizes(*shape))
        contenders = [product.fp8("cuBLASLt", "cublaslt"), product.fp8("auto", "auto")]
        yield Case(f"{name}: {product.name}", "TFLOP/s", contenders, loads=("burst",))


def epilogues(sizes: Sizes) -> Iterator[Case]:
    for shape in (sizes(64, 7168, 2048), sizes(4096, 7168, 2048), sizes(8192, 8192, 8192)):
        bias = normal(0, shape[1:2])
        ways: dict[str, tuple[DTypeLike, dict[str, Any]]] = {
            "bias and GELU": (jnp.bfloat16, {"bias": bias, "activation": "gelu"}),
            "bf16 accumulate": (jnp.bfloat16, {"accumulates": True}),
            "float32 accumulate": (jnp.float32, {"accumulates": True}),
        }
        for name, (dtype, options) in ways.items():
            product = Product(shape, TILE, dtype)
            backends = {"cuBLASLt": "cublaslt", "ours": "cuda", "auto": "auto"}
            contenders = [product.fp8(*pair, **options) for pair in backends.items()]
            yield Case(f"{name}: {product.name}", "TFLOP/s", contenders, loads=("burst",))


def decoding(sizes: Sizes) -> Iterator[Case]:
    """`matmul` with a stored weight, beside the GEMM alone. The work is reading that weight."""
    for shape in ((m, n, k) for n, k in [(4096, 7168), (14336, 4096)] for m in (1, 16, 64, 128)):
        product = Product(sizes(*shape))
        contenders = [
            product.fp8("fp8_gemm", "auto"),
            product.contender("matmul", lambda o, _: jaxbf16.matmul(o.x, o.b.mT)),
            product.contender(
                "quantize, then fp8_gemm", lambda o, _: jaxbf16.fp8_gemm(jaxbf16.quantize(o.x), o.b)
            ),
            product.bf16(),
        ]
        weight_bytes = product.sets[0].b.values.size
        contenders = [dataclasses.replace(c, work=weight_bytes) for c in contenders]
        yield Case(product.name, "TB/s", contenders, loads=("burst",))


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


def cublaslt_call(sizes: Sizes) -> Iterator[Case]:
    """What XLA and our handler add to cuBLASLt, which is the other suites' baseline."""
    on_hopper = jaxbf16.capabilities().fp8_gemm
    gemm = functools.partial(jaxbf16.fp8_gemm, backend="cublaslt" if on_hopper else "xla")
    for m, n, k in (sizes(*shape) for shape in LARGE):
        wide, flops = input_sets((m, k), (n, k)), 2 * m * n * k
        stored = [(jaxbf16.quantize(a), jaxbf16.quantize(b, TILE)) for a, b in wide]
        laid_out = [(with_transposed_scales(a), b) for a, b in stored]
        contenders = [
            *([bare_cublaslt(stored, flops)] if on_hopper and k % 512 == 0 else []),
            jitted("same layout", lambda a, b: gemm(with_transposed_scales(a), b), laid_out, flops),
            jitted("row-major scales", gemm, stored, flops),
        ]
        yield Case(label((m, n, k)), "TFLOP/s", contenders)
