import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from explained import fp8_paths
from jax import P
from meshes import AUTO, EXPLICIT, run_sharded
from programs import custom_calls, equations, lowered_for_cuda
from reference import BF16, COLUMN, E4M3, E5M2, F32, ROW, TILE, assert_close, decode, f64, varied

from jaxbf16 import Recipe, autocast, prequantize, saveable, swiglu
from jaxbf16._ops.gemm.fused import FusedGemm
from jaxbf16._ops.gemm.swiglu import SwigluGemm
from jaxbf16._ops.gemm.swiglu_gradient import SwigluGradientGemm
from jaxbf16._ops.gemm.weight import WeightGemm
from jaxbf16._ops.quantize_swiglu import QuantizeSwiglu

# A last bit of the gate can move a hidden value by a whole FP8 step. Quantizing itself costs 6e-2.
BOUND = 2e-2


def terms(gate, up, dh):
    gate, up, dh = map(f64, (gate, up, dh))
    sigmoid = (1 + np.tanh(gate / 2)) / 2
    silu = gate * sigmoid
    return silu * up, dh * up * (silu + sigmoid * (1 - silu)), dh * silu


def expected_passes(x, w_gate, w_up, w_down, dy, recipe):
    shape, dtype = x.shape, x.dtype
    x, dy = x.reshape(-1, shape[-1]), dy.reshape(-1, dy.shape[-1])
    unused = np.zeros((len(x), len(w_down)))
    gate, up = (reference.linear(x, w, unused, recipe)[0].astype(dtype) for w in (w_gate, w_up))
    y, dh, d_down = reference.linear(terms(gate, up, 0)[0].astype(dtype), w_down, dy, recipe)
    (_, dx_gate, d_gate), (_, dx_up, d_up) = (
        reference.linear(x, w, term.astype(dtype), recipe)
        for w, term in zip((w_gate, w_up), terms(gate, up, dh.astype(dtype))[1:], strict=True)
    )
    return y.reshape(*shape[:-1], -1), (dx_gate + dx_up).reshape(shape), d_gate, d_up, d_down


def operands(rng, tokens, k=200, hidden=272, dtype=BF16):
    weights = [
        rng.standard_normal(s, F32) * s[0] ** -0.5 for s in [(k, hidden)] * 2 + [(hidden, k)]
    ]
    x, dy = (rng.standard_normal((*tokens, k)).astype(dtype) for _ in range(2))
    return x, *weights, dy


def passes(layer, *args):
    y, pullback = jax.vjp(layer, *args[:-1])
    return y, *pullback(args[-1])


def check(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, BOUND)


@pytest.mark.parametrize(("dtype", "block"), [(E4M3, TILE), (E5M2, COLUMN)])
@pytest.mark.parametrize("count", [1, 2])
def test_the_fused_pass_gives_the_bytes_of_the_stored_terms(
    count, dtype, block, kernel_backend, rng
):
    gate, up, dh = (
        (4 * rng.standard_normal((2, 130, 200))).astype(BF16),
        *(varied(rng, (2, 130, 200)) for _ in range(2)),
    )
    gate[0, 0, :2] = 300, -300
    op = QuantizeSwiglu(kernel_backend, dtype, True, ROW, block, terms=count)
    results = iter(op.apply(*(gate, up, dh)[: count + 1]))
    for term in terms(gate, up, dh)[count - 1 : 2 * count - 1]:
        for own in (ROW, block):
            actual, wanted = (
                decode(next(results)),
                decode(reference.quantize(term.astype(BF16), own, dtype)),
            )
            assert np.mean(actual != wanted) < 1e-3
            assert_close(actual, wanted, 1e-2)


@pytest.mark.parametrize(
    ("tokens", "dtype", "options"),
    [
        ((2, 128), BF16, {}),
        ((3, 50), BF16, {"wgrad": "tile", "gradient_dtype": E5M2}),
        ((130,), F32, {"power_of_two": False}),
        ((130,), BF16, {"dgrad": "bf16"}),
        ((), BF16, {"wgrad": "bf16"}),
    ],
    ids=str,
)
def test_both_passes_match_float64(tokens, dtype, options, kernel_backend, rng):
    args, recipe = operands(rng, tokens, dtype=dtype), Recipe(backend=kernel_backend, **options)
    layer = functools.partial(swiglu, recipe=recipe)
    expected = expected_passes(*args, recipe)
    check(jax.jit(functools.partial(passes, layer))(*args), expected)
    assert_close(jax.jit(layer)(*args[:-1]), expected[0], BOUND)


@pytest.mark.parametrize("wgrad", ["vector", "tile"])
def test_whole_blocks_of_hidden_units_with_one_cotangent_and_several(wgrad, kernel_backend, rng):
    *args, dy = operands(rng, (3, 128), hidden=384)
    recipe = Recipe(wgrad=wgrad, backend=kernel_backend)
    once = functools.partial(passes, functools.partial(swiglu, recipe=recipe), *args)
    mapped, expected = jax.vmap(once), expected_passes(*args, dy, recipe)
    check(jax.jit(once)(dy), expected)
    check([result[1] for result in jax.jit(mapped)(np.stack([-dy, dy]))], expected)


@pytest.mark.parametrize("moving", range(4))
def test_the_gradient_of_one_operand_beside_stored_weights(moving, rng):
    *args, dy = operands(rng, (140,))
    given = [args[0], *(reference.quantize(w, TILE) for w in args[1:])]

    def layer(own):
        own = prequantize(own) if moving == 1 else own
        return swiglu(*given[:moving], own, *given[moving + 1 :])

    _, gradient = jax.jit(functools.partial(passes, layer))(args[moving], dy)
    assert_close(gradient, expected_passes(*args, dy, Recipe())[1 + moving], BOUND)


def test_vmap_adds_tokens_and_gives_gradients_for_each_example(rng):
    x, *weights, dy = args = operands(rng, (2, 128))
    mapped = jax.vmap(swiglu, (0, None, None, None))
    check(jax.jit(functools.partial(passes, mapped))(*args), expected_passes(*args, Recipe()))
    each = jax.jit(jax.vmap(functools.partial(passes, swiglu, x[0], *weights)))(dy)
    check([result[1] for result in each], expected_passes(x[0], *weights, dy[1], Recipe()))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_sharded_tokens_and_hidden_units_gather_no_fp8(types, rng):
    args = operands(rng, (1024,), 128, 512)
    specs = (P("a"), P(None, "b"), P(None, "b"), P("b"), P("a"))
    fn = functools.partial(passes, swiglu)
    results, collectives = run_sharded(fn, args, specs, (P("a"), *specs[:-1]), types)
    check(results, expected_passes(*args, Recipe()))
    assert min(collective.itemsize for collective in collectives) == 2


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_epilogues_wait_for_the_sum_over_sharded_features(types, rng):
    args = operands(rng, (256,), 512, 128)
    specs = (P(None, "a"), P("a"), P("a"), P(None, "a"), P(None, "a"))
    fn = functools.partial(passes, swiglu)
    results, collectives = run_sharded(fn, args, specs, (specs[0], *specs[:-1]), types)
    check(results, expected_passes(*args, Recipe()))
    assert min(collective.itemsize for collective in collectives) == 2


def test_only_the_two_products_are_kept_wide_and_x_is_kept_once(rng):
    args = operands(rng, (384,), 256, 512)
    pullback = jax.eval_shape(lambda: jax.vjp(swiglu, *args[:-1])[1])
    kept = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(pullback) if min(leaf.shape) > 4]
    of_tokens = sorted((own for own in kept if 384 in own[0]), key=lambda own: own[0])
    assert of_tokens == [((256, 384), E4M3), *[((384, 512), BF16)] * 2]
    text = lowered_for_cuda(functools.partial(passes, swiglu), *args)
    assert len(custom_calls(text, "quantize_swiglu")) == 2  # At this size the GEMMs are apart.
    assert len(custom_calls(text, "quantize(")) == 5  # x, dy and the three weights, once each.


def test_under_checkpoint_each_pass_writes_only_what_it_needs(kernel_backend, rng):
    args, recipe = operands(rng, (2, 128)), Recipe(backend=kernel_backend)
    fn = functools.partial(passes, jax.checkpoint(functools.partial(swiglu, recipe=recipe)))
    check(jax.jit(fn)(*args), expected_passes(*args, recipe))
    ops = [eqn.params.get("op") for eqn in equations(jax.make_jaxpr(fn)(*args).jaxpr)]
    written = [(op.keeps_products, bool(op.quantizer)) for op in ops if isinstance(op, SwigluGemm)]
    assert written == [(False, True), (True, False)]
    [of_gradients] = [op.quantizer for op in ops if isinstance(op, SwigluGradientGemm)]
    assert of_gradients.of_product.blocks == [COLUMN]


def test_saveable_keeps_the_products(rng):
    def products(policy):
        loss = jax.checkpoint(lambda *args: jnp.sin(swiglu(*args)).sum(), policy=policy)
        traced = jax.make_jaxpr(jax.value_and_grad(loss))(*operands(rng, (256,))[:-1])
        ops = [eqn.params.get("op") for eqn in equations(traced.jaxpr)]
        fused = sum(len(op.parts) for op in ops if isinstance(op, FusedGemm))
        return fused + sum(isinstance(op, WeightGemm) for op in ops)

    assert (products(saveable), products(None)) == (6, 9)


def test_stored_weights_under_autocast(rng):
    x, *weights, dy = operands(rng, (9,))
    stored = [reference.quantize(w.T, TILE) for w in weights]
    layer = autocast(lambda ws, x: swiglu(x, *(w.mT for w in ws)), fp8=Recipe())
    assert_close(jax.jit(layer)(stored, x), expected_passes(x, *weights, dy, Recipe())[0], BOUND)
    assert len(fp8_paths(layer, stored, x)) == 3


def test_no_tokens_give_zero_gradients(rng):
    y, *gradients = jax.jit(functools.partial(passes, swiglu))(*operands(rng, (0,)))
    assert y.shape == (0, 200)
    assert not any(gradient.any() for gradient in gradients)


def test_wrong_shapes_are_named(rng):
    x, gate, up, down, _ = operands(rng, (2,))
    with pytest.raises(ValueError, match=r"swiglu: needs .* \(200, 272\) and \(200, 272\)"):
        swiglu(x, gate, up, down.T)
