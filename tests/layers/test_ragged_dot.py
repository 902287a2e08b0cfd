import functools
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import strategies
from programs import custom_calls, equations, lowered_for_cuda
from reference import BF16, E4M3, E5M2, F16, F32, TILE, assert_close, assert_same_bits, varied

from jaxbf16 import Recipe, prequantize, ragged_dot, saveable
from jaxbf16._ops.grouped.quantize import GroupedQuantize


def passes(x, w, dy, sizes, recipe=Recipe(), layer=ragged_dot):  # noqa: B008
    y, pullback = jax.vjp(lambda x, w: layer(x, w, sizes, recipe=recipe), x, w)
    return y, *pullback(dy)


run = jax.jit(passes, static_argnames=("recipe", "layer"))


def operands(rng, m, groups, k, n, dtype=BF16, w_dtype=F32, octaves=20):
    shapes = [((m, k), dtype), ((groups, k, n), w_dtype), ((m, n), dtype)]
    return [varied(rng, shape, own, octaves) for shape, own in shapes]


def check(results, x, w, dy, sizes, recipe):
    expected = reference.ragged_linear(x, w, dy, sizes, recipe)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted)
        assert not np.asarray(actual)[~wanted.any(axis=-1)].any()


SIZES = {
    "an empty group and one row": [130, 0, 1, 125],
    "all in one": [0, 0, 300, 0],
    "a sum under M": [5, 129, 0, 64],
    "none": [0, 0, 0, 0],
    "negative": [-7, 100, -(2**31), 50],
    "a sum past M": [200, 200, 200, 1],
    "a sum past 2^32": [3, 2**31 - 1, 2**31 - 1, 5],
}


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_any_sizes_match_float64_and_other_rows_reach_nothing(sizes, kernel_backend, rng):
    (x, w, dy), recipe = operands(rng, 300, 4, 256, 136), Recipe(backend=kernel_backend)
    total = sum(max(size, 0) for size in sizes)
    x[total:], dy[total:] = np.nan, np.inf
    # Leaves NaN in the memory that the next run gets.
    jax.block_until_ready(run(x * BF16.type(np.nan), w, dy, np.int32([75] * 4), recipe))
    check(run(x, w, dy, np.int32(sizes), recipe), x, w, dy, sizes, recipe)


@pytest.mark.optimized
def test_numpy_sizes_past_32_bits_do_not_wrap(rng):
    x, w, _ = operands(rng, 8, 3, 16, 8)
    sizes = np.int64([3 - 2**32, 2**32 + 1, 4])
    assert_same_bits(ragged_dot(x, w, sizes), ragged_dot(x, w, np.int32([0, 8, 0])))


def test_new_sizes_compile_nothing(rng):
    layer = jax.jit(lambda x, w, sizes: ragged_dot(x, w, sizes))
    x, w, _ = operands(rng, 8, 2, 16, 8)
    for sizes in ([1, 7], [8, 0]):
        layer(x, w, np.int32(sizes))
    assert layer._cache_size() == 1


@pytest.mark.parametrize(
    "options",
    [
        {"wgrad": "tile"},
        {"wgrad": "bf16", "dgrad": "bf16"},
        {"power_of_two": False, "gradient_dtype": E5M2},
        {"forward_dtype": E5M2, "wgrad": "tile"},
        {"forward_dtype": E5M2, "gradient_dtype": E5M2},
    ],
    ids=str,
)
def test_recipes_on_ragged_widths(options, kernel_backend, rng):
    (x, w, dy), sizes = operands(rng, 420, 3, 200, 75, F32, BF16), np.int32([131, 2, 270])
    x[403:], dy[403:] = np.nan, np.nan
    recipe = Recipe(backend=kernel_backend, **options)
    check(run(x, w, dy, sizes, recipe), x, w, dy, sizes, recipe)


@hypothesis.given(strategies.lists(strategies.integers(-20, 150), min_size=5, max_size=5))
def test_random_sizes(sizes):
    x, w, dy = operands(np.random.default_rng(0), 330, 5, 144, 40)
    check(run(x, w, dy, np.int32(sizes)), x, w, dy, sizes, Recipe())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "groups", "k", "n", "dtype", "wgrad"),
    [
        (3, 40, 144, 72, BF16, "vector"),
        (500, 70, 272, 520, F16, "vector"),
        (500, 70, 272, 200, F32, "tile"),
        (1500, 7, 400, 328, F16, "tile"),
        (4400, 9, 144, 1800, BF16, "vector"),
        (4400, 9, 144, 1992, F16, "vector"),
        (3000, 1100, 16, 24, BF16, "vector"),
        (4400, 9, 1800, 144, F32, "tile"),
        (7000, 3, 272, 1032, BF16, "tile"),
        (7000, 3, 1032, 272, F32, "vector"),
    ],
)
def test_every_tile_on_skewed_sizes_gives_the_same_bits(m, groups, k, n, dtype, wgrad, rng):
    x, w, dy = operands(rng, m, groups, k, n, dtype, dtype, octaves=3)
    on_device, recipe = jax.device_put((x, w, dy)), Recipe(wgrad=wgrad, backend="cuda")
    for total in (m, m * 4 // 5):
        sizes = rng.multinomial(total, rng.dirichlet([0.4] * groups)).astype(np.int32)
        first, *others = (run(*on_device, sizes, recipe) for _ in range(3))
        check(first, x, w, dy, sizes, recipe)
        for other in others:
            jax.tree.map(assert_same_bits, first, other)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [reference.COLUMN, TILE])
def test_back_ends_quantize_to_the_same_bytes(block, rng):
    x, sizes = varied(rng, (2, 300, 200)), np.int32([[130, 0, 1, 125], [-1, 9, 400, 2]])
    ops = (
        GroupedQuantize(backend, E4M3, True, reference.ROW, block, example_ndim=1)
        for backend in ("cuda", "xla")
    )
    jax.tree.map(assert_same_bits, *(op.over(sizes, 300, x) for op in ops))


@pytest.mark.gpu
def test_a_cuda_graph_is_replayed_on_new_sizes(rng):
    x, w, dy = operands(rng, 300, 4, 256, 128)
    options = {"xla_gpu_graph_min_graph_size": 1}
    layer = jax.jit(passes).lower(x, w, dy, np.int32([0] * 4)).compile(options)
    for sizes in SIZES.values():
        check(layer(x, w, dy, np.int32(sizes)), x, w, dy, sizes, Recipe())


def test_a_nan_stays_in_its_group(kernel_backend, rng):
    x, w, dy = operands(rng, 40, 3, 128, 128)
    w[0], x[10], dy[11] = np.nan, np.nan, np.nan
    y, dx, dw = map(
        np.asarray, run(x, w, dy, np.int32([10, 10, 20]), Recipe(backend=kernel_backend))
    )
    assert np.isnan(y).any(axis=1).tolist() == [row <= 10 for row in range(40)]
    assert np.isnan(dx).any(axis=1).tolist() == [row < 10 or row == 11 for row in range(40)]
    assert np.isnan(dw).any(axis=(1, 2)).tolist() == [False, True, False]


@pytest.mark.optimized
@pytest.mark.parametrize("empty", range(4))
def test_empty_axes_give_zeros(empty):
    m, groups, k, n = (0 if axis == empty else 3 for axis in range(4))
    x, w, dy = (jnp.ones(shape) for shape in [(m, k), (groups, k, n), (m, n)])
    for result, like in zip(run(x, w, dy, jnp.ones(groups, int)), (dy, x, w), strict=True):
        np.testing.assert_array_equal(result, np.zeros(like.shape), strict=False)
        assert result.shape == like.shape


@pytest.mark.parametrize(
    "sizes", [np.int8([3, -1]), np.uint8([3, 0]), np.uint32([3, 2**32 - 1])], ids=str
)
def test_sizes_of_any_integer_dtype(sizes, rng):
    x, w, dy = operands(rng, 200, 2, 16, 8)
    check(run(x, w, dy, sizes), x, w, dy, sizes, Recipe())


@pytest.mark.optimized
def test_stored_and_prequantized_weights_give_what_the_array_gives(rng):
    (x, w, dy), sizes = operands(rng, 150, 3, 200, 136), np.int32([20, 0, 130])
    expected, stored = run(x, w, dy, sizes), reference.quantize(w.mT, TILE)

    def once(x, w, sizes, recipe):
        return ragged_dot(x, prequantize(w), sizes)

    def frozen(x, w, sizes, recipe):
        return ragged_dot(x, w.mT, sizes)

    jax.tree.map(assert_same_bits, run(x, w, dy, sizes, layer=once), expected)
    y, dx, dw = run(x, stored, dy, sizes, layer=frozen)
    jax.tree.map(assert_same_bits, (y, dx), expected[:2])
    assert not any(reference.f64(leaf).any() for leaf in jax.tree.leaves(dw))


@pytest.mark.parametrize("grad_outside", [True, False])
@pytest.mark.parametrize("axes", list(itertools.product([0, None], repeat=3))[:-1], ids=str)
def test_vmap(axes, grad_outside, rng):
    examples = [operands(rng, 140, 3, 144, 24, F32) for _ in range(2)]
    xs, ws, dys = map(np.stack, zip(*examples, strict=True))
    given = xs, ws, np.int32([[9, 0, 131], [-3, 100, 7]])
    x, w, sizes = (a[0] if axis is None else a for a, axis in zip(given, axes, strict=True))
    each = []
    for i in range(2):
        own = [a[0 if axis is None else i] for a, axis in zip(given, axes, strict=True)]
        each.append(reference.ragged_linear(own[0], own[1], dys[i], own[2], Recipe()))
    expected = [np.stack(parts) for parts in zip(*each, strict=True)]
    if grad_outside:
        mapped = jax.vmap(ragged_dot, axes)
        results = run(x, w, dys, sizes, layer=lambda *args, recipe: mapped(*args))
        expected[1:] = (e if a == 0 else e.sum(0) for e, a in zip(expected[1:], axes, strict=False))
    else:
        results = jax.jit(jax.vmap(passes, (*axes[:2], 0, axes[2])))(x, w, dys, sizes)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted)


def abstract(*leading):
    shapes = [(*leading, 512, 256), (4, 256, 384), (*leading, 512, 384)]
    return *(jnp.zeros(shape, BF16) for shape in shapes), jnp.zeros((*leading, 4), jnp.int32)


@pytest.mark.parametrize("examples", [(), (3,)])
def test_each_product_is_one_call_however_many_examples_share_the_weights(examples):
    def layer(*args, recipe):
        return (jax.vmap(ragged_dot, (0, None, 0)) if examples else ragged_dot)(*args)

    text = lowered_for_cuda(functools.partial(passes, layer=layer), *abstract(*examples))
    counts = [len(custom_calls(text, op)) for op in ("ragged_gemm", "ragged_quantize", "quantize")]
    assert counts == [3, 2, 1]
    assert "stablehlo.while" not in text
    assert "stablehlo.pad" not in text


def test_the_activation_is_kept_in_fp8():
    x, w, _, sizes = abstract()
    pullback = jax.eval_shape(lambda: jax.vjp(lambda x, w: ragged_dot(x, w, sizes), x, w)[1])
    assert {leaf.dtype for leaf in jax.tree.leaves(pullback) if leaf.size > 4096} == {E4M3}


def test_saveable_keeps_the_product():
    x, w, _, sizes = abstract()

    def products(policy):
        loss = jax.checkpoint(lambda w: jnp.sin(ragged_dot(x, w, sizes)).sum(), policy=policy)
        program = jax.make_jaxpr(jax.value_and_grad(loss))(w).jaxpr
        return sum(eqn.primitive.name == "jaxbf16_grouped_gemm" for eqn in equations(program))

    assert (products(saveable), products(None)) == (1, 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": jnp.ones((2, 4, 8))}, ValueError, r"needs x\[M, K\].*\(2, 4, 8\)"),
        ({"w": jnp.ones((2, 3, 8))}, ValueError, "Pass w.mT"),
        ({"group_sizes": jnp.ones(3, int)}, ValueError, r"and \(3,\)"),
        ({"group_sizes": jnp.ones(2)}, TypeError, "must be integers, got float32"),
        ({"group_sizes": [1, 2]}, TypeError, "must be an array, got list"),
        ({"preferred_element_type": jnp.int8}, TypeError, "preferred_element_type"),
        ({"recipe": Recipe(backend="cublaslt")}, ValueError, "'cublaslt' does not implement it"),
    ],
)
def test_bad_input(change, error, message):
    good = {"x": jnp.ones((4, 8)), "w": jnp.ones((2, 8, 3)), "group_sizes": jnp.ones(2, int)}
    with pytest.raises(error, match=f"ragged_dot: .*{message}"):
        ragged_dot(**good | change)
