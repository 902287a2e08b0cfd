import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import P
from meshes import AUTO, EXPLICIT, make_mesh, run_sharded
from programs import custom_calls, lowered_for_cuda
from reference import BF16, F32, TILE, assert_close, varied

from jaxbf16 import Recipe, matmuls, prequantize, quantize


def operands(rng, tokens, k, widths):
    weights = [varied(rng, (k, n), F32, octaves=8) for n in widths]
    dys = tuple(varied(rng, (tokens, n), octaves=8) for n in widths)
    return varied(rng, (tokens, k), octaves=8), weights, dys


def passes(x, weights, dys, recipe=Recipe()):  # noqa: B008
    ys, pullback = jax.vjp(lambda x, weights: matmuls(x, *weights, recipe=recipe), x, weights)
    return ys, *pullback(dys)


def check(results, x, weights, dys):
    ys, dx, dws = results
    each = [reference.linear(x, w, dy, Recipe()) for w, dy in zip(weights, dys, strict=True)]
    for y, dw, expected in zip(ys, dws, each, strict=True):
        assert_close(y, expected[0])
        assert_close(dw, expected[2])
    assert_close(dx, sum(own[1] for own in each), 2 * reference.BOUND[BF16])


@pytest.mark.parametrize("widths", [(72,), (200, 40, 40, 8, 136)])
def test_each_product_and_gradient_matches_float64(widths, gemm_backend, rng):
    args = operands(rng, 130, 144, widths)
    check(jax.jit(passes, static_argnums=3)(*args, Recipe(backend=gemm_backend)), *args)


def test_the_weights_may_differ_in_form_and_x_may_be_a_vector(rng):
    x, (first, second, third), _ = operands(rng, 1, 144, (8, 16, 24))
    results = jax.jit(matmuls)(x[0], first, prequantize(second), quantize(third.T, TILE).mT)
    for y, w in zip(results, (first, second, third), strict=True):
        assert_close(y, reference.linear(x, w, x @ w, Recipe())[0][0])


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_in_tensor_parallelism(types, rng):
    args = operands(rng, 256, 128, (1024, 512))
    of_weights, of_results = [P(None, "b")] * 2, (P("a", "b"),) * 2
    specs = (P("a"), of_weights, of_results), (of_results, P("a"), of_weights)
    check(run_sharded(passes, args, *specs, types)[0], *args)


@pytest.mark.usefixtures("on_cpu")
def test_in_a_shard_map_a_replicated_weight_gives_a_replicated_result(rng):
    x, weights, dys = operands(rng, 8, 128, (512, 128, 512))
    specs = P(None, "b"), P(), P(None, "b")
    layer = jax.shard_map(matmuls, mesh=make_mesh(), in_specs=(P(), *specs), out_specs=specs)
    for y, w, dy in zip(jax.jit(layer)(x, *weights), weights, dys, strict=True):
        assert_close(y, reference.linear(x, w, dy, Recipe())[0])


def test_x_is_quantized_once():
    x, w = jnp.zeros((256, 128), BF16), quantize(jnp.zeros((128, 128)), TILE)
    text = lowered_for_cuda(lambda x, a, b: matmuls(x, a.mT, b.mT), x, w, w)
    assert len(custom_calls(text, "quantize")) == 1


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([], TypeError, "at least one weight"),
        ([np.ones((4, 2), F32), np.ones((2, 4), F32)], ValueError, r"weight 1 .* \(4, N\)"),
        ([[np.ones((4, 2), F32)] * 2], TypeError, "weight 0"),
    ],
)
def test_bad_weights_are_named(weights, error, message):
    with pytest.raises(error, match=message):
        matmuls(jnp.ones((3, 4)), *weights)
