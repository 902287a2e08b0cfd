"""The GEMMs with an epilogue functor or several operands, at the edges of their one tile shape."""

import functools

import jax
import numpy as np
import pytest
import reference
from programs import custom_calls, lowered_for_cuda
from reference import (
    BF16,
    COLUMN,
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

from jaxbf16 import Quantized, Recipe, fp8_gemm, swiglu
from jaxbf16._ops.gemm.fp8 import Fp8Gemm
from jaxbf16._ops.gemm.softmax import SoftmaxGemm
from jaxbf16._ops.gemm.summed import SummedGemm
from jaxbf16._ops.gemm.swiglu import SwigluGemm
from jaxbf16._ops.gemm.swiglu_gradient import SwigluGradientGemm
from jaxbf16._ops.gemm.weight import WeightGemm
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.quantize_softmax import QuantizeSoftmax
from jaxbf16._ops.quantize_swiglu import QuantizeSwiglu

# M, N and K. The last has several tiles for each multiprocessor.
SHAPES = [
    (130, 400, 200),
    *(
        pytest.param(*shape, marks=pytest.mark.gpu)
        for shape in [(1, 16, 16), (256, 256, 128), (300, 144, 1000), (4200, 4240, 272)]
    ),
]


def part(backend, dtype):
    return WeightGemm(backend, Output(dtype), 1, E4M3, False, None)


def run(op, *operands):
    """Gives the results, which must be the same in every run."""
    leaves = jax.device_put(jax.tree.leaves(operands))
    first, *others = (jax.device_get(op(*leaves)) for _ in range(3))
    assert all(
        a.tobytes() == b.tobytes() for own in others for a, b in zip(own, first, strict=True)
    )
    return first


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize(
    ("terms", "fp8", "dtype"), [(4, E4M3, BF16), (2, E5M2, F16), (3, E4M3, F32)], ids=str
)
def test_a_sum_of_products_is_rounded_once(terms, fp8, dtype, m, n, k, kernel_backend, rng):
    pairs = [
        (random_quantized(rng, (m, own), ROW, fp8), random_quantized(rng, (n, own), TILE))
        for own in (k, 48, 2 * k, 144)[:terms]
    ]
    op = SummedGemm(kernel_backend, Output(dtype), (part(kernel_backend, F32),) * terms)
    assert_close(*run(op, pairs), sum(decode(a) @ decode(b).T for a, b in pairs))


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_sum_with_both_operands_in_row_blocks(dtype, m, n, k, kernel_backend, rng):
    lengths = (k, 640, 128, 256)[: 4 if dtype == BF16 else 2]
    pairs = [[random_quantized(rng, (rows, own), ROW) for rows in (m, n)] for own in lengths]
    parts = (Fp8Gemm(kernel_backend, Output(F32), (ROW, ROW)),) * len(lengths)
    op = SummedGemm(kernel_backend, Output(dtype), parts)
    assert_close(*run(op, pairs), sum(decode(a) @ decode(b).T for a, b in pairs))


def test_terms_that_cancel_leave_no_rounding_behind(kernel_backend, rng):
    a, b = random_quantized(rng, (130, 128), ROW), random_quantized(rng, (48, 128), TILE)
    nearly_opposite = Quantized(b.values, b.scales * F32.type(-1 + 2**-8), TILE)
    op = SummedGemm(kernel_backend, Output(BF16), (part(kernel_backend, F32),) * 2)
    expected = decode(a) @ (decode(b) + decode(nearly_opposite)).T
    assert_close(*run(op, a, b, a, nearly_opposite), expected)


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize("power_of_two", [True, False])
def test_the_swiglu_epilogue_quantizes_as_the_separate_kernel_does(
    power_of_two, m, n, k, kernel_backend, rng
):
    x, weights = (
        random_quantized(rng, (m, k), ROW),
        [random_quantized(rng, (n, k), TILE) for _ in "gu"],
    )
    x.scales[m // 2, 0] = np.nan
    to_rows = QuantizeSwiglu(kernel_backend, E4M3, power_of_two, ROW)
    op = functools.partial(
        SwigluGemm, kernel_backend, Output(BF16), (part(kernel_backend, BF16),) * 2, to_rows
    )
    *products, values, scales = run(op(), x, weights)
    for product, w in zip(products, weights, strict=True):
        assert_close(np.nan_to_num(f64(product)), np.nan_to_num(decode(x) @ decode(w).T), 3e-3)
    assert np.isnan(scales).sum() == np.isnan(scales[m // 2]).sum() == scales.shape[1]
    for other in (to_rows(*products), run(op(keeps_products=False), x, weights)):
        np.testing.assert_array_equal(f64(other[0]), f64(values))
        np.testing.assert_array_equal(other[1], scales)


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (128, 384, 200),
        *(
            pytest.param(*shape, marks=pytest.mark.gpu)
            for shape in [(128, 128, 16), (256, 144, 128), (384, 512, 1000), (4224, 4224, 272)]
        ),
    ],
)
@pytest.mark.parametrize(("power_of_two", "product"), [(True, COLUMN), (False, TILE), (True, None)])
def test_the_gradient_epilogue_quantizes_as_the_separate_kernel_does(
    power_of_two, product, m, n, k, kernel_backend, rng
):
    dy, w = random_quantized(rng, (m, k), ROW), random_quantized(rng, (n, k), TILE)
    dy.scales[m // 2, 0] = np.nan
    gate, up = rng.standard_normal((m, n), F32).astype(BF16) * 4, reference.varied(rng, (m, n))
    of_product = product and Quantize(kernel_backend, E4M3, power_of_two, None, product)
    quantizer = QuantizeSwiglu(kernel_backend, E4M3, power_of_two, ROW, COLUMN, 1, 2, of_product)
    gemm = part(kernel_backend, BF16)
    op = SwigluGradientGemm(kernel_backend, Output(BF16), (gemm,), quantizer)
    # A sum of one product takes the same tile, and so adds in the same order.
    [dh] = SummedGemm(kernel_backend, Output(BF16), (gemm,))(*jax.tree.leaves((dy, w)))
    assert_close(np.nan_to_num(f64(dh)), np.nan_to_num(decode(dy) @ decode(w).T), 3e-3)
    for found, wanted in zip(run(op, dy, w, gate, up), quantizer(gate, up, dh), strict=True):
        np.testing.assert_array_equal(f64(found), f64(wanted))


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize("softcap", [None, 6.0])
def test_the_softmax_epilogue_matches_float64(softcap, m, n, k, kernel_backend, rng):
    x, w, classes = random_quantized(rng, (m, k), ROW), random_quantized(rng, (n, k), TILE), n - 5
    labels = rng.integers(-1, classes, m, np.int32)
    labels[-1] = classes - 1
    op = functools.partial(
        SoftmaxGemm, kernel_backend, Output(F32), (part(kernel_backend, F32),), classes, softcap
    )
    *reduced, terms = run(op(keeps_terms=True), x, w, labels)

    logits = (decode(x) @ decode(w).T)[:, :classes]
    logits = softcap * np.tanh(logits / softcap) if softcap else logits
    starts = np.arange(0, classes, 128)
    maxima = np.maximum.reduceat(logits, starts, 1)
    wanted = np.exp(logits - reference.spread(maxima, ROW, logits.shape))
    at_labels = logits[np.arange(m), labels] * (labels >= 0)
    expected = maxima, np.add.reduceat(wanted, starts, 1), at_labels
    for found in (reduced, run(op(keeps_terms=False), x, w, labels)):
        for actual, own in zip(found, expected, strict=True):
            assert_close(actual, own, 2e-3)
    assert_close(terms[:, :classes], wanted * (1 - (logits / (softcap or np.inf)) ** 2), 4e-3)
    assert not f64(terms[:, classes:]).any()


@pytest.mark.parametrize(("dtype", "blocks"), [(E4M3, (ROW, COLUMN)), (E5M2, (None, COLUMN))])
def test_the_gradient_of_the_logits_has_the_bytes_of_a_stored_one(
    dtype, blocks, kernel_backend, rng
):
    terms, labels = abs(reference.varied(rng, (200, 272))), rng.integers(-1, 272, 200, np.int32)
    factors, at_labels = rng.standard_normal((200, 3), F32), rng.standard_normal(200, F32)
    wide = terms.astype(F32) * reference.spread(factors, ROW, terms.shape)
    wide = np.where(np.arange(272) == labels[:, None], at_labels[:, None], wide).astype(BF16)
    op = QuantizeSoftmax(kernel_backend, dtype, False, *blocks)
    for q in op.apply(terms, factors, labels, at_labels):
        np.testing.assert_array_equal(
            decode(q), decode(reference.quantize(wide, q.block, dtype, False))
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("extras", ["bias", "accumulate", "gelu", "bias accumulate gelu"])
def test_bias_addend_and_gelu_in_wide_tiles(extras, dtype, rng):
    a, b = random_quantized(rng, (2, 1000, 528), ROW), random_quantized(rng, (2, 1016, 528), TILE)
    expected, options = decode(a) @ decode(b).mT, {}
    if "bias" in extras:
        options["bias"] = rng.standard_normal(1016).astype(F32 if "gelu" in extras else dtype)
        expected += f64(options["bias"])
    if "accumulate" in extras:
        # It cancels most of the product, so a second rounding would show.
        options["accumulate"] = (-0.9 * expected).astype(dtype)
        expected += f64(options["accumulate"])
    if "gelu" in extras:
        expected, options["activation"] = reference.gelu(expected), "gelu"
    result = fp8_gemm(a, b, out_dtype=dtype, sm_count=4, backend="cuda", **options)
    assert_close(result, expected, 3e-3)


@pytest.mark.parametrize(
    ("tokens", "backend", "fused"),
    [(8192, "auto", True), (256, "auto", False), (256, "cuda", True), (8192, "cublaslt", False)],
)
def test_auto_fuses_where_the_tiles_fill_the_gpu(tokens, backend, fused):
    def loss(*args):
        return swiglu(*args, recipe=Recipe(backend=backend)).astype(F32).sum()

    shapes = (tokens, 2048), (2048, 1024), (2048, 1024), (1024, 2048)
    types = (jax.ShapeDtypeStruct(shape, BF16) for shape in shapes)
    text = lowered_for_cuda(jax.value_and_grad(loss, range(4)), *types)
    for name in ("swiglu_gemm", "swiglu_gradient_gemm", "summed_gemm"):
        assert len(custom_calls(text, name)) == fused
