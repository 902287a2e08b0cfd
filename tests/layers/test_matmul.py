import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from programs import custom_calls, equations, lowered_for_cuda, value_and_pullback
from reference import BF16, E4M3, E5M2, F16, F32, ROW, TILE, assert_close, decode, f64, varied

from jaxbf16 import Recipe, matmul, quantize, saveable


def layer(rng, tokens, k, n, x_dtype=BF16, w_dtype=F32):
    """x, w and dy. A few huge channels and tokens cancel in the products, but not in the scales."""
    channels, loud = (
        np.exp2(8.0 * rng.integers(-1, 2, k)),
        np.exp2(8.0 * rng.integers(-1, 2, tokens)),
    )
    x = rng.standard_normal((*np.shape(loud), k)) * channels * loud[..., None]
    w = rng.standard_normal((k, n)) / np.sqrt(channels[:, None])
    dy = rng.standard_normal((*np.shape(loud), n)) / loud[..., None]
    return x.astype(x_dtype), w.astype(w_dtype), dy.astype(x_dtype)


def check_layer(recipe, x, w, dy):
    actual = jax.jit(value_and_pullback(functools.partial(matmul, recipe=recipe)))(x, w, dy)
    expected = reference.linear(x.reshape(-1, x.shape[-1]), w, dy.reshape(-1, w.shape[1]), recipe)
    for got, wanted, like in zip(actual, expected, (dy, x, w), strict=True):
        assert got.dtype == like.dtype
        assert_close(got, wanted.reshape(like.shape))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"wgrad": "tile"},
        {"wgrad": "bf16"},
        {"dgrad": "bf16"},
        {"dgrad": "bf16", "wgrad": "bf16"},
        {"gradient_dtype": E5M2},
        {"forward_dtype": E5M2, "gradient_dtype": E5M2},
        {"power_of_two": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("x_dtype", [BF16, F32])
def test_recipes(gemm_backend, options, x_dtype, rng):
    check_layer(Recipe(**options, backend=gemm_backend), *layer(rng, 260, 384, 200, x_dtype))


@given(
    st.sampled_from([(), (1,), (3,), (130,), (2, 70), (2, 128)]),
    st.sampled_from([72, 200, 256, 576]),
    st.sampled_from([72, 131, 256]),
    st.sampled_from([BF16, F32]),
    st.sampled_from([BF16, F32]),
)
def test_any_shape(gemm_backend, tokens, k, n, x_dtype, w_dtype):
    arrays = layer(np.random.default_rng(k), tokens, k, n, x_dtype, w_dtype)
    check_layer(Recipe(backend=gemm_backend), *arrays)


@pytest.mark.parametrize("shape", [(1, 256, 256), (3, 256, 256), (130, 256, 256), (64, 200, 72)])
def test_ragged_shapes_in_float16(gemm_backend, shape, rng):
    m, k, n = shape
    arrays = [rng.standard_normal(s).astype(F16) for s in [(m, k), (k, n), (m, n)]]
    check_layer(Recipe(backend=gemm_backend), *arrays)


def test_the_data_can_tell_the_blockings_apart(rng):
    arrays = layer(rng, 260, 384, 200)
    by_vector, by_tile = (reference.linear(*arrays, Recipe(wgrad=w))[2] for w in ("vector", "tile"))
    assert np.linalg.norm(by_vector - by_tile) > 3 * reference.BOUND[F32] * np.linalg.norm(by_tile)


def test_close_to_the_unquantized_product(gemm_backend, rng):
    x, w, dy = (rng.standard_normal((256, 256), F32) for _ in range(3))
    fn = functools.partial(matmul, recipe=Recipe(backend=gemm_backend))
    exact = f64(x) @ f64(w), f64(dy) @ f64(w).T, f64(x).T @ f64(dy)
    for got, wanted in zip(value_and_pullback(fn)(x, w, dy), exact, strict=True):
        assert_close(got, wanted, 4e-2)


@pytest.mark.optimized
@pytest.mark.parametrize(("m", "k", "n"), [(0, 256, 128), (4, 0, 128), (4, 256, 0)])
def test_empty(gemm_backend, m, k, n):
    fn = functools.partial(matmul, recipe=Recipe(backend=gemm_backend))
    results = value_and_pullback(fn)(jnp.ones((m, k)), jnp.ones((k, n)), jnp.ones((m, n)))
    for result, shape in zip(results, [(m, n), (m, k), (k, n)], strict=True):
        np.testing.assert_array_equal(result, np.zeros(shape, F32), strict=True)


@pytest.mark.optimized
def test_nearly_all_zeros(gemm_backend):
    x = np.zeros((256, 256), F32)
    x[5, 5] = 1
    fn = functools.partial(matmul, recipe=Recipe(backend=gemm_backend))
    for result in value_and_pullback(fn)(x, x, x):
        np.testing.assert_array_equal(result, x)


def test_huge_is_finite_and_inf_is_nan(gemm_backend):
    x, w = np.full((4, 128), jnp.finfo(BF16).max, BF16), np.full((128, 8), 2.0**-10, F32)
    x[1, 3] = np.inf
    y = f64(matmul(x, w, recipe=Recipe(backend=gemm_backend)))
    assert np.isnan(y[1]).all()
    np.testing.assert_allclose(y[[0, 2, 3]], 2.0**125, rtol=2**-7)


@pytest.mark.parametrize("dgrad", ["fp8", "bf16"])
def test_quantized_weight(gemm_backend, dgrad, rng):
    x, w, dy = layer(rng, 130, 384, 200, F32)
    stored, recipe = reference.quantize(w.T, TILE), Recipe(dgrad=dgrad, backend=gemm_backend)
    both = value_and_pullback(lambda x, stored: matmul(x, stored.mT, recipe=recipe))
    y, dx, dw = jax.jit(both)(x, stored, dy)
    expected = reference.linear(x, decode(stored).T, dy, recipe)
    assert_close(y, expected[0])
    assert_close(dx, expected[1])
    assert not f64(dw.values).any()
    assert not dw.scales.any()


def test_scan_over_quantized_weights(gemm_backend, rng):
    x = varied(rng, (3, 64, 256), F32)
    stored = reference.random_quantized(rng, (3, 128, 256), TILE)
    recipe = Recipe(backend=gemm_backend)
    y = jax.lax.map(lambda pair: matmul(pair[0], pair[1].mT, recipe=recipe), (x, stored))
    assert_close(y, decode(reference.quantize(x, ROW)) @ decode(stored).mT)


@pytest.mark.parametrize("argnum", [0, 1])
def test_one_gradient_costs_one_further_gemm(argnum, rng):
    x, w, dy = layer(rng, 128, 128, 256, F32)
    gradient = jax.value_and_grad(lambda x, w: (matmul(x, w) * dy).sum(), argnum)
    assert_close(gradient(x, w)[1], reference.linear(x, w, dy, Recipe())[1 + argnum])
    assert len(custom_calls(lowered_for_cuda(gradient, x, w), "fp8_gemm")) == 2


def test_each_tensor_is_quantized_in_one_pass(rng):
    text = lowered_for_cuda(value_and_pullback(matmul), *layer(rng, 128, 256, 384))
    assert len(custom_calls(text, "quantize")) == len(custom_calls(text, "fp8_gemm")) == 3


@pytest.mark.parametrize(("wgrad", "dtype"), [("vector", E4M3), ("tile", E4M3), ("bf16", BF16)])
def test_what_the_backward_pass_keeps(wgrad, dtype, rng):
    x, w, _ = layer(rng, 512, 256, 128, F32)
    _, pullback = jax.vjp(functools.partial(matmul, recipe=Recipe(wgrad=wgrad)), x, w)
    large = {(leaf.size, leaf.dtype) for leaf in jax.tree.leaves(pullback) if leaf.size >= w.size}
    assert large == {(x.size, dtype), (w.size, E4M3)}


@pytest.mark.optimized
@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: jax.vmap(fn, (0, None)),
        lambda fn: jax.vmap(jax.vmap(fn, (0, None)), (0, None)),
        lambda fn: jax.vmap(jax.jit(fn), (0, None)),
        lambda fn: jax.vmap(jax.checkpoint(fn), (0, None)),
        jax.checkpoint,
        functools.partial(jax.checkpoint, policy=saveable),
    ],
)
def test_transformed_equals_the_batched_call(gemm_backend, transform, rng):
    arrays = layer(rng, (4, 50), 256, 128)
    fn = functools.partial(matmul, recipe=Recipe(backend=gemm_backend))
    both = value_and_pullback(transform(fn))
    jax.tree.map(reference.assert_same_bits, both(*arrays), value_and_pullback(fn)(*arrays))
    jaxpr = jax.make_jaxpr(both)(*arrays).jaxpr
    assert max(v.aval.size for eqn in equations(jaxpr) for v in eqn.outvars) <= arrays[0].size


@pytest.mark.parametrize("axes", [(0, None, 0), (None, 0, 0), (0, 0, 0), (None, None, 0)])
@pytest.mark.parametrize("options", [{}, {"wgrad": "tile"}, {"dgrad": "bf16", "wgrad": "bf16"}])
def test_vmap_of_the_gradient(gemm_backend, axes, options, rng):
    recipe = Recipe(**options, backend=gemm_backend)
    examples = [layer(rng, 20, 200, 72, F32) for _ in range(3)]
    stacks = [np.stack(arrays) for arrays in zip(*examples, strict=True)]
    args = [stack[0] if axis is None else stack for stack, axis in zip(stacks, axes, strict=True)]
    results = jax.vmap(value_and_pullback(functools.partial(matmul, recipe=recipe)), axes)(*args)
    for i in range(3):
        example = [
            stack[0 if axis is None else i] for stack, axis in zip(stacks, axes, strict=True)
        ]
        for got, wanted in zip(results, reference.linear(*example, recipe), strict=True):
            assert_close(got[i], wanted)


def test_gradient_of_vmap_over_weights(gemm_backend, rng):
    recipe = Recipe(backend=gemm_backend)
    x, w, dy = (rng.standard_normal(s, F32) for s in [(20, 200), (200, 3, 72), (3, 20, 72)])
    fn = jax.vmap(functools.partial(matmul, recipe=recipe), (None, 1))
    y, dx, dw = value_and_pullback(fn)(x, w, dy)
    ys, dxs, dws = zip(
        *(reference.linear(x, w[:, i], dy[i], recipe) for i in range(3)), strict=True
    )
    assert_close(y, np.stack(ys))
    assert_close(dx, sum(dxs))
    assert_close(dw, np.stack(dws, 1))


def test_gradient_of_scan(gemm_backend, rng):
    recipe = Recipe(backend=gemm_backend)
    x, w, dy = (rng.standard_normal(s, F32) for s in [(2, 130, 128), (128, 72), (2, 130, 72)])
    both = value_and_pullback(lambda x, w: jax.lax.map(lambda x: matmul(x, w, recipe=recipe), x))
    y, dx, dw = both(x, w, dy)
    ys, dxs, dws = zip(*(reference.linear(x[i], w, dy[i], recipe) for i in range(2)), strict=True)
    assert_close(y, np.stack(ys))
    assert_close(dx, np.stack(dxs))
    assert_close(dw, sum(dws))


@pytest.mark.parametrize(("policy", "gemms"), [(saveable, 3), (None, 4)])
def test_saveable_runs_the_forward_gemm_once(policy, gemms, rng):
    fn = jax.checkpoint(lambda x, w: jnp.sin(matmul(x, w)), policy=policy)
    text = lowered_for_cuda(value_and_pullback(fn), *layer(rng, 128, 256, 384))
    assert len(custom_calls(text, "fp8_gemm")) == gemms
    # The first pass writes no orientation that only the second one reads.
    assert [call.count("f8E4M3FN") for call in custom_calls(text, "quantize")[:2]] == [1, 1]


def test_runs_without_jit(rng):
    x, w, dy = layer(rng, 8, 128, 128, F32)
    with jax.disable_jit():
        assert_close(matmul(x, w), reference.linear(x, w, dy, Recipe())[0])


def test_recipe_is_frozen_and_hashable():
    assert len({Recipe(), Recipe(forward_dtype="float8_e4m3fn"), Recipe(wgrad="tile")}) == 2
    with pytest.raises(AttributeError):
        Recipe().wgrad = "tile"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"forward_dtype": BF16}, TypeError, "forward_dtype must be float8.*, got bfloat16"),
        ({"power_of_two": 1}, TypeError, "power_of_two must be a bool, got 1"),
        ({"dgrad": "tile"}, ValueError, "dgrad must be one of .*, got 'tile'"),
        ({"wgrad": "fp8"}, ValueError, "wgrad must be one of .*, got 'fp8'"),
        ({"backend": "tpu"}, ValueError, "backend must be one of .* 'tpu'"),
    ],
)
def test_bad_recipe(options, error, message):
    with pytest.raises(error, match=f"Recipe: {message}"):
        Recipe(**options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.ones((4, 8), np.int32)}, TypeError, "x must be bfloat16 .*, got int32"),
        ({"x": np.float32(1)}, ValueError, "x must have rank 1 or more"),
        ({"w": np.ones((8, 2), E4M3)}, TypeError, "w must be .*, got float8_e4m3fn"),
        ({"w": np.ones((2, 8), F32)}, ValueError, r"w must have shape \(8, N\) .* got \(2, 8\)"),
        ({"w": np.ones((3, 8, 2), F32)}, ValueError, r"w must have shape \(8, N\)"),
        ({"w": quantize(np.ones((8, 2), F32))}, ValueError, r"w.block must be \(128, 128\)"),
        ({"recipe": "tile"}, TypeError, "recipe must be a Recipe, got 'tile'"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"matmul: {message}"):
        matmul(**{"x": np.ones((4, 8), F32), "w": np.ones((8, 2), F32), **arguments})
