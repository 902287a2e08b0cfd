import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from explained import rows_of
from jax import P
from meshes import AUTO, EXPLICIT, make_mesh, run_sharded
from programs import compiled_opcodes, equations
from reference import BF16, E5M2, F16, F32, ROW, TILE, assert_close, decode, f64

from jaxbf16 import Recipe, autocast, linear_cross_entropy, monitor, prequantize, saveable

# The reference leaves out that the logits' gradient is rounded to bf16, or quantized.
BOUND = {False: 5e-3, True: 3e-2}


def operands(rng, tokens=(3, 100), k=96, classes=300, dtype=BF16, spread=3.0):
    """They are exact in bf16, for XLA may skip that rounding in a small product."""
    x = rng.standard_normal((*tokens, k)).astype(BF16).astype(dtype)
    w = (rng.standard_normal((k, classes)) * spread * k**-0.5).astype(BF16).astype(F32)
    return x, w, rng.integers(-classes // 8, classes, tokens, np.int32)


def exact(x, w, labels, scale, recipe=None, softcap=None, z_loss=0.0):
    """Each token's loss, and the gradients of their sum times `scale`, on the rounded operands."""
    shape, x, labels = x.shape, x.reshape(-1, x.shape[-1]), np.ravel(labels)
    counts = labels >= 0
    x = np.where(counts[:, None], x, 0)

    def rounded(array, block, product="fp8"):
        if recipe is None or product == "bf16":
            return f64(array.astype(BF16))
        return decode(reference.quantize(array, block, recipe.forward_dtype, recipe.power_of_two))

    logits, slope = rounded(x, ROW) @ rounded(w, TILE), 1
    if softcap:
        logits, slope = softcap * np.tanh(logits / softcap), np.cosh(logits / softcap) ** -2
    normalizer = np.logaddexp.reduce(logits, 1)[:, None]
    is_label = np.arange(w.shape[1]) == labels[:, None]
    losses = (normalizer + z_loss * normalizer**2)[:, 0] - (logits * is_label).sum(1)
    dy = ((1 + 2 * z_loss * normalizer) * np.exp(logits - normalizer) - is_label) * slope
    dy *= (counts * np.broadcast_to(scale, shape[:-1]).ravel())[:, None]
    dx = dy @ rounded(w, TILE, recipe and recipe.dgrad).T
    block = TILE if recipe and recipe.wgrad == "tile" else reference.COLUMN
    dw = rounded(x, block, recipe and recipe.wgrad).T @ dy
    return (losses * counts).reshape(shape[:-1]), dx.reshape(shape), dw


def check_mean(results, x, w, labels, recipe=None, **options):
    count = (labels >= 0).sum()
    losses, dx, dw = exact(x, w, labels, 1 / count, recipe, **options)
    loss, gradients = results
    np.testing.assert_allclose(loss, losses.sum() / count, rtol=2e-4)
    bound = BOUND[bool(recipe)] * (2 if recipe and recipe.gradient_dtype == E5M2 else 1)
    assert_close(gradients[0], dx, bound)
    assert_close(gradients[1], dw, bound)


def both_passes(fn=linear_cross_entropy, **options):
    return jax.jit(jax.value_and_grad(functools.partial(fn, **options), (0, 1)))


def tied(x, w, labels, **options):
    return linear_cross_entropy(x, w.mT, labels, **options)


@pytest.fixture(params=[None, "xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def recipe(request):
    return request.param and Recipe(backend=request.param)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {}),
        ({"tokens": (700,), "classes": 4403, "dtype": F32}, {"softcap": 5.0, "z_loss": 1e-2}),
        # One GEMM takes the dw of both chunks: in bf16, and then in FP8.
        ({"tokens": (2100,), "k": 1152, "classes": 200}, {}),
        ({"tokens": (500,), "k": 128}, {}),
        # In FP8, it takes up to four.
        ({"tokens": (6200,), "k": 1664, "classes": 48}, {}),
        ({"tokens": (), "k": 200, "classes": 7, "dtype": F16}, {}),
    ],
    ids=str,
)
def test_the_mean_and_its_gradients_match_float64(sizes, options, recipe, rng):
    x, w, labels = operands(rng, **sizes)
    labels = labels if labels.ndim else abs(labels)
    results = both_passes(recipe=recipe, **options)(x, w, labels)
    check_mean(results, x, w, labels, recipe, **options)
    assert [y.dtype for y in jax.tree.leaves(results)] == [F32, x.dtype, F32]
    alone = jax.jit(functools.partial(linear_cross_entropy, recipe=recipe, **options))
    np.testing.assert_allclose(alone(x, w, labels), results[0], rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"dgrad": "bf16", "wgrad": "tile", "power_of_two": False},
        {"wgrad": "bf16", "gradient_dtype": E5M2},
        {"forward_dtype": E5M2},
    ],
    ids=str,
)
def test_a_recipe_is_honoured_for_a_tied_embedding(options, kernel_backend, rng):
    (x, w, labels), recipe = operands(rng, (300,)), Recipe(backend=kernel_backend, **options)
    loss, (dx, dw) = both_passes(tied, recipe=recipe)(x, w.T, labels)
    check_mean((loss, (dx, dw.T)), x, w, labels, recipe)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_weights_and_cotangents_scale_each_token(reduction, recipe, rng):
    x, w, labels = operands(rng)
    weights = rng.uniform(0, 2, labels.shape).astype(F32)
    cotangent = rng.uniform(-2, 2, labels.shape if reduction == "none" else ()).astype(F32)

    @jax.jit
    def passes(x, w, weights):
        def loss(x, w, weights):
            options = {"weights": weights, "reduction": reduction, "recipe": recipe}
            return linear_cross_entropy(x, w, labels, **options)

        y, pullback = jax.vjp(loss, x, w, weights)
        return y, *pullback(cotangent)

    losses, dx, dw = exact(x, w, labels, weights * cotangent, recipe)
    y, *gradients = passes(x, w, weights)
    assert_close(y, losses * weights if reduction == "none" else np.sum(losses * weights))
    for actual, wanted in zip(gradients, (dx, dw, losses * cotangent), strict=True):
        assert_close(actual, wanted, BOUND[bool(recipe)])


def test_the_small_entries_of_a_flat_softmax_survive(recipe, rng):
    """Operands of one sign, so that no error cancels. Most classes are nobody's label."""
    x, w, _ = operands(rng, (250,), 32, 20_000, spread=0.05)
    x, labels = abs(x), rng.integers(0, 20_000, 250, np.int32)
    _, (_, dw) = both_passes(recipe=recipe)(x, w, labels)
    wanted, unlabelled = (
        exact(x, w, labels, 1 / 250, recipe)[2],
        np.setdiff1d(range(20_000), labels),
    )
    assert_close(dw[:, unlabelled], wanted[:, unlabelled], 1e-2)
    assert_close(dw[:, labels], wanted[:, labels], 1e-2)


def test_a_confident_prediction_keeps_its_small_loss_and_gradient(recipe, rng):
    _, w, labels = operands(rng, (200,), 128, spread=1.0)
    labels = abs(labels)
    x = (w.T[labels] * 16).astype(BF16)
    losses, dx, _ = exact(x, w, labels, 1, recipe)
    assert np.median(losses) < 1e-2
    loss, (found, _) = both_passes(reduction="sum", recipe=recipe)(x, w, labels)
    np.testing.assert_allclose(loss, losses.sum(), rtol=1e-2)
    assert_close(found, dx, BOUND[bool(recipe)])


def test_huge_logits_give_finite_results(recipe, rng):
    x, w, labels = operands(rng, spread=1e5)
    loss, gradients = both_passes(recipe=recipe)(x, w, labels)
    np.testing.assert_allclose(loss, exact(x, w, labels, 1, recipe)[0][labels >= 0].mean(), 1e-3)
    assert all(np.isfinite(f64(gradient)).all() for gradient in gradients)


def test_bad_tokens_show_unless_they_are_ignored(recipe, rng):
    x, w, labels = operands(rng, (140,))
    labels[:4], x[0], x[1, 5] = (-100, 3, 300, 4), np.nan, np.inf
    each = jax.jit(functools.partial(linear_cross_entropy, reduction="none", recipe=recipe))
    losses = np.asarray(each(x, w, labels))
    assert losses[0] == 0
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(losses)), [1, 2])
    run = both_passes(recipe=recipe)
    labels[1] = -1
    assert np.isnan(run(x, w, labels)[1][1]).any()
    labels[2] = -1
    check_mean(run(x, w, labels), x, w, labels, recipe)


def test_the_cotangent_of_an_ignored_token_reaches_no_gradient(rng):
    def loss(*args):
        return jnp.sqrt(linear_cross_entropy(*args, reduction="none")).sum()

    x, w, labels = operands(rng, (40,), spread=1)
    labels[0] = -1
    scale = 0.5 / np.sqrt(np.where(labels < 0, 1, exact(x, w, labels, 1)[0]))
    _, gradients = both_passes(loss)(x, w, labels)
    for actual, wanted in zip(gradients, exact(x, w, labels, scale)[1:], strict=True):
        assert_close(actual, wanted, BOUND[False])


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_mean_of_nothing_is_zero(tokens, rng):
    x, w, _ = operands(rng, (tokens,))
    results = both_passes()(x, w, np.full(tokens, -1, np.int8))
    assert not any(np.any(f64(y)) for y in jax.tree.leaves(results))


def test_a_number_can_be_the_weight(rng):
    args = operands(rng, (3,))
    whole, half = (linear_cross_entropy(*args, weights=w, reduction="sum") for w in (None, 0.5))
    np.testing.assert_allclose(2 * half, whole)


def test_labels_keep_their_upper_bits(rng):
    x, w, _ = operands(rng, (3,))
    losses = linear_cross_entropy(x, w, np.array([2**32 + 1, -(2**32), 1]), reduction="none")
    assert np.isnan(losses[0])
    assert losses[1] == 0 < losses[2]


def test_a_float16_gradient_survives_until_the_loss_is_scaled(rng):
    x, w, labels = operands(rng, dtype=F16, spread=1e-4)
    dx = jax.jit(jax.grad(lambda x: 2.0**20 * linear_cross_entropy(x, w, labels)))(x)
    assert_close(dx, exact(x, w, labels, 2**20 / (labels >= 0).sum())[1], BOUND[False])


@pytest.mark.parametrize("recipe", [None, Recipe()], ids=["bf16", "FP8"])
def test_stored_weights(recipe, rng):
    x, w, labels = operands(rng, (130,))
    stored = reference.quantize(w.T, TILE)
    loss, dx = jax.jit(jax.value_and_grad(functools.partial(tied, recipe=recipe)))(
        x, stored, labels
    )
    losses, wanted, _ = exact(x, decode(stored).T, labels, 1 / (labels >= 0).sum(), recipe)
    np.testing.assert_allclose(loss, losses[labels >= 0].mean(), rtol=2e-4)
    assert_close(dx, wanted, BOUND[bool(recipe)])
    ready = both_passes(lambda x, w: linear_cross_entropy(x, prequantize(w), labels, recipe=recipe))
    check_mean(ready(x, w), x, decode(stored).T, labels, recipe)


def test_vmap_over_examples_and_over_heads(recipe, rng):
    x, w, labels = operands(rng, (2, 128))
    loss = functools.partial(linear_cross_entropy, recipe=recipe)
    scale = np.array([1, -3], F32)
    total = both_passes(lambda x, w: jax.vmap(loss, (0, None, 0))(x, w, labels) @ scale)
    _, dx, dw = exact(x, w, labels, (scale / (labels >= 0).sum(1))[:, None], recipe)
    for actual, wanted in zip(total(x, w)[1], (dx, dw), strict=True):
        assert_close(actual, wanted, BOUND[bool(recipe)])
    heads = np.stack([w, -w])
    each = jax.jit(jax.vmap(both_passes(loss), (None, 0, 0)))(x[0], heads, labels)
    check_mean(jax.tree.map(lambda y: y[1], each), x[0], -w, labels[1], recipe)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_both_passes_take_three_gemms(reduction, rng):
    def loss(*args):
        return jnp.sin(linear_cross_entropy(*args, reduction=reduction)).sum()

    x, w, labels = operands(rng, (2304,), 1024)  # That is two chunks.
    analysis = both_passes(loss).lower(x, w, labels).compile().cost_analysis()
    assert round(analysis["flops"] / (2 * x.size * w.shape[1])) == 3


def test_saveable_keeps_the_gradients(rng):
    def ops(policy):
        loss = jax.checkpoint(lambda *args: jnp.sin(linear_cross_entropy(*args)), policy=policy)
        traced = jax.make_jaxpr(jax.value_and_grad(loss))(*operands(rng))
        return sum("cross_entropy" in eqn.primitive.name for eqn in equations(traced.jaxpr))

    assert (ops(saveable), ops(None)) == (1, 2)


def test_memory_does_not_grow_with_the_logits(recipe):
    def temporaries(tokens):
        types = ((tokens, 128), BF16), ((128, 8192), F32), ((tokens,), np.int32)
        lowered = both_passes(recipe=recipe).lower(*(jax.ShapeDtypeStruct(*t) for t in types))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16384) - temporaries(2048) < 14336 * 8192 / 8


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, Recipe()], ids=["bf16", "FP8"])
def test_a_tied_embedding_is_not_transposed_and_every_run_gives_the_same_bits(recipe, rng):
    x, w, labels = operands(rng, (2048,), 512, 20_096)
    passes, embedding = both_passes(tied, recipe=recipe), w.T.copy()
    on_w = compiled_opcodes(passes, x[:128], embedding, labels[:128], least_size=w.size)
    assert not {"transpose", "copy"} & set(on_w)
    first, *others = (jax.tree.leaves(passes(x, embedding, labels)) for _ in range(5))
    check_mean((first[0], (first[1], first[2].T)), x, w, labels, recipe)
    for other in others:
        jax.tree.map(reference.assert_same_bits, other, first)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("types", "recipe", "tokens"),
    [(AUTO, None, "a"), (AUTO, Recipe(), "b"), (EXPLICIT, Recipe(), "a")],
    ids=["bf16", "FP8 with tokens on the same axis", "explicit"],
)
def test_a_sharded_vocabulary_is_never_gathered(types, recipe, tokens, rng):
    x, w, labels = operands(rng, (4, 128), 128, 4 * 1100)
    specs = P(tokens), P(None, "b"), P(tokens)
    passes = both_passes(recipe=recipe, z_loss=1e-2)
    results, collectives = run_sharded(passes, (x, w, labels), specs, (P(), specs[:2]), types)
    check_mean(results, x, w, labels, recipe, z_loss=1e-2)
    assert max(c.size for c in collectives) <= w.size / 4


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_a_fully_sharded_head_with_a_loss_for_each_token(types, rng):
    x, w, labels = operands(rng, (8, 64), 128)
    specs = P(("a", "b")), P(("a", "b")), P(("a", "b"))
    passes = both_passes(lambda *args: linear_cross_entropy(*args, reduction="none").sum())
    (_, gradients), _ = run_sharded(passes, (x, w, labels), specs, (P(), specs[:2]), types)
    for actual, wanted in zip(gradients, exact(x, w, labels, 1)[1:], strict=True):
        assert_close(actual, wanted, BOUND[False])


@pytest.mark.usefixtures("on_cpu")
def test_a_vocabulary_that_the_mesh_does_not_divide_warns(rng):
    def loss(x, w, labels):
        return linear_cross_entropy(x, jax.lax.with_sharding_constraint(w, P(None, "b")), labels)

    with pytest.warns(UserWarning, match="of size 301, is sharded 4 ways.* does not divide it"):
        run_sharded(loss, operands(rng, (8,), classes=301), (P(),) * 3, P(), run=False)


@pytest.mark.usefixtures("on_cpu")
def test_data_parallelism_under_shard_map(rng):
    x, w, labels = operands(rng, (2, 128))

    @jax.shard_map(mesh=make_mesh(), in_specs=(P("a"), P(), P("a")), out_specs=P())
    def loss(*args):
        return jax.lax.psum(linear_cross_entropy(*args, reduction="sum", recipe=Recipe()), "a")

    _, gradients = both_passes(loss)(x, w, labels)
    for actual, wanted in zip(gradients, exact(x, w, labels, 1, Recipe())[1:], strict=True):
        assert_close(actual, wanted, BOUND[True])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_explain_and_monitor_see_it(reduction, rng):
    x, w, labels = operands(rng)

    @functools.partial(autocast, fp8=Recipe())
    def loss(params, x):
        return tied(x, params["table"], labels, reduction=reduction, recipe=Recipe()).sum()

    params = {"table": w.T}
    [(path, _, precision, *_)] = rows_of(loss, params, x)
    assert (path, precision) == ("table", "FP8")
    _, health = jax.jit(monitor(jax.value_and_grad(loss, (0, 1))))(params, x)
    products = {"forward": ("x", "w"), "dgrad": ("dy", "w"), "wgrad": ("x", "dy")}
    assert set(health.names) == {f"table/{p}/{own}" for p in products for own in products[p]}
    scalars, largest = health.scalars(), 1 / (labels >= 0).sum() if reduction == "mean" else 1
    np.testing.assert_allclose(scalars["table/dgrad/dy/amax"], largest, rtol=1e-2)
    np.testing.assert_allclose(scalars["table/forward/w/amax"], abs(w).max())
    assert all(1e-3 < scalars[f"{name}/error"] < 4e-2 for name in health.names)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"w": np.ones((5, 8), F32)}, ValueError, r"w must have shape \(8, V\).*w\.mT"),
        ({"labels": np.ones(2, F32)}, TypeError, "labels must be integers, got float32"),
        ({"labels": np.ones((2, 1), int)}, ValueError, r"labels must have shape \(2,\)"),
        ({"weights": np.ones(3)}, ValueError, r"weights must broadcast to .* \(2,\), got \(3,\)"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"z_loss": jnp.ones}, TypeError, "z_loss must be a static number"),
        ({"recipe": "fp8"}, TypeError, "recipe must be a Recipe"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    given = {"x": np.ones((2, 8), F32), "w": np.ones((8, 5), F32), "labels": np.ones(2, int)}
    with pytest.raises(error, match=f"linear_cross_entropy: {message}"):
        linear_cross_entropy(**given | change)


def test_forward_mode_and_second_derivatives_raise(rng):
    x, w, labels = operands(rng, (2,))
    loss = functools.partial(linear_cross_entropy, x, labels=labels)
    with pytest.raises(TypeError, match="linear_cross_entropy has reverse-mode derivatives only"):
        jax.jvp(loss, [w], [w])
    with pytest.raises(TypeError, match="linear_cross_entropy has first derivatives only"):
        jax.eval_shape(jax.grad(lambda w: jax.grad(loss)(w).sum()), w)
