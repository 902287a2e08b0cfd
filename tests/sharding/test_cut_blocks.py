"""Shards that cut blocks give the unsharded result, and what must still be gathered says so."""

import functools
import warnings

import jax
import numpy as np
import pytest
import reference
from jax import P
from jax.sharding import NamedSharding
from meshes import AB, AUTO, EXPLICIT, FP8_GATHER, SCATTER, make_mesh, may_pad, run_sharded, summary
from programs import value_and_pullback
from reference import (
    BF16,
    BOUND,
    COLUMN,
    E5M2,
    F16,
    F32,
    ROW,
    TILE,
    assert_close,
    decode,
    f64,
    varied,
)

from jaxbf16 import (
    Recipe,
    autocast,
    dequantize,
    einsum,
    explain,
    fp8_gemm,
    matmul,
    monitor,
    quantize,
    ragged_dot,
    swiglu,
)

pytestmark = [pytest.mark.usefixtures("on_cpu"), may_pad]


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("block", "shape", "dtype", "power_of_two", "types"),
    [
        (TILE, (200, 576), BF16, True, AUTO),
        (TILE, (64, 256), F32, False, EXPLICIT),
        (ROW, (6, 1376), F16, False, AUTO),
        (COLUMN, (400, 12), BF16, True, EXPLICIT),
    ],
)
def test_quantize_shares_each_blocks_maximum(block, shape, dtype, power_of_two, types, rng):
    x = varied(rng, shape, dtype)
    x[3, 5], x[-1, -1] = -np.nan, np.inf

    def round_trip(x):
        q = quantize(x, block, E5M2, power_of_two=power_of_two)
        return q.values, q.scales, dequantize(q)

    (values, scales, decoded), collectives = run_sharded(
        round_trip, [x], [P(*AB)], (P(*AB), P(), P(*AB)), types
    )
    expected = reference.quantize(x, block, E5M2, power_of_two)
    np.testing.assert_array_equal(scales, expected.scales)
    np.testing.assert_array_equal(f64(values), f64(expected.values))
    np.testing.assert_array_equal(decoded, decode(expected).astype(F32))
    assert max(c.size for c in collectives) < x.size / 16


LAYOUTS = {
    "columns": (P(), P(None, AB), P(None, AB), 256, 1376),
    "contraction": (P(None, AB), P(AB), P(), 1536, 256),
    "both": (P(None, "a"), P(*AB), P(None, "b"), 400, 256),
    "fully sharded": (P(AB), P(AB), P(AB), 448, 128),
}


@pytest.mark.parametrize(
    ("name", "types", "wgrad"),
    [
        *((name, AUTO, "vector") for name in LAYOUTS),
        ("both", EXPLICIT, "tile"),
        ("fully sharded", EXPLICIT, "bf16"),
    ],
)
def test_matmul(name, types, wgrad, rng):
    (*specs, k, n), recipe = LAYOUTS[name], Recipe(wgrad=wgrad)
    inputs = [varied(rng, shape, F32) for shape in [(1024, k), (k, n), (1024, n)]]
    out_sharding = specs[2] if types == EXPLICIT else None
    layer = functools.partial(einsum, "tk,kn->tn", recipe=recipe, out_sharding=out_sharding)
    results, collectives = run_sharded(
        value_and_pullback(layer), inputs, specs, (specs[2], *specs[:2]), types
    )
    jax.tree.map(assert_close, results, reference.linear(*inputs, recipe))
    gathers = [c for c in collectives if c.kind == "all-gather" and c.size >= k * n / 8]
    assert [c.itemsize for c in gathers] == ([1] if name == "fully sharded" else [])


def test_a_few_tokens_are_quantized_across_the_shards(rng):
    x, w = varied(rng, (3, 1536), F32), varied(rng, (1536, 64), F32)
    y, _ = run_sharded(matmul, (x, w), (P(None, AB), P(AB)), P())
    assert_close(y, decode(reference.quantize(x, ROW)) @ decode(reference.quantize(w, TILE)))


def test_a_nan_stays_in_its_block_of_columns(rng):
    x, w = np.ones((2, 128), F32), np.ones((128, 1536), F32)
    w[0, 200] = np.nan
    y, _ = run_sharded(matmul, (x, w), (P(), P(None, AB)), P())
    np.testing.assert_array_equal(y[0], np.where(np.arange(1536) // 128 == 1, np.nan, 128))


def test_a_fully_sharded_weight_travels_once_as_fp8(rng):
    inputs = [rng.standard_normal(s).astype(BF16) for s in [(1024, 512), (512, 256), (1024, 256)]]
    _, collectives = run_sharded(value_and_pullback(matmul), inputs, [P(AB)] * 3, P(AB), run=False)
    assert summary(c for c in collectives if c.size > 64) == [FP8_GATHER, SCATTER]


@pytest.mark.parametrize("tokens", [256, 40])
def test_swiglu_and_its_health(tokens, rng):
    shapes = (tokens, 128), (128, 576), (128, 576), (576, 128), (tokens, 128)
    *inputs, dy = (varied(rng, shape, F32, octaves=6) for shape in shapes)

    def passes(dy, *inputs):
        y, pullback = jax.vjp(swiglu, *inputs)
        return y, pullback(dy)

    specs = P(), P(), P(None, "b"), P(None, "b"), P("b")
    (results, health), _ = run_sharded(monitor(passes), (dy, *inputs), specs, P())
    expected, whole = jax.jit(monitor(passes))(dy, *inputs)
    jax.tree.map(assert_close, results, expected)
    for key, value in whole.scalars().items():
        assert_close(np.asarray(health.scalars()[key]), f64(value), 1e-3)


def test_fp8_gemm_with_its_epilogue(rng):
    a, b = (reference.random_quantized(rng, (400, 576), block) for block in (ROW, TILE))
    bias = rng.standard_normal(400, F32)

    def product(a, b, bias):
        place = jax.lax.with_sharding_constraint
        a, b = (
            type(q)(place(q.values, spec), q.scales, q.block)
            for q, spec in [(a, P(None, "b")), (b, P(*AB))]
        )
        return fp8_gemm(a, b, out_dtype=F32, bias=bias)

    y, collectives = run_sharded(product, (a, b, bias), (P(), P(), P("a")), P(None, "a"))
    assert_close(y, decode(a) @ decode(b).T + bias)
    assert FP8_GATHER not in summary(collectives)


def test_ragged_dot(rng):
    inputs = [varied(rng, s, F32) for s in [(200, 400), (3, 400, 320), (200, 320)]]
    sizes, specs = np.int32([90, 0, 110]), (P(None, "a"), P(None, *AB), P(None, "b"))
    layer = functools.partial(ragged_dot, group_sizes=sizes)
    results, _ = run_sharded(value_and_pullback(layer), inputs, specs, (specs[2], *specs[:2]))
    jax.tree.map(assert_close, results, reference.ragged_linear(*inputs, sizes, Recipe()))


def test_products_of_two_widths_on_a_mesh_that_tracing_does_not_see(rng):
    x, dy = varied(rng, (128, 128), F32), varied(rng, (128, 768), F32)
    params = {"q": varied(rng, (128, 512), F32), "k": varied(rng, (128, 256), F32)}
    layer = autocast(lambda p, x: jax.numpy.hstack([x @ p["q"], x @ p["k"]]), fp8=Recipe())
    both = value_and_pullback(layer)
    columns, whole = (NamedSharding(make_mesh(), spec) for spec in (P(None, "b"), P()))
    with pytest.warns(UserWarning, match="cut 128-element blocks"):
        results = jax.jit(both, in_shardings=(columns, whole, whole))(params, x, dy)
    # Each of the two is rounded to bf16.
    jax.tree.map(
        lambda a, b: assert_close(a, b, 2 * BOUND[BF16]), results, jax.jit(both)(params, x, dy)
    )


def heads(params, x):
    return jax.numpy.einsum("tk,knh->tnh", x, params["query"])


@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_what_is_gathered_warns_once_and_explain_shows_it(types):
    with jax.set_mesh(make_mesh(types)):
        w, x = np.ones((128, 4, 128), F32), np.ones((8, 128), F32)
        params = {"query": jax.device_put(w, P(None, None, "b"))}
        layer = autocast(heads, fp8=Recipe())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y, _ = jax.jit(lambda p: (layer(p, x), layer(p, 2 * x)))(params)
        text = explain(layer, params, x)
        fitting = explain(layer, {"query": jax.device_put(w, P(None, "b"))}, x)
    np.testing.assert_array_equal(y, np.full((8, 4, 128), 128))
    [message] = [str(warning.message) for warning in caught]
    assert "[128, 4, 128], axis 2, of size 128, is sharded 4 ways over 'b'" in message
    assert text.splitlines()[-2] == message.replace("jaxbf16: ", "On this mesh, ")
    assert "gathered" not in fitting


def test_explain_says_when_it_cannot_compile():
    sharding = NamedSharding(jax.sharding.AbstractMesh((64,), ("a",)), P("a"))
    x = jax.ShapeDtypeStruct((128, 128), F32, sharding=sharding)
    assert "What it gathers is not known" in explain(matmul, x, x)


def test_experts_that_ragged_dot_gathers_are_reported():
    x, w = np.ones((8, 128), F32), np.ones((4, 128, 128), F32)
    with pytest.warns(UserWarning, match="axis 0, of size 4, .* repeat each other's work"):
        run_sharded(ragged_dot, (x, w, np.int32([2] * 4)), (P(), P("b"), P()), P(), run=False)


def test_a_product_warns_if_padding_adds_much_to_its_work():
    def said_of(width):
        w = jax.device_put(np.ones((128, width), F32), NamedSharding(make_mesh(), P(None, AB)))
        return explain(matmul, np.ones((8, 128), F32), w)

    assert "shards of 192 cut 128-element blocks. Each is padded to 256" in said_of(1536)
    assert "padded" not in said_of(11008)
