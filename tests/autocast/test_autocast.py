import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from frameworks import needs_nnx, nnx
from jax import P, lax
from meshes import AB, AUTO, EXPLICIT, SUM, run_sharded, summary
from programs import equations, value_and_pullback
from reference import BF16, F16, F32, assert_close, f64

import jaxbf16
from jaxbf16 import autocast, cast_params


def rounded(x, dtype=BF16):
    return f64(np.asarray(x).astype(dtype))


def dtypes_of(names, fn, *args):
    """The float dtypes that enter those primitives, anywhere in the program."""
    eqns = [e for e in equations(jax.make_jaxpr(fn)(*args).jaxpr) if e.primitive.name in names]
    return {
        v.aval.dtype for e in eqns for v in e.invars if jnp.issubdtype(v.aval.dtype, jnp.floating)
    }


PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_operands_are_rounded_in_both_passes(dtype, rng):
    w, x, dy = (rng.standard_normal((32, 32), F32) for _ in range(3))
    results = value_and_pullback(autocast(lambda w, x: x @ w, dtype))(w, x, dy)
    w, x, dy = (rounded(array, dtype) for array in (w, x, dy))
    expected = x @ w, rounded(x.T @ dy, dtype), rounded(dy @ w.T, dtype)  # `fn` returns float32.
    for got, exact in zip(results, expected, strict=True):
        assert got.dtype == F32
        assert_close(got, exact, 1e-4 if dtype == F16 else 5e-4)


@jax.custom_jvp
def with_jvp(w, x):
    return x @ w


with_jvp.defjvp(lambda p, t: (with_jvp(*p), 3 * (t[1] @ p[0] + p[1] @ t[0])))


@jax.custom_vjp
def with_vjp(w, x, count):
    return x @ w, count + 1


with_vjp.defvjp(
    lambda w, x, count: (with_vjp(w, x, count), (w, x)),
    lambda kept, g: (3 * kept[1].T @ g[0], 3 * g[0] @ kept[0].T, None),
)


def layer(w, x):
    return jnp.tanh(x @ w)


def in_shard_map(w, x):
    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(layer, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"))(w, x)


NESTED = {
    "jit": jax.jit(layer),
    "scan": lambda w, x: sum(lax.scan(lambda x, _: (layer(w, x), x @ w), x, length=3)[1]),
    "scan over weights": lambda w, x: lax.scan(
        lambda x, w: (layer(w, x), None), x, jnp.stack([w, w.T]), reverse=True
    )[0],
    "cond": lambda w, x: lax.cond(x[0, 0] < 100, layer, lambda w, x: x, w, x @ w),
    "platform": lambda w, x: lax.platform_dependent(w, x, tpu=lambda w, x: x, default=layer),
    "checkpoint": jax.checkpoint(
        lambda w, x: jax.jit(lambda x: x * np.arange(16, dtype=F32))(layer(w, x))
    ),
    "shard_map": in_shard_map,
    "custom_jvp": lambda w, x: with_jvp(w, jax.nn.softplus(x @ w)),
    "custom_vjp": lambda w, x: with_vjp(w, x @ w, 1)[0],
    "vmap": lambda w, x: jax.vmap(layer, (None, 0))(w, x),
    "grad": lambda w, x: jax.grad(lambda x: jax.checkpoint(layer)(w, x).sum())(x),
    "convolution": lambda w, x: lax.conv(x[None, None], w[None, None, :4, :4], (1, 1), "SAME")[
        0, 0
    ],
    "ragged_dot": lambda w, x: lax.ragged_dot(x, jnp.stack([w, w.T]), jnp.array([5, 11])),
}


@pytest.mark.parametrize("name", NESTED)
def test_reaches_inside_and_holds_under_grad(name, rng):
    arrays = [rng.standard_normal((16, 16), F32) / 4 for _ in range(3)]
    both = value_and_pullback(autocast(NESTED[name]))
    assert dtypes_of(PRODUCTS, both, *arrays) == {BF16}
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(value_and_pullback(NESTED[name]))(*arrays)
    for got, exact in zip(jax.jit(both)(*arrays), expected, strict=True):
        assert got.dtype == F32
        assert_close(got, exact, 2e-2)


def test_loop_carries_keep_their_dtypes():
    def count(w, x):
        return lax.while_loop(lambda total: total < 1000, lambda total: total + x @ w, 0.0)

    w, x = jnp.array([1.001, 0]), jnp.ones(2)
    assert (
        autocast(count)(w, x) == 1000
    )  # A bf16 carry would stop at 256, and an f32 product at 1001.


@pytest.mark.parametrize("given", [F32, BF16])
@pytest.mark.parametrize(
    "fn",
    [jnp.exp, jnp.log, jnp.cumsum, jnp.square, jax.nn.softmax, lambda y: y * y, lambda y: y**3 + y],
)
def test_sums_powers_exp_and_log_are_float32(fn, given, rng):
    x = rng.uniform(1, 20, 512).astype(BF16)
    w = np.eye(512, dtype=given)
    result = autocast(lambda w, x: fn((x @ w).astype(F32)))(w, x.astype(given))
    assert_close(result, fn(x.astype(F32)), 1e-6)


def test_what_follows_a_power_stays_wide_in_a_bf16_program():
    x = jnp.array([17], BF16)
    assert autocast(lambda x: x**2 - 288)(x).tolist() == [1]  # 289 is not a bf16 number.


@pytest.mark.optimized
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: jnp.dot(x, w, precision="highest"),
        lambda w, x: jnp.dot(x, w, precision=lax.DotAlgorithmPreset.F32_F32_F32),
        lambda w, x: jnp.dot(x.astype(int), w.astype(int)),
        lambda w, x: x[:, :1] @ w[:1],
        lambda w, x: jnp.einsum("i,j->ij", x[0], w[0]),
    ],
)
def test_products_that_are_left_alone(fn, rng):
    w, x = (100 * rng.standard_normal((8, 8), F32) for _ in range(2))
    np.testing.assert_array_equal(autocast(fn)(w, x), fn(w, x), strict=True)


@pytest.mark.parametrize(
    "outer",
    [jnp.outer, lambda p, f: p[:, None] @ f[None], functools.partial(jnp.einsum, "i,j->ij")],
)
def test_rotary_embeddings_at_position_100000(outer, rng):
    x, frequencies = (
        rng.standard_normal((4, 64)).astype(BF16),
        10000.0 ** -np.linspace(0, 1, 32, dtype=F32),
    )

    def rotate(w, x, positions):
        angles = outer(positions.astype(F32), frequencies)
        first, second = jnp.split(x @ w, 2, axis=-1)
        return first * jnp.cos(angles) - second * jnp.sin(angles)

    args = np.eye(64, dtype=F32), x.astype(F32), np.arange(100000, 100004)
    assert_close(autocast(rotate)(*args), rotate(*args), 1e-6)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("how", ["select", "add"])
def test_a_fully_masked_row_stays_finite(how, dtype):
    low = np.finfo(F32).min

    def attend(w, x, mask):
        scores = jnp.where(mask, x @ w, low) if how == "select" else x @ w + (1 - mask) * low
        return jax.nn.softmax(scores)

    result = autocast(attend, dtype)(jnp.ones((4, 4)), jnp.ones((2, 4)), jnp.zeros((2, 4)))
    np.testing.assert_array_equal(result, 0.25)


def test_a_small_update_inside_is_not_rounded_away():
    def step(w, x):
        return w - 1e-4 * jax.grad(lambda w: (x @ w).sum())(w)

    np.testing.assert_allclose(
        autocast(step)(jnp.ones((2, 2)), jnp.ones((1, 2))), 0.9999, rtol=1e-6
    )


def test_a_bias_gradient_is_summed_in_float32():
    def total(params, x):
        return (x @ params["w"] + params["b"]).sum()

    gradients = jax.grad(autocast(total))(
        {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}, jnp.ones((1001, 2))
    )
    assert gradients["b"].tolist() == [1001, 1001]


@pytest.mark.parametrize(
    "activation",
    [jax.nn.relu, jax.nn.gelu, jax.nn.silu, jax.nn.softmax, lambda h: jax.nn.standardize(h) * 0.5],
)
def test_the_backward_pass_keeps_16_bits(activation):
    def mlp(params, x):
        return activation(x @ params["up"] + params["bias"]) @ params["down"]

    params = {"up": jnp.ones((8, 32)), "bias": jnp.ones(32), "down": jnp.ones((32, 8))}
    kept = jax.eval_shape(
        lambda params, x: jax.vjp(autocast(mlp), params, x)[1], params, jnp.ones((1000, 8))
    )
    hidden = [leaf.dtype for leaf in jax.tree.leaves(kept) if leaf.shape == (1000, 32)]
    # The activation's input, and its output. A softmax would magnify a rounding of its input.
    assert hidden == [F32 if activation is jax.nn.softmax else BF16, BF16]


def test_everything_else_passes_through():
    key, marker = jax.random.key(0), object()

    def fn(params, key, mode, *, repeat):
        assert (mode, repeat, params["tag"]) == ("train", 2, marker)
        y = params["w"] @ params["w"] * repeat
        return {
            "y": y,
            "key": jax.random.split(key),
            "n": params["n"] + 1,
            "tag": marker,
            "none": None,
        }

    out = autocast(fn)(
        {"w": jnp.ones((2, 2)), "n": jnp.int32(2**24), "tag": marker}, key, "train", repeat=2
    )
    assert (out["y"].dtype, out["n"], out["tag"], out["none"]) == (F32, 2**24 + 1, marker, None)
    assert (out["key"] == jax.random.split(key)).all()
    assert autocast(lambda params: params)({}) == {}


@pytest.mark.optimized
def test_quantized_weights_pass_through(rng):
    w, x = (
        jaxbf16.quantize(rng.standard_normal((8, 8), F32), (128, 128)),
        rng.standard_normal((4, 8), F32),
    )
    np.testing.assert_array_equal(
        autocast(lambda w, x: jaxbf16.matmul(x, w))(w, x), jaxbf16.matmul(x, w)
    )


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.LayerNorm()(linen.gelu(linen.Conv(16, (3,))(x)))
        return linen.Dense(4)(x + linen.SelfAttention(2)(x))


def linen_model():
    return LinenModel().init(jax.random.key(0), jnp.ones((1, 8, 16))), LinenModel().apply


def nnx_model():
    rngs = nnx.Rngs(0)
    attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
    layers = nnx.Linear(16, 16, rngs=rngs), nnx.relu, nnx.RMSNorm(16, rngs=rngs), attention
    return nnx.Sequential(*layers), lambda model, x: model(x)


def equinox_model():
    model = eqx.nn.Sequential(
        [eqx.nn.LayerNorm(16), eqx.nn.MLP(16, 4, 32, 2, jax.nn.gelu, key=jax.random.key(0))]
    )
    return model, lambda model, x: jax.vmap(jax.vmap(model))(x)


@pytest.mark.parametrize(
    "make", [linen_model, pytest.param(nnx_model, marks=needs_nnx), equinox_model]
)
@pytest.mark.parametrize("cast", [False, True])
def test_unmodified_models(make, cast, rng):
    (model, apply), x = make(), rng.standard_normal((2, 8, 16), F32)

    def gradients(apply, model):
        tree = eqx.filter_grad(lambda model: jnp.mean(apply(model, x) ** 2))(model)
        return jnp.concatenate([leaf.ravel().astype(F32) for leaf in jax.tree.leaves(tree)])

    mixed = functools.partial(gradients, autocast(apply), cast_params(model) if cast else model)
    assert dtypes_of(PRODUCTS, mixed) == {BF16}
    assert_close(jax.jit(mixed)(), jax.jit(functools.partial(gradients, apply, model))(), 5e-2)


@needs_nnx
def test_a_stateful_module_does_not_lose_its_updates():
    model, x = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)), jnp.full((4, 2), 6.0)
    with pytest.raises(ValueError, match=r"fn must be pure, but it changed mean"):
        autocast(lambda model, x: model(x))(model, x)
    _, new = autocast(lambda model, x: (model(x), model))(model, x)
    nnx.update(model, nnx.state(new))
    assert model.mean[...].tolist() == [3, 3]


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
@pytest.mark.parametrize("allowed", [False, True])
def test_the_flag_holds_across_shards(allowed, types):
    w, x = np.ones((16, 8), F32), np.zeros((8, 16), F32)
    x[:, ::2] = [256, 1, 1, 1, 1, 1, 1, 1]
    product = functools.partial(jnp.dot, out_sharding=P() if types == EXPLICIT else None)

    def gradient(w, x):
        return jax.grad(autocast(lambda w, x: (x @ w).sum()))(w, x)

    with jaxbf16.config(allow_bf16_reduced_precision_reduction=allowed):
        y, forward = run_sharded(
            autocast(lambda w, x: product(x, w).astype(BF16)),
            (w, x),
            (P(AB), P(None, AB)),
            P(),
            types,
        )
        dw, backward = run_sharded(gradient, (w[:8], x.T), (P(), P(AB)), P(), types)
    assert summary(forward) == summary(backward) == ([("all-reduce", 2)] if allowed else SUM)
    assert allowed or ((y == 264).all() and (dw == 264).all())


@pytest.mark.usefixtures("on_cpu")
def test_no_sum_across_devices_is_narrow(rng):
    def network(params, x):
        x = lax.conv(x, params["kernel"], (1,), "SAME") * params["gain"]
        body = jax.shard_map(
            lambda x, w: lax.psum(x @ w, "b"),
            in_specs=(P("a", None, "b"), P("b")),
            out_specs=P("a"),
        )
        return body(x, params["w"]).sum()

    shapes = {"kernel": (2, 2, 3), "gain": (8,), "w": (8, 4)}
    params = {name: rng.standard_normal(shape).astype(BF16) for name, shape in shapes.items()}
    x = rng.standard_normal((2, 2, 8)).astype(BF16)
    _, collectives = run_sharded(
        jax.value_and_grad(autocast(network)), (params, x), (P(), P("a")), P()
    )
    assert {c.dtype for c in collectives if "reduce" in c.kind} == {"f32"}


@pytest.mark.usefixtures("on_cpu")
def test_dots_saveable_still_sees_products_on_a_mesh():
    fn = autocast(jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable))
    sharding = jax.NamedSharding(
        jax.make_mesh((8,), ("a",), AUTO[:1], devices=jax.devices("cpu")), P("a")
    )
    x = jax.device_put(np.ones((8, 8), F32), sharding)
    assert (
        jax.jit(value_and_pullback(fn)).lower(x, x, x).as_text().count("@PartitionedByJaxbf16") == 3
    )


@pytest.mark.usefixtures("fresh_warnings")
def test_without_bf16_it_warns_once_and_stays_in_float32(monkeypatch):
    monkeypatch.setattr(
        "jaxbf16._runtime.capabilities.why_no_bf16", lambda device: "the GPU is old"
    )
    w = jnp.array([1.001, 0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert autocast(jnp.dot)(w, jnp.ones(2)) > 1
        assert cast_params(w).dtype == F32
        assert cast_params(w, F16).dtype == F16
    [warning] = caught
    assert "stay in float32, because the GPU is old" in str(warning.message)


def test_bad_input():
    with pytest.raises(TypeError, match="autocast: dtype must be bfloat16 or float16, got float32"):
        autocast(layer, F32)
    with pytest.raises(TypeError, match="autocast: fn must be callable, got dict"):
        autocast({})


def test_a_mean_over_a_vmap_axis(rng):
    w, x = (rng.standard_normal((8, 8), F32) for _ in range(2))
    fn = jax.vmap(lambda w, x: lax.pmean(x @ w, "i"), (None, 0), axis_name="i")
    assert_close(autocast(fn)(w, x), fn(w, x), 2e-2)


@needs_nnx
@pytest.mark.parametrize("wrapper", ["remat", "jit"])
def test_flax_wrappers_that_write_back_the_same_state(wrapper):
    model, x = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), jnp.ones((2, 8))
    assert_close(
        autocast(getattr(nnx, wrapper)(lambda model, x: model(x)))(model, x), model(x), 2e-2
    )


@needs_nnx
@pytest.mark.parametrize("how", ["result", "argument", "sow"])
def test_an_update_is_lost_even_if_its_value_is_at_hand(how):
    def fn(model, x):
        y = 2 * x
        if how == "sow":
            model.sow(nnx.Intermediate, "seen", y)
        else:
            model.mean.set_value(y if how == "result" else x)
        return y

    with pytest.raises(ValueError, match="fn must be pure"):
        autocast(fn)(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), jnp.ones(2))


@pytest.mark.parametrize(
    "fn",
    [
        jax.grad(autocast(lambda w: w[jnp.zeros(1000, int)].sum())),
        jax.grad(autocast(lambda w: lax.map(lambda x: x @ w, jnp.ones((1000, 2), BF16)).sum())),
        autocast(lambda w: jax.ops.segment_sum(jnp.tile(w, (500, 1)), jnp.zeros(1000, int), 1)),
    ],
    ids=["lookup", "scan", "segment_sum"],
)
def test_a_bf16_program_adds_in_float32_too(fn):
    assert fn(jnp.ones((2, 2), BF16))[0, 0] == 1000


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_of_bf16_weights_cross_devices_safely(check_vma):
    @jax.shard_map(in_specs=((P("b"), P()), P(AB)), out_specs=P(AB), check_vma=check_vma)
    def network(weights, x):
        return x @ lax.all_gather(weights[0], "b", tiled=True) @ weights[1]

    gradient = jax.grad(autocast(lambda weights, x: network(weights, x).sum()))
    x, specs = np.ones((8, 8), BF16), (P("b"), P())
    dws, collectives = run_sharded(gradient, ((x, x), x), (specs, P(AB)), specs)
    assert (f64(dws) == 64).all()
    assert {c.dtype for c in collectives if "reduce" in c.kind} <= {"f32"}


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    "fn",
    [
        lambda p, s: jnp.log(1 - jnp.clip(jnp.tanh(p["w"] @ p["w"] * 4), 1e-6, 1 - 1e-6)),
        lambda p, s: jnp.log(1 - jax.nn.sigmoid(p["w"] @ p["w"] * 4)),
        lambda p, s: jax.nn.softmax(p["w"] @ p["w"] + p["mask"]),
        lambda p, s: p["w"] @ p["w"] * s,
    ],
    ids=["bound", "sigmoid", "stored mask", "loss scale"],
)
def test_what_16_bits_would_make_infinite(fn, dtype):
    args = {"w": jnp.ones((2, 2)), "mask": jnp.full((2, 2), np.finfo(F32).min)}, jnp.float32(65536)
    assert_close(autocast(fn, dtype)(*args), fn(*args), 1e-3)


def test_a_symbolic_contraction_exports():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("k"), F32)
    exported = jax.export.export(jax.jit(autocast(jnp.dot)))(x, x)
    assert exported.call(jnp.array([1.001, 0]), jnp.ones(2)) == 1


@pytest.mark.usefixtures("on_cpu")
def test_a_sum_left_pending_is_in_float32():
    def fn(w, x):
        return jax.reshard(jnp.dot(x, w, out_sharding=P(unreduced={"b"})), P())

    x = np.ones((8, 8), F32)
    y, collectives = run_sharded(autocast(fn), (x, x), (P("b"), P(None, "b")), P(), EXPLICIT)
    assert (y == 8).all()
    assert summary(collectives) == [("all-reduce", 4)]
