import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from explained import fp8_paths, rows_of
from frameworks import needs_nnx, nnx
from jax import P, lax
from meshes import AUTO, EXPLICIT, make_mesh, may_pad, run_sharded
from programs import custom_calls, equations, lowered_for_cuda
from reference import BF16, F32, ROW, TILE, assert_close, decode, random_quantized, varied

from jaxbf16 import Recipe, autocast, explain, matmul, moe, ragged_dot, swiglu

in_fp8 = functools.partial(autocast, fp8=Recipe())
BOUND = reference.BOUND[BF16]


def narrow(rng, *shape):
    return varied(rng, shape, BF16, octaves=8).astype(F32)


# Each takes w[K, N], however it is stored.
LAYERS = {
    "right": (lambda w: w, lambda w, x: x @ w),
    "transposed": (lambda w: w.T, lambda w, x: x @ w.T),
    "left": (lambda w: w.T, lambda w, x: (w @ x.T).T),
    "one vector at a time": (lambda w: w.T, lambda w, x: jax.vmap(lambda v: w @ v)(x)),
    "einsum": (
        lambda w: w.reshape(2, -1, 4, 34),
        lambda w, x: jnp.einsum("abcd,tab->tcd", w, x.reshape(len(x), 2, -1)).reshape(len(x), -1),
    ),
    "sliced": (lambda w: w[None], lambda w, x: x @ w[0]),
    "in jit and checkpoint": (lambda w: w, jax.checkpoint(jax.jit(lambda w, x: x @ w))),
    "in cond": (
        lambda w: w,
        lambda w, x: lax.cond(x[0, 0] < jnp.inf, jnp.dot, lambda x, w: 0 * x @ w, x, w),
    ),
    "carried by scan": (
        lambda w: w,
        lambda w, x: lax.scan(jax.checkpoint(lambda w, _: (w, x @ w)), w, length=1)[1][0],
    ),
    "joined": (
        lambda w: w,
        lambda w, x: x @ jnp.hstack(jnp.split(lax.optimization_barrier(w), 2, 1)),
    ),
    "in scan": (lambda w: w[None], lambda w, x: lax.scan(lambda c, w: (c, x @ w), 0, w)[1][0]),
}


@pytest.mark.parametrize(("store", "layer"), LAYERS.values(), ids=LAYERS)
def test_a_weight_on_either_side_follows_the_recipe_in_both_passes(store, layer, rng):
    x, w, dy = narrow(rng, 150, 256), varied(rng, (256, 136), F32), narrow(rng, 150, 136)

    @jax.jit
    def passes(w, x):
        y, pullback = jax.vjp(in_fp8(layer), w, x)
        return y, *pullback(dy)

    y, dx, dw = reference.linear(x, w, dy, Recipe())
    for actual, expected in zip(passes(store(w), x), (y, store(dw), dx), strict=True):
        assert_close(actual, expected, BOUND)


def looped(w, x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, x @ w[c[0]].T), (0, x[:, :256]))[
        1
    ]


# Each multiplies by the second of two matrices, stored [N, K].
STORED = {
    "index": lambda w, x: x @ w[1].T,
    "cast, left": lambda w, x: (w.astype(F32)[1] @ x.T).T,
    "take": lambda w, x: x @ jnp.take(w, jnp.array(1), axis=0).T,
    "unstack": lambda w, x: jnp.tanh(x)[:, :1] * 0 + x @ jnp.unstack(w)[1].T,
    "split": lambda w, x: jnp.hstack([x @ part.T for part in jnp.split(w[1], 2)]),
    "scan": lambda w, x: lax.scan(lambda c, w: (c, x @ w.T), 0, w)[1][1],
    "while": looped,
    "carried by while": lambda w, x: lax.while_loop(
        lambda c: c[0] < 2,
        jax.jit(lambda c: (c[0] + 1, c[1], x @ c[1][c[0]].T)),
        (0, w, x[:, :256]),
    )[2],
    "cond": lambda w, x: lax.cond(x[0, 0] < jnp.inf, lambda: x @ w[1].T, lambda: x @ w[0].T),
    "checkpoint": jax.checkpoint(lambda w, x: x @ w[1].T),
    "batch": lambda w, x: jnp.einsum("etk,enk->etn", jnp.stack([x, x]), w)[1],
    "lax.ragged_dot": lambda w, x: lax.ragged_dot(x, w.mT, jnp.array([0, len(x)])),
    "our matmul": lambda w, x: matmul(x, w[1].mT),
    "our ragged_dot": lambda w, x: ragged_dot(x, w.mT, jnp.array([0, len(x)])),
}


@pytest.mark.parametrize("layer", STORED.values(), ids=STORED)
def test_a_quantized_leaf_is_used_as_it_is(layer, rng):
    """Its scales are no powers of two, so quantizing it again would show."""
    x, w = narrow(rng, 9, 328), random_quantized(rng, (2, 256, 328), TILE)
    expected = decode(reference.quantize(x, ROW)) @ decode(w)[1].T
    compiled = jax.jit(in_fp8(layer)).lower(w, x).compile()
    assert_close(compiled(w, x), expected, BOUND)
    assert "bf16[2,256,328]" not in compiled.as_text()


def test_a_quantized_leaf_gets_zeros_and_passes_gradients_on(rng):
    x, w = narrow(rng, 9, 200), random_quantized(rng, (130, 200), TILE)
    dw, dx = jax.grad(in_fp8(lambda w, x: (x @ w.T).sum()), (0, 1))(w, x)
    assert_close(dx, np.ones((9, 130)) @ decode(w), BOUND)
    assert not any(reference.f64(leaf).any() for leaf in jax.tree.leaves(dw))


def test_a_quantized_leaf_that_is_cut_or_looked_up_is_decoded(rng):
    x, w = narrow(rng, 9, 200), random_quantized(rng, (130, 200), TILE)
    fn = in_fp8(lambda w, x: (x @ w[5:].T, w[jnp.array([3, 1])]))
    y, rows = fn(w, x)
    assert_close(y, x @ decode(w)[5:].T, 6e-2)
    assert_close(rows, decode(w)[[3, 1]], BOUND)
    assert "quantized again" in explain(fn, w, x)


def test_a_quantized_leaf_follows_casts_that_change_it_and_scans_over_its_rows(rng):
    x, w = narrow(rng, 9, 128), random_quantized(rng, (130, 128), TILE)
    rounded = decode(w).astype(BF16)
    y = in_fp8(lambda w, x: x @ w.astype(jnp.int8).astype(F32).T)(w, x)
    assert_close(y, reference.linear(x, rounded.astype(np.int8).T, y, Recipe())[0], BOUND)
    with pytest.warns(UserWarning, match="reaches no product"):
        rows = in_fp8(lambda w: lax.scan(lambda c, row: (c, -row), 0, w)[1])(w)
    assert_close(rows, -rounded)


def test_a_quantized_leaf_is_the_weight_beside_another_parameter(rng):
    params = {"w": random_quantized(rng, (8, 16), TILE), "latents": jnp.ones((4, 16))}
    assert fp8_paths(in_fp8(lambda p: p["w"] @ p["latents"].T), params) == ["w"]


def test_a_custom_jvp_that_multiplies_by_a_weight(rng):
    layer = jax.custom_jvp(lambda w, x: x @ w)
    layer.defjvp(lambda p, d: (layer(*p), d[1] @ p[0] + p[1] @ d[0]))
    w, x = narrow(rng, 128, 128), narrow(rng, 4, 128)
    assert_close(
        jax.grad(in_fp8(lambda w, x: layer(w, x).sum()), 1)(w, x), np.ones((4, 128)) @ w.T, BOUND
    )


@needs_nnx
def test_nnx_layers_under_scan_and_remat_stay_weights():
    def twice(layers, x):
        stack = nnx.scan(
            nnx.remat(lambda x, layer: layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return stack(stack(x, layers), layers)

    assert len(fp8_paths(in_fp8(twice), nnx_model().layers, jnp.ones((2, 128)))) == 2


def test_a_cache_is_no_weight_and_a_model_is_no_function():
    variables = {"cache": {"keys": jnp.ones((128, 128))}, "w": jnp.ones((128, 128))}
    fn = in_fp8(lambda v, x: x @ v["w"] @ v["cache"]["keys"])
    assert fp8_paths(fn, variables, jnp.ones((2, 128))) == ["w"]
    with pytest.raises(TypeError, match="this Linear holds them itself"):
        in_fp8(eqx.nn.Linear(4, 4, key=jax.random.key(0)))


@pytest.mark.usefixtures("on_cpu")
def test_a_weight_that_is_gathered_by_hand():
    layer = jax.shard_map(
        lambda p, x: x @ lax.all_gather(p["w"], "a", tiled=True),
        mesh=make_mesh(),
        in_specs=P("a"),
        out_specs=P("a"),
    )
    assert fp8_paths(in_fp8(layer), {"w": jnp.ones((256, 128))}, jnp.ones((4, 256))) == ["w"]


@pytest.mark.usefixtures("on_cpu")
@may_pad
def test_a_quantized_leaf_is_resharded_and_sliced_on_explicit_axes(rng):
    x, w = narrow(rng, 8, 256), random_quantized(rng, (768, 256), TILE)

    def layer(w, x):
        part = jax.reshard(w, P("a"))[:384]
        return x @ part.T

    y, _ = run_sharded(in_fp8(layer), (w, x), (P(), P()), P(), EXPLICIT)
    assert_close(y, decode(reference.quantize(x, ROW)) @ decode(w)[:384].T, BOUND)


def test_ragged_dot(rng):
    x, w, dy = narrow(rng, 150, 144), narrow(rng, 3, 144, 136), narrow(rng, 150, 136)
    sizes = np.int32([131, 0, 9])
    y, pullback = jax.vjp(in_fp8(lambda w, x: lax.ragged_dot(x, w, sizes)), w, x)
    expected = reference.ragged_linear(x, w, dy, sizes, Recipe())
    for actual, wanted in zip((y, *pullback(dy)[::-1]), expected, strict=True):
        assert_close(actual, wanted, BOUND)


@pytest.mark.parametrize("inside", [True, False])
def test_an_equinox_layer_under_vmap_is_one_gemm_with_one_dw(inside):
    layer, x = eqx.nn.Linear(256, 384, key=jax.random.key(0)), jnp.ones((512, 256))
    if inside:
        fn = in_fp8(lambda layer, x: jax.vmap(layer)(x))
    else:
        fn = jax.vmap(in_fp8(lambda layer, x: layer(x)), (None, 0))
    assert len(custom_calls(lowered_for_cuda(fn, layer, x), "fp8_gemm")) == 1
    text = lowered_for_cuda(jax.value_and_grad(lambda *args: fn(*args).sum()), layer, x)
    assert len(custom_calls(text, "fp8_gemm")) == 2
    assert "512x384x256" not in text


def nnx_model():
    class NnxModel(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(50, 128, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 128, decode=False, rngs=rngs)
            self.layers = nnx.vmap(lambda key: nnx.Linear(128, 128, rngs=nnx.Rngs(key)))(
                jax.random.split(rngs(), 3)
            )
            self.lm_head = nnx.Linear(128, 50, rngs=rngs)

        def __call__(self, tokens):
            step = nnx.scan(
                lambda x, layer: x + layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
            )
            return self.lm_head(step(self.attention(self.embed(tokens)), self.layers))

    return NnxModel(nnx.Rngs(0))


class LinenLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(128, name="dense")(x), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(50, 128)
        stack = nn.scan(
            LinenLayer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return embed.attend(stack(name="layers")(embed(tokens), None)[0])


@pytest.mark.parametrize("api", ["linen", pytest.param("nnx", marks=needs_nnx)])
def test_flax_models_with_stacked_layers(api, rng):
    tokens = rng.integers(0, 50, (2, 8))
    if api == "nnx":
        fn, params = (lambda model, tokens: model(tokens)), nnx_model()
        attention = [f"attention.{name}.kernel" for name in ("query", "key", "value", "out")]
        paths = [*attention, "layers.kernel"]
    else:
        fn, params = LinenModel().apply, LinenModel().init(jax.random.key(0), tokens)
        paths = ["params.layers.dense.kernel"]
    found = fp8_paths(in_fp8(fn), params, tokens)
    assert [path.removesuffix(".value") for path in found] == paths
    assert_close(jax.jit(in_fp8(fn))(params, tokens), np.asarray(fn(params, tokens)), 0.1)


def two_layers(params, x):
    return x @ params["mlp"]["up"] @ params["lm_head"]


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (None, ["mlp.up"]),
        (r"mlp\.", ["lm_head"]),
        (lambda _, leaf: leaf.size > 99_999, ["mlp.up", "lm_head"]),
    ],
)
def test_skip_replaces_the_default(skip, expected):
    params = {"mlp": {"up": jnp.ones((128, 128))}, "lm_head": jnp.ones((128, 128))}
    assert fp8_paths(in_fp8(two_layers, skip=skip), params, jnp.ones((2, 128))) == expected


@pytest.mark.parametrize("experts", [(), (3,)])
def test_explain_shows_a_fused_layers_weights_as_they_were_given(experts):
    x, up, down = jnp.ones((4, 128)), jnp.ones((*experts, 128, 256)), jnp.ones((*experts, 256, 128))
    routing = (jnp.zeros((4, 1), jnp.int32), jnp.ones((4, 1))) if experts else ()
    rows = rows_of(moe if experts else swiglu, x, up, up, down, *routing)
    assert [row[1].split(" x ")[1] for row in rows] == [str(list(w.shape)) for w in (up, up, down)]


def test_explain_gives_each_reason_and_runs_nothing():
    def model(params, x, tokens):
        jax.debug.callback(pytest.fail, x)
        looked_up = params["w"][tokens]
        exact = jnp.dot(x, params["w"], precision="highest")
        return x @ params["w"], x @ params["router"], x @ looked_up.T, exact, "text"

    Array = jax.ShapeDtypeStruct
    args = (
        dict.fromkeys(["w", "router"], Array((128, 128), F32)),
        Array((2, 128), F32),
        np.arange(3),
    )
    rows = rows_of(jax.jit(lambda *args: in_fp8(model)(*args)[:4]), *args)
    assert [row[:3] + row[4:] for row in rows] == [
        ["w", "[2, 128] x [128, 128]", "float32", "it asks for the highest precision"],
        ["w", "[2, 128] x [128, 128]", "FP8", ""],
        ["router", "[2, 128] x [128, 128]", "bfloat16", "the weight is skipped"],
        ["", "[2, 128] x [128, 3]", "bfloat16", "no operand is a matrix from params"],
    ]
    assert rows_of(autocast(model), *args)[1][4] == "autocast has no fp8 recipe"
    assert rows_of(model, *args)[1][4] == "it is outside autocast"


def test_explain_names_the_back_end_of_each_pass(gemm_backend):
    recipe = Recipe(backend=gemm_backend, wgrad="bf16")
    loss = autocast(lambda params, x: (x @ params["w"]).sum(), fp8=recipe)
    rows = rows_of(jax.grad(loss, (0, 1)), {"w": jnp.ones((256, 256))}, jnp.ones((256, 256)))
    assert sorted((row[0], *row[2:]) for row in rows) == [
        *[("w", "FP8", gemm_backend, "")] * 2,
        ("w", "bfloat16", "xla", "the recipe says so"),
    ]


def test_a_policy_for_dots_keeps_fp8_products():
    def products(policy):
        layer = jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum(), policy=policy)
        traced = jax.make_jaxpr(jax.value_and_grad(in_fp8(layer)))(*[jnp.ones((256, 256))] * 2)
        return sum(e.primitive.name == "jaxbf16_weight_gemm" for e in equations(traced.jaxpr))

    assert products(jax.checkpoint_policies.dots_with_no_batch_dims_saveable) == 1
    assert products(None) == 2


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_sharded(types, rng):
    x, w = narrow(rng, 16, 256), narrow(rng, 512, 256)
    fn = in_fp8(lambda w, x: (w @ x.T).T)
    y, collectives = run_sharded(fn, (w, x), (P("b"), P("a")), P("a", "b"), types)
    assert_close(y, reference.linear(x, w.T, y, Recipe())[0], BOUND)
    assert not collectives


@pytest.mark.usefixtures("on_cpu")
def test_a_quantized_leaf_enters_shard_map(rng):
    x, w = narrow(rng, 16, 256), random_quantized(rng, (512, 256), TILE)
    layer = jax.shard_map(
        lambda w, x: x @ w.T, mesh=make_mesh(), in_specs=(P("b"), P("a")), out_specs=P("a", "b")
    )
    expected = decode(reference.quantize(x, ROW)) @ decode(w).T
    assert_close(jax.jit(in_fp8(layer))(w, x), expected, BOUND)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fp8": True}, TypeError, "fp8 must be a Recipe or None, got True"),
        ({"skip": ["head"]}, TypeError, "skip must be a regular expression"),
        ({"skip": "("}, ValueError, "skip is not a regular expression"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"autocast: {message}"):
        autocast(two_layers, **options)
