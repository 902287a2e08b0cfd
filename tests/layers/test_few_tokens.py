"""The layers that are one custom call for a few tokens, and the kernel that runs them."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import P, export
from programs import lowered_for_cuda
from reference import BF16, E5M2, F32, ROW, TILE, assert_close, decode, f64, random_quantized

from jaxbf16 import Quantized, Recipe, autocast, matmul, matmuls, prequantize, quantize, swiglu
from jaxbf16._runtime import extension

TOKENS = [1, 8, 9, 16, 17, 25, 32]  # At the edges of the tiles, and of the quantizers' tasks.
RECIPES = [Recipe(), Recipe(power_of_two=False, batch_invariant=True)]


def calls(fn, *args):
    return re.findall(r"custom_call @jaxbf16_(\w+)", lowered_for_cuda(fn, *args))


def stored(n=256, k=256, dtype=reference.E4M3):
    return jax.eval_shape(lambda: quantize(jnp.zeros((n, k)), TILE, dtype=dtype))


def tokens(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def gated(x, *weights, recipe=Recipe()):  # noqa: B008
    return swiglu(x, *(w.mT for w in weights), recipe=recipe)


def shared(x, *weights, recipe=Recipe()):  # noqa: B008
    return matmuls(x, *(w.mT for w in weights), recipe=recipe)


@pytest.mark.parametrize("shape", [(256,), (32, 256), (4, 8, 256)])
def test_a_layer_is_one_call(shape):
    assert calls(gated, tokens(*shape), *[stored()] * 3) == ["few_tokens_swiglu"]
    assert calls(shared, tokens(*shape), stored(), stored(72), stored(1)) == ["few_tokens_matmuls"]


def test_five_weights_take_two_calls():
    assert calls(shared, tokens(1, 256), *[stored()] * 5) == ["few_tokens_matmuls"] * 2


def test_an_array_is_quantized_in_one_layout_only():
    text = lowered_for_cuda(gated, tokens(1, 256), *[tokens(256, 256)] * 3)
    layouts = set(re.findall(r"column_major = (\d).*row_major = (\d)", text))
    assert layouts == {("3", "0")}
    assert "few_tokens_swiglu" in text


def test_a_prequantized_weight_and_a_vmap_over_tokens_are_served():
    w = jax.eval_shape(prequantize, tokens(256, 256))
    layer = jax.vmap(gated, (0, None, None, None))
    assert calls(layer, tokens(4, 2, 256), w, w, w) == ["few_tokens_swiglu"]


def test_an_unmodified_block_gets_the_same_calls_under_autocast():
    def block(w, x):
        q, k, v = (x @ w[name].T for name in "qkv")
        x += (q * k * v) @ w["o"].T
        return x + (jax.nn.silu(x @ w["gate"].T) * (x @ w["up"].T)) @ w["down"].T

    weights = dict.fromkeys(["q", "k", "v", "o", "gate", "up", "down"], stored())
    found = calls(autocast(block, fp8=Recipe()), weights, tokens(32, 1, 256))
    assert sorted(found) == ["few_tokens_matmuls", "few_tokens_swiglu", "fp8_gemm_quantizing"]


@pytest.mark.parametrize(
    ("x", "w", "recipe"),
    [
        (tokens(33, 256), stored(), Recipe()),
        (tokens(1, 256, dtype=F32), stored(), Recipe()),
        (tokens(1, 200), stored(200, 200), Recipe()),
        (tokens(1, 256), stored(dtype=E5M2), Recipe()),
        (tokens(1, 256), stored(), Recipe(E5M2)),
        (tokens(1, 256), stored(), Recipe(backend="cublaslt")),
    ],
)
def test_what_the_kernel_does_not_serve_runs_as_separate_products(x, w, recipe):
    for layer in (gated, shared):
        found = calls(functools.partial(layer, recipe=recipe), x, w, w, w)
        assert any(name.startswith("fp8_gemm") for name in found)
        assert not any(name.startswith("few_tokens") for name in found)


def test_an_exported_program_has_only_the_calls_that_its_callers_know():
    allowed = [export.DisabledSafetyCheck.custom_call("jaxbf16_fp8_gemm_quantizing")]
    to_export = export.export(jax.jit(gated), platforms=["cuda"], disabled_checks=allowed)
    assert "fp8_gemm_quantizing" in to_export(tokens(1, 256), *[stored()] * 3).mlir_module()


def test_each_device_of_a_shard_map_has_the_one_call():
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("a"), P("a"), P(None, "a")), out_specs=P())
    def layer(*args):
        return jax.lax.psum(gated(*args), "a")

    assert calls(layer, tokens(1, 256), *[stored()] * 3) == ["few_tokens_swiglu"]


def test_every_plan_fits_the_kernel_and_the_card():
    try:
        native = extension.load()
    except extension.Unavailable as error:
        pytest.skip(str(error))
    tiles, flags = set(), [False, True]
    sizes = itertools.product(TOKENS, [128, 1024, 4096, 28672], [16, 400, 1168, 14336])
    for (m, n, k), is_gated, invariant, sms in itertools.product(
        sizes, flags, flags, [1, 114, 132]
    ):
        plan = native.few_tokens_plan(m, n, k, is_gated, invariant, sms)
        rows, columns, _, swapped, paired, splits, clusters = plan
        tiles.add((rows, columns))
        assert (columns, swapped, paired) == (16 if m <= 16 else 32, True, False)
        assert rows == 128 or not is_gated
        assert 1 <= clusters * splits <= sms
        assert splits == 1 or (not invariant and clusters == n // rows and k > 128 * splits)
    assert tiles == set(itertools.product([64, 128], [16, 32]))


def product(x, w, recipe):
    return decode(reference.quantize(x, ROW, power_of_two=recipe.power_of_two)) @ decode(w).T


def repeated(fn, *args):
    """The result, once 20 runs have given the same bits."""
    run, args = jax.jit(fn), jax.device_put(args)
    results = jax.device_get([run(*args) for _ in range(20)])
    assert len({b"".join(y.tobytes() for y in jax.tree.leaves(own)) for own in results}) == 1
    return results[0]


@pytest.mark.gpu
@pytest.mark.parametrize("m", TOKENS)
@pytest.mark.parametrize("recipe", RECIPES, ids=["split", "invariant"])
@pytest.mark.parametrize(
    ("widths", "k"), [((200, 1, 75, 64, 130), 4240), ((20000, 300), 400), ((8,), 16)], ids=str
)
def test_products_that_share_x_match_float64(m, widths, k, recipe, rng):
    x = reference.varied(rng, (m, k), octaves=8)
    weights = [random_quantized(rng, (n, k), TILE) for n in widths]
    results = repeated(functools.partial(shared, recipe=recipe), x, *weights)
    for y, w in zip(results, weights, strict=True):
        # A single column has no other to average its error with.
        assert_close(y, product(x, w, recipe), None if w.shape[0] > 64 else 1e-2)
    expected = np.concatenate([product(x, w, recipe) for w in weights], axis=1)
    for row, own in zip(np.concatenate(results, axis=1), expected, strict=True):
        assert_close(row, own, 5e-3)


def expected_swiglu(x, w_gate, w_up, w_down, recipe):
    gate, up = (f64(product(x, w, recipe).astype(BF16)) for w in (w_gate, w_up))
    return product((gate * (1 + np.tanh(gate / 2)) / 2 * up).astype(BF16), w_down, recipe)


def swiglu_weights(rng, k, hidden, n):
    def weight(rows, columns):
        q = random_quantized(rng, (rows, columns), TILE)
        return Quantized(q.values, q.scales * F32.type(2 * columns**-0.5), TILE)

    return weight(hidden, k), weight(hidden, k), weight(n, hidden)


@pytest.mark.gpu
@pytest.mark.parametrize("m", TOKENS)
@pytest.mark.parametrize("recipe", RECIPES, ids=["split", "invariant"])
@pytest.mark.parametrize("sizes", [(4240, 400, 75), (272, 18000, 328), (16, 16, 200)], ids=str)
def test_a_swiglu_matches_float64(m, sizes, recipe, rng):
    x, weights = rng.standard_normal((m, sizes[0])).astype(BF16), swiglu_weights(rng, *sizes)
    y = repeated(functools.partial(gated, recipe=recipe), x, *weights)
    # A last bit of the gate can move a hidden value by a whole FP8 step.
    assert_close(y, expected_swiglu(x, *weights, recipe), 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [5, 27])
def test_a_token_keeps_its_infinity_to_itself(m, rng):
    x, weights = rng.standard_normal((m, 400)).astype(BF16), swiglu_weights(rng, 400, 272, 72)
    x[2, 399], x[3] = np.inf, 0
    for y in (jax.jit(gated)(x, *weights), *jax.jit(shared)(x, *weights[:2])):
        y = np.asarray(y, F32)
        assert np.isnan(y[2]).all()
        assert np.isfinite(np.delete(y, 2, axis=0)).all()
        assert not y[3].any()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 32])
def test_in_a_cuda_graph_each_launch_waits_for_its_input(m, rng):
    """The layers share their workspace, so one that started early would read another's."""
    layers = jax.device_put([swiglu_weights(rng, 1024, 2048, 1024) for _ in range(4)])

    @jax.jit
    def run(x, layers):
        found = []
        for weights in layers * 2:
            y = gated(x, *weights)
            found.append((x, y, matmul(y, weights[0].mT)))
            x = jnp.tanh(y) + x / 2
        return found

    for _ in range(3):
        results = run(rng.standard_normal((m, 1024)).astype(BF16), layers)
        for (x, y, after), weights in zip(results, layers * 2, strict=True):
            assert_close(y, expected_swiglu(x, *weights, Recipe()), 2e-2)
            assert_close(after, product(y, weights[0], Recipe()))
