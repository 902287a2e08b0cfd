"""What is particular to our kernel. test_fp8_gemm.py has what every back end must do."""

import functools
import itertools
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from gemm_shapes import LARGE, SMALL
from programs import custom_calls, lowered_for_cuda
from reference import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    ROW,
    TILE,
    assert_close,
    decode,
    f64,
    random_quantized,
)

from jaxbf16 import Quantized, Recipe, dot_general, fp8_gemm, matmul, quantize
from jaxbf16._core.quantized import blocking_code, scales_shape
from jaxbf16._runtime import backends, extension

gemm = functools.partial(fp8_gemm, backend="cuda")
PAIRINGS = list(itertools.product([ROW, TILE], repeat=2))
TILES = [  # Rows, columns, and whether each column has a scale.
    *((128, columns, False) for columns in (256, 192, 128, 64)),
    (64, 64, False),
    *((128, columns, True) for columns in (256, 192, 128)),
    (64, 16, True),
]


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    blocks: tuple
    dtype: np.dtype
    sm_count: int


def plan_of(p):
    try:
        native = extension.load()
    except extension.Unavailable as error:
        pytest.skip(str(error))
    codes = map(blocking_code, p.blocks)
    return native.gemm_plan(*p[:4], *map(int, codes), p.dtype == F32, False, p.sm_count)


@functools.cache
def partial_problems():
    """Few multiprocessors make small problems take the plans of large ones."""
    rng, sizes = np.random.default_rng(0), [3, 13, 50, 72, 120, 184, 250, 376, 500, 760]
    return [
        Problem(
            int(rng.choice([1, 1, 3])),
            *map(int, rng.choice(sizes, 2)),
            int(rng.choice([80, 400, 1168, 4240])),
            PAIRINGS[rng.integers(4)],
            [BF16, F16, F32][rng.integers(3)],
            int(rng.choice([1, 2, 4, 5, 132])),
        )
        for _ in range(20000)
    ]


def one_for_each_way(tile):
    """Of running a tile: swapped, paired or split, into either width of result, aligned or not."""
    ways = {}
    for p in sorted(partial_problems(), key=lambda p: p.batch * (p.m + p.n) * p.k):
        *shape, swapped, paired, splits, _ = plan_of(p)
        if tuple(shape) == tile and p.m * p.n >= 64:
            ways.setdefault((swapped, paired, splits > 1, p.dtype == F32, p.n % 8 == 0), p)
    return list(ways.values())


def test_the_partial_problems_take_every_tile_and_no_other():
    assert {tuple(plan_of(p)[:3]) for p in partial_problems()} == set(TILES)


def test_sm_count_is_a_limit():
    for p in partial_problems():
        *_, paired, splits, clusters = plan_of(p)
        assert 1 <= clusters * (2 if paired else splits) <= p.sm_count


@pytest.mark.gpu
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_way_matches_float64_and_gives_the_same_bits_100_times(tile, rng):
    formats = itertools.cycle(itertools.product([E4M3, E5M2], repeat=2))
    extras = itertools.cycle(["", "accumulate", "", "", "bias gelu"])
    ways = one_for_each_way(tile)
    # The commonest products have kernels of their own.
    plain = [
        (p._replace(dtype=BF16), (E4M3, E4M3), "") for p in ways if p.dtype != F32 and p.n % 8 == 0
    ]
    for p, dtypes, extra in [*zip(ways, formats, extras, strict=False), *plain]:
        a, b = (
            random_quantized(rng, (p.batch, rows, p.k), block, dtype)
            for rows, block, dtype in zip((p.m, p.n), p.blocks, dtypes, strict=True)
        )
        expected, options = decode(a) @ decode(b).mT, {}
        if extra == "accumulate":
            options = {"accumulate": rng.standard_normal(expected.shape).astype(p.dtype)}
            expected += f64(options["accumulate"])
        elif extra:
            options = {"bias": rng.standard_normal(p.n, F32)}
            expected = reference.gelu(expected + options["bias"])
        activation = "gelu" if "gelu" in extra else None
        run = jax.jit(
            functools.partial(gemm, out_dtype=p.dtype, activation=activation, sm_count=p.sm_count)
        )
        a, b, options = jax.device_put((a, b, options))
        results = [run(a, b, **options) for _ in range(100)]
        assert_close(results[0], expected)
        assert len({np.asarray(result).tobytes() for result in results}) == 1, p


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"),
    [(1, 4500, 1000, 272), (1, 1000, 4500, 272), (700, 5, 24, 144), (1, 1, 20000, 2064)],
)
@pytest.mark.parametrize("blocks", PAIRINGS[:3])
def test_many_tiles_for_each_multiprocessor(blocks, batch, m, n, k, rng):
    a, b = (
        random_quantized(rng, (batch, rows, k), block)
        for rows, block in zip((m, n), blocks, strict=True)
    )
    expected = decode(a) @ decode(b).mT
    for dtype in (BF16, F32):
        assert_close(gemm(a, b, out_dtype=dtype), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", PAIRINGS)
@pytest.mark.parametrize("factor", [2.0**118, 2.0**-118])
def test_a_huge_scale_with_a_tiny_one_gives_an_ordinary_result(blocks, factor, rng):
    a, b = (random_quantized(rng, (200, 256), block) for block in blocks)
    a = Quantized(a.values, a.scales * F32.type(64 * factor), a.block)
    b = Quantized(b.values, b.scales * F32.type(64 / factor), b.block)
    assert_close(gemm(a, b, out_dtype=F32), decode(a) @ decode(b).T)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [192, 256])
def test_scales_that_the_tensor_core_multiplies_keep_their_precision(n, rng):
    """With one term in each sum, any error is the scales'. In tf32 alone it would be 1e-3."""
    ones = np.eye(1, 16).astype(E4M3)
    a, b = (
        Quantized(ones.repeat(rows, 0), np.exp2(rng.uniform(-50, 50, (rows, 1))).astype(F32), ROW)
        for rows in (1024, n)
    )
    assert plan_of(Problem(1, 1024, n, 16, (ROW, ROW), BF16, 2))[1] > 128
    result = gemm(a, b, out_dtype=F32, sm_count=2)
    np.testing.assert_allclose(result, decode(a) @ decode(b).T, rtol=2e-6)


def stored_product(x, w, recipe):
    return (
        decode(reference.quantize(x, ROW, recipe.forward_dtype, recipe.power_of_two)) @ decode(w).mT
    )


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 8, 9, 16, 17, 128])
@pytest.mark.parametrize(
    ("dtype", "n", "k", "recipe"),
    [
        (BF16, 328, 4240, Recipe()),
        (F16, 9000, 1000, Recipe(power_of_two=False)),
        (F32, 75, 200, Recipe(forward_dtype=E5M2)),
    ],
)
def test_few_tokens_are_quantized_as_quantize_does_it(m, dtype, n, k, recipe, rng):
    x, w = reference.varied(rng, (m, k), dtype, octaves=8), random_quantized(rng, (n, k), TILE)
    product = jax.jit(
        lambda x, w: dot_general(x, w.mT, (((1,), (0,)), ((), ())), None, F32, recipe=recipe)
    )
    for row, expected in zip(np.asarray(product(x, w)), stored_product(x, w, recipe), strict=True):
        assert_close(row, expected, 5e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [5, 40])
def test_few_tokens_in_a_batch_keep_their_infinities_to_themselves(m, rng):
    x, w = rng.standard_normal((3, m, 400), F32), random_quantized(rng, (3, 72, 400), TILE)
    x[1, 2, 399], x[2, 0] = np.inf, 0
    result = np.asarray(jax.jit(jax.vmap(lambda x, w: matmul(x, w.mT)))(x, w))
    expected = stored_product(x, w, Recipe())
    np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
    assert_close(np.nan_to_num(result), np.nan_to_num(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4, 64])
def test_a_chain_of_layers_waits_for_each_one(m, rng):
    """In a CUDA graph, where a product starts before its tokens are quantized."""
    weights = jax.device_put([random_quantized(rng, (1024, 1024), TILE) for _ in range(8)])

    @jax.jit
    def layers(x, weights):
        return list(itertools.accumulate(weights, lambda x, w: matmul(x, w.mT), initial=x))

    for _ in range(3):
        results = layers(rng.standard_normal((m, 1024), F32), weights)
        for (x, y), w in zip(itertools.pairwise(results), weights, strict=True):
            assert_close(y, stored_product(x, w, Recipe()))


def abstract(shape, block):
    Array = jax.ShapeDtypeStruct
    return Quantized(Array(shape, E4M3), Array(scales_shape(shape, block), F32), block)


def test_an_axis_past_the_limit_is_refused_while_lowering():
    with pytest.raises(ValueError, match=r"no axis may be over .* \(1, 2147483648, 16\)"):
        lowered_for_cuda(fp8_gemm, abstract((2**31, 16), ROW), abstract((8, 16), TILE))


def test_any_m_and_n_and_a_batch_are_one_call_with_no_padding():
    text = lowered_for_cuda(gemm, abstract((3, 7, 144), ROW), abstract((3, 77, 144), TILE))
    assert len(custom_calls(text, "fp8_gemm_cuda")) == 1
    assert "stablehlo.pad" not in text


@pytest.mark.parametrize(
    ("shape", "b_block", "ours"),
    [
        *((shape, TILE, True) for shape in LARGE + SMALL),
        ((512, 4096, 4096), TILE, False),
        ((511, 4096, 4096), TILE, True),
        ((512, 512, 8192), ROW, False),
        ((2048, 2048, 8192), ROW, True),
        *((shape, ROW, True) for shape in LARGE),
    ],
)
def test_auto_chooses_by_shape(shape, b_block, ours):
    m, n, k = shape
    text = lowered_for_cuda(fp8_gemm, abstract((m, k), ROW), abstract((n, k), b_block))
    assert len(custom_calls(text, "fp8_gemm")) == 1
    assert len(custom_calls(text, "fp8_gemm_cuda")) == ours


@pytest.mark.parametrize(
    ("m", "dtype", "ours"), [(4096, BF16, True), (4096, F32, False), (1024, BF16, False)]
)
def test_auto_takes_our_epilogue_where_it_is_a_functor(m, dtype, ours):
    product = functools.partial(fp8_gemm, out_dtype=dtype, activation="gelu")
    text = lowered_for_cuda(product, abstract((m, 512), ROW), abstract((4096, 512), TILE))
    assert len(custom_calls(text, "fp8_gemm_cuda")) == ours


@pytest.mark.parametrize(
    ("examples", "backend", "fused"),
    [(1, "auto", True), (32, "cuda", True), (33, "auto", False), (1, "cublaslt", False)],
)
def test_few_tokens_are_quantized_by_the_product(examples, backend, fused):
    def layer(x, w):
        return jax.vmap(lambda x: matmul(x, w.mT, recipe=Recipe(backend=backend)))(x)

    text = lowered_for_cuda(layer, jnp.zeros((examples, 4, 256), BF16), abstract((128, 256), TILE))
    assert len(custom_calls(text, "fp8_gemm_quantizing")) == fused
    assert len(custom_calls(text, "quantize")) == (not fused)


@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize(
    ("card", "sm_count", "ours"),
    # The product has 128 tiles. cuBLASLt is ahead where those nearly fill one wave or two.
    [(132, None, False), (114, None, True), (78, None, False), (132, 114, True), (114, 132, True)],
)
def test_auto_counts_waves_on_the_multiprocessors_at_hand(card, sm_count, ours, monkeypatch):
    monkeypatch.setattr(backends, "_local_gpu", lambda: types.SimpleNamespace(core_count=card))
    monkeypatch.setattr(backends, "why_no_kernels", lambda device: "")

    def product(a, b):
        return fp8_gemm(quantize(a), quantize(b, TILE), sm_count=sm_count)

    operands = (jax.ShapeDtypeStruct((rows, 512), BF16) for rows in (1024, 2048))
    assert bool(custom_calls(lowered_for_cuda(product, *operands), "fp8_gemm_cuda")) == ours
