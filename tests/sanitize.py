"""Runs the fused kernels under compute-sanitizer: `python tests/sanitize.py [tool ...]`.

It needs a Hopper GPU, and a CUDA toolkit on PATH. It exits with 1 if a tool finds an error.
"""

import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

sys.path.append(str(Path(__file__).with_name("support")))

import mixtures
from reference import BF16, COLUMN, E4M3, E5M2, F16, F32, ROW, TILE, random_quantized

from jaxbf16 import Recipe, fp8_gemm, matmuls, moe, swiglu
from jaxbf16._ops.gemm.fp8 import Fp8Gemm
from jaxbf16._ops.gemm.into_stack import IntoStack
from jaxbf16._ops.gemm.softmax import SoftmaxGemm
from jaxbf16._ops.gemm.summed import SummedGemm
from jaxbf16._ops.gemm.swiglu import SwigluGemm
from jaxbf16._ops.gemm.swiglu_gradient import SwigluGradientGemm
from jaxbf16._ops.gemm.weight import WeightGemm
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.quantize_softmax import QuantizeSoftmax
from jaxbf16._ops.quantize_swiglu import QuantizeSwiglu

TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]
# M, N and K. Tiles are partial along each, and in the second shape some CTAs take two.
SHAPES = [(130, 400, 528), (8500, 272, 144)]


def launches(m, n, k, rng):
    """Each op with its operands."""
    x, w = random_quantized(rng, (m, k), ROW), random_quantized(rng, (n, k), TILE)
    wide, labels = rng.standard_normal((m, n)).astype(BF16), rng.integers(-1, n - 5, m, np.int32)

    def parts(count, dtype=F32):
        return (WeightGemm("cuda", Output(dtype), 1, E4M3, False, None),) * count

    for fp8, dtype in [(E4M3, BF16), (E4M3, F32), (E5M2, F16)]:
        pair = random_quantized(rng, (m, k), ROW, fp8), w
        yield SummedGemm("cuda", Output(dtype), parts(4)), [pair] * 4
    in_rows = (Fp8Gemm("cuda", Output(F32), (ROW, ROW)),) * 2
    yield SummedGemm("cuda", Output(F32), in_rows), [x, random_quantized(rng, (n, k), ROW)] * 2
    for dy in (w, random_quantized(rng, (n, k), ROW)):
        yield (
            IntoStack("cuda", Output(F32), (ROW, dy.block)),
            (x, dy, np.ones((3, m, n), F32), np.uint32(2)),
        )
    for keeps in (True, False):
        to_rows = QuantizeSwiglu("cuda", E4M3, True, ROW)
        yield SwigluGemm("cuda", Output(BF16), parts(2, BF16), to_rows, keeps), (x, w, w)
        yield SoftmaxGemm("cuda", Output(F32), parts(1), n - 5, 30.0, keeps), (x, w, labels)
    of_product = Quantize("cuda", E4M3, True, None, COLUMN)
    yield QuantizeSwiglu("cuda", E5M2, True, ROW, COLUMN, 1, 2, of_product), [wide] * 3
    # This kernel takes whole 128x128 blocks only.
    rows, columns = (-(-size // 128) * 128 for size in (m, n))
    pair = random_quantized(rng, (rows, k), ROW), random_quantized(rng, (columns, k), TILE)
    gradients = QuantizeSwiglu("cuda", E4M3, True, ROW, COLUMN, 1, 2, of_product)
    products = list(rng.standard_normal((2, rows, columns)).astype(BF16))
    yield SwigluGradientGemm("cuda", Output(BF16), parts(1, BF16), gradients), (pair, products)
    factors, at_labels = rng.random((m, -(-n // 128)), F32), rng.random(m, F32)
    yield QuantizeSoftmax("cuda", E4M3, False, ROW, COLUMN), (wide, factors, labels, at_labels)


def run_experts(rng):
    """One expert has most choices, so its dw is cut. Others are idle, and some are invalid."""
    for tokens, hidden, recipe in [
        (700, 256, Recipe()),
        (90, 384, Recipe(E4M3, E5M2, wgrad="tile")),
    ]:
        case = mixtures.random_case(rng, tokens, 6, 4, 256, hidden)
        case.experts[:] = np.int32([-1, 6, 2**31 - 1, 0, 2, 5])[case.experts]
        case.experts[:, :3] = 2
        layer = functools.partial(moe, recipe=recipe)
        results = jax.jit(functools.partial(mixtures.passes, layer))(*case)
        mixtures.check(results, mixtures.expected_passes(case, recipe))
    for tokens in (slice(1), slice(None)):
        experts = np.int32([[2, -1, 6, 2]]).repeat(len(case.x[tokens]), 0)
        for recipe in (Recipe(), Recipe(batch_invariant=True)):
            layer = jax.jit(functools.partial(moe, recipe=recipe))
            layer(case.x[tokens], *case[1:4], experts, case.weights[tokens]).block_until_ready()


def run_few_tokens(rng):
    """Each tile, with split-K and with several tiles for a CTA. All sizes end in partial blocks."""
    for m, (k, hidden) in itertools.product([3, 27], [(1168, 208), (144, 9008)]):
        x = rng.standard_normal((m, k)).astype(BF16)
        shapes = (hidden, k), (75, k), (75, hidden)
        gate, other, down = (random_quantized(rng, shape, TILE) for shape in shapes)
        for recipe in (Recipe(), Recipe(batch_invariant=True)):
            jax.block_until_ready(matmuls(x, gate.mT, other.mT, recipe=recipe))
            jax.block_until_ready(swiglu(x, gate.mT, gate.mT, down.mT, recipe=recipe))


def run_kernels(tool):
    rng = np.random.default_rng(0)
    run_few_tokens(rng)
    if tool != "initcheck":  # It does not see TMA's stores, which the next kernel of `moe` reads.
        run_experts(rng)
    for shape in SHAPES:
        for op, operands in launches(*shape, rng):
            jax.block_until_ready(op(*jax.device_put(jax.tree.leaves(operands))))
    # With few multiprocessors, a small product takes the tile that has the epilogue functor.
    a, b = random_quantized(rng, (500, 528), ROW), random_quantized(rng, (504, 528), TILE)
    addends = {"bias": np.ones(504, F32), "accumulate": np.ones((500, 504), BF16)}
    fp8_gemm(a, b, activation="gelu", sm_count=2, backend="cuda", **addends).block_until_ready()


def sanitize(tools):
    # Each array gets an allocation of its own, so that a read past its end shows. XLA's autotuner
    # would read memory that nothing has written.
    settings = {
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
        "XLA_FLAGS": "--xla_gpu_autotune_level=0",
    }

    def start(tool):
        options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
        options += ["--target-processes=application-only"]  # Or else the tool crashes under JAX.
        # initcheck must see the writes of XLA's kernels too.
        options += ["--kernel-name=kns=jaxbf16"] * (tool != "initcheck")
        command = ["compute-sanitizer", *options, sys.executable, __file__, "--kernels", tool]
        return subprocess.Popen(command, env=os.environ | settings)

    runs = list(map(start, tools))
    codes = [run.wait() for run in runs]
    for tool, code in zip(tools, codes, strict=True):
        print(f"{tool}: {'FAILED' if code else 'clean'}")
    return any(codes)


if __name__ == "__main__":
    is_child = sys.argv[1:2] == ["--kernels"]
    sys.exit(run_kernels(sys.argv[2]) if is_child else sanitize(sys.argv[1:] or TOOLS))
