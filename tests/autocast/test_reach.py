"""Which products `autocast` gives FP8, and that it says so of those that it cannot reach."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from explained import fp8_paths, fp8_share, precisions, rows_of
from jax import P, lax
from jax.experimental import pallas, xla_metadata
from meshes import make_mesh
from programs import equations, with_custom_vjp
from reference import BF16, F32, ROW, TILE, assert_close, decode, f64, random_quantized

from jaxbf16 import Recipe, all_gather, autocast, explain, matmul, prequantize, swiglu

in_fp8 = functools.partial(autocast, fp8=Recipe())
BOUND = reference.BOUND[BF16]


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, F32)


W, X = shaped(128, 128), shaped(8, 128)


def narrow(rng, *shape):
    return rng.standard_normal(shape).astype(BF16).astype(F32)


def messages_of(fn, *args):
    """The warnings of two calls."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            jax.eval_shape(lambda *args: fn(*args), *args)
    return [str(warning.message) for warning in caught]


SCALED = {
    "times one": lambda w, s: w * 1,
    "on the left": lambda w, s: 0.5 * w,
    "divided": lambda w, s: w / 4,
    "negated": lambda w, s: -w,
    "traced": lambda w, s: w * s,
    "computed": lambda w, s: w * lax.rsqrt(s * 8),
    "broadcast": lambda w, s: jnp.broadcast_to(s, w.shape) * w,
    "in jit": jax.jit(lambda w, s: (w * s).astype(F32)),
}


@pytest.mark.parametrize("scale", SCALED.values(), ids=SCALED)
def test_a_weight_times_a_scalar_is_a_weight(scale, rng):
    w, x, s = narrow(rng, 128, 128), narrow(rng, 8, 128), np.float32(2)
    y = in_fp8(lambda w, x, s: x @ scale(w, s))(w, x, s)
    assert_close(y, reference.linear(x, scale(w, s), y, Recipe())[0], BOUND)


@pytest.mark.parametrize("factor", [1, 0.75, -2])
def test_a_stored_weight_times_a_constant(factor, rng):
    w, x = random_quantized(rng, (128, 128), TILE), narrow(rng, 8, 128)
    fn = in_fp8(lambda w, x: x @ (w * factor))
    expected = decode(reference.quantize(x, ROW)) @ decode(w) * factor
    assert_close(fn(w, x), expected, BOUND if factor > 0 else 4e-2)
    assert ("quantized again" in rows_of(fn, w, x)[0][4]) == (factor < 0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda params, x: x @ params["w"],
        lambda *, params, x: x @ params["w"],
        lambda **given: given["x"] @ given["params"]["w"],
    ],
)
def test_parameters_by_keyword(fn):
    cast = in_fp8(fn)
    assert fp8_paths(lambda w, x: cast(x=x, params={"w": w}), W, X) == ["w"]


def in_custom_vmap(fn):
    custom = jax.custom_batching.custom_vmap(fn)
    custom.def_vmap(lambda size, mapped, w, x: (2 * fn(w, x), True))
    return custom


def with_flag(flag, transform):
    def wrap(fn):
        if flag not in jax.config.values:
            pytest.skip(f"this JAX has no {flag}")
        jax.config.update(flag, True)
        return transform(fn)

    return wrap


def with_custom_jvp(fn):
    custom = jax.custom_jvp(fn)
    custom.defjvp(functools.partial(jax.jvp, fn))
    return custom


def with_metadata(fn):
    if not hasattr(xla_metadata, "xla_metadata_call"):
        from jax.experimental.scheduling_groups import xla_metadata_call

        return xla_metadata_call(fn, group="1")
    return xla_metadata.xla_metadata_call(fn, group="1")


CALLS = {
    "composite": lambda fn: lax.composite(fn, "my.layer"),
    "custom_vmap": in_custom_vmap,
    "xla_metadata_call": with_metadata,
    "remat3": with_flag("jax_remat3", jax.checkpoint),
    "custom_vjp3": with_flag("jax_custom_vjp3", with_custom_vjp),
    "custom_jvp3": with_flag("jax_custom_jvp3", with_custom_jvp),
}


@pytest.fixture
def restored_flags():
    flags = {name: value for name, value in jax.config.values.items() if name.endswith("3")}
    yield
    for name, value in flags.items():
        jax.config.update(name, value)


@pytest.mark.usefixtures("restored_flags")
@pytest.mark.parametrize("name", CALLS)
def test_it_reaches_into_every_kind_of_call(name, rng):
    fn, w, x = (
        CALLS[name](lambda w, x: x @ w),
        rng.standard_normal((128, 128), F32),
        narrow(rng, 8, 128),
    )
    assert_close(jax.jit(autocast(fn))(w, x), f64(x) @ f64(w.astype(BF16)), 1e-5)
    assert_close(in_fp8(fn)(w, x), reference.linear(x, w, x, Recipe())[0], BOUND)
    if name.endswith("3"):
        dx = jax.grad(lambda x: jnp.vdot(autocast(fn)(w, jnp.tanh(x)), x))(0 * x + 1)
        assert_close(dx, jax.grad(lambda x: jnp.vdot(fn(w, jnp.tanh(x)), x))(0 * x + 1), 1e-2)


def test_a_custom_batching_rule_holds_and_is_cast(rng):
    w, x = rng.standard_normal((16, 16), F32), narrow(rng, 3, 8, 16)
    y = jax.vmap(autocast(in_custom_vmap(lambda w, x: x @ w)), (None, 0))(w, x)
    assert_close(y, 2 * f64(x) @ f64(w.astype(BF16)), 1e-5)


def in_pallas(params, x):
    def kernel(x, w, y):
        y[...] = x[...] @ w[...]

    return pallas.pallas_call(kernel, X, interpret=True)(x @ params["up"], params["experts"])


def in_ffi(params, x):
    return jax.ffi.ffi_call("their_gemm", X)(x @ params["up"], params["experts"])


@pytest.mark.parametrize(("fn", "name"), [(in_pallas, "pallas_call"), (in_ffi, "ffi_call")])
def test_a_weight_that_enters_a_kernel_is_named(fn, name):
    args, cast = ({"up": W, "experts": W}, X), in_fp8(fn)
    [message] = messages_of(cast, *args)
    assert f"a product with experts is inside {name}" in message
    assert "Write it with jnp.matmul" in message
    assert rows_of(cast, *args)[1][::4] == ["experts", f"it is inside {name}, out of reach"]


def test_a_float32_product_in_an_unknown_primitive_warns():
    def solve(w, x):
        return lax.custom_linear_solve(lambda v: w @ v, x, lambda matvec, b: b)

    [message] = messages_of(autocast(solve), W, shaped(128))
    assert "inside custom_linear_solve" in message
    assert not messages_of(autocast(jnp.linalg.solve), W, shaped(128))  # It asks for float32.


@pytest.mark.parametrize(
    ("fn", "w", "reason"),
    [
        (lambda w, x: x @ jnp.ones((128, 128)), W, "no operand is a matrix from params"),
        (lambda w, x: x @ w, shaped(128, 8), "the weight has an axis under 128"),
        (lambda w, x: jnp.dot(x, w, precision="highest"), W, "it asks for the highest precision"),
        (lambda w, x: x, W, "fn has no product"),
    ],
)
def test_a_recipe_that_reaches_nothing_warns_once(fn, w, reason):
    [message] = messages_of(in_fp8(fn), w, X)
    assert f"the fp8 recipe reaches no product ({reason})" in message


def test_a_recipe_that_reaches_something_is_quiet_when_jit_has_cached_it():
    fn, arrays = jax.jit(lambda w, x: x @ w), (jnp.ones(W.shape), jnp.ones(X.shape))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert in_fp8(fn)(*arrays)[0, 0] == in_fp8(fn)(*arrays)[0, 0] == 128
        assert in_fp8(lambda w, x: matmul(x, w))(*arrays)[0, 0] == 128


ALTERATIONS = {
    "mask": lambda w: w * np.tri(128, dtype=F32),
    "einsum": lambda w: jnp.einsum("ij,j->ij", w, jnp.arange(128.0)),
    "scatter": lambda w: w.at[0].set(0),
    "permutation": lambda w: w[:, np.arange(128)[::-1]],
    "rounding": lambda w: lax.reduce_precision(w, 8, 7),
    "branch": lambda w: lax.cond(w[0, 0] > 0, lambda: w.T, lambda: w),
}


@pytest.mark.parametrize("alter", ALTERATIONS.values(), ids=ALTERATIONS)
def test_an_altered_weight_warns_and_a_rule_gives_it_fp8(alter):
    def fn(params, x):
        return x @ params["up"] @ alter(params["masked"])

    args = {"up": W, "masked": W}, X
    [message] = messages_of(in_fp8(fn), *args)
    assert "masked stays out of FP8, because arithmetic was done on the weight" in message
    assert fp8_paths(in_fp8(fn, rules={"masked": Recipe()}), *args) == ["up", "masked"]


def test_a_weight_stays_one_through_a_custom_gradient(rng):
    halving = jax.custom_vjp(lambda w: w)
    halving.defvjp(lambda w: (w, None), lambda _, dw: (dw / 2,))
    w, x = narrow(rng, 128, 128), narrow(rng, 8, 128)
    fn = in_fp8(lambda w, x: (x @ halving(w)).sum())
    assert fp8_share(fn, w, x) == fp8_share(jax.grad(fn), w, x) == 1
    assert_close(jax.jit(jax.grad(fn))(w, x), f64(x).sum(0)[:, None] * np.full(128, 0.5), 5e-2)


def test_a_prequantized_that_is_kept_out_of_fp8_warns(rng):
    fn = autocast(lambda params, x: x @ params["w"], rules={"w": F32})
    [message] = messages_of(fn, {"w": prequantize(narrow(rng, 128, 128))}, X)
    assert "w is kept out of FP8 (the rule w says so), but it is a Prequantized" in message


@pytest.mark.parametrize(
    "choose",
    [lambda s: s == s.max(-1, keepdims=True), lambda s: s >= jnp.sort(s)[:, -8, None]],
    ids=["maximum", "eighth"],
)
def test_scores_that_are_compared_with_their_best_are_a_routers(choose):
    fn = in_fp8(lambda p, x: choose(jax.nn.sigmoid(x @ p["up"] @ p["gate"])))
    assert precisions(fn, {"up": W, "gate": W}, X) == {"up": "FP8", "gate": "float32"}


@pytest.mark.parametrize(
    "after",
    [lambda y: y.max(0), lambda y: jnp.clip(y, -7, 7), lambda y: jax.nn.softmax(y @ y.T) @ y],
    ids=["pooling", "clip", "attention"],
)
def test_the_comparisons_in_a_derivative_choose_nothing(after):
    fn = in_fp8(jax.grad(lambda p, x: after(x @ p["up"]).sum(), 1))
    assert fp8_paths(fn, {"up": W}, X) == ["up", "up"]
    assert "float32" not in [precision for _, _, precision, *_ in rows_of(fn, {"up": W}, X)]


def test_a_position_that_is_broadcast_does_not_make_an_activation_a_weight():
    def fn(params, x):
        return (x + jnp.broadcast_to(params["pos"], x.shape)) @ jnp.tril(params["masked"])

    args = {"pos": X, "masked": W}, shaped(2, 8, 128)
    assert fp8_paths(autocast(fn, rules={"masked": Recipe()}), *args) == ["masked"]


def test_promotion_and_a_quantized_result_do_not_cost_fp8():
    def fn(params, x):
        return jnp.round(x.astype(BF16).astype(F32) @ params["key"] * 16).astype(np.int8)

    assert "FP8 does 100.0%" in explain(in_fp8(fn), params={"key": W}, x=X)


def nameless(weights, tokens):
    """An embedding, a layer with adapters, a router of 128 experts, and a head."""
    table, up, a, b, router, down, head = weights
    x = table[tokens]
    h = jax.nn.gelu(x @ up + x @ a @ b)
    scores, _ = lax.top_k(jax.nn.sigmoid(x @ router), 2)
    x += h * scores.sum(-1, keepdims=True) @ down
    return optax.softmax_cross_entropy_with_integer_labels(jnp.tanh(x @ head), tokens).mean()


NAMELESS = [W, W, shaped(128, 8), shaped(8, 128), W, W, shaped(128, 2048)], np.arange(8)


def test_routers_heads_and_adapters_are_known_by_what_they_do():
    assert {row[0]: row[2::2] for row in rows_of(in_fp8(nameless), *NAMELESS)} == {
        "1": ["FP8", ""],
        "2": ["bfloat16", "the weight has an axis under 128"],
        "3": ["bfloat16", "the weight has an axis under 128"],
        "4": ["float32", "it is a router"],
        "5": ["FP8", ""],
        "6": ["bfloat16", "it is a head"],
    }


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint, jax.jit])
def test_they_are_known_in_a_gradient_that_fn_takes(wrap):
    assert set(fp8_paths(in_fp8(jax.grad(wrap(nameless))), *NAMELESS)) == {"1", "5"}


def test_a_head_that_is_sampled_from_and_the_stack_before_it():
    def sample(params, x):
        x = lax.scan(lambda x, w: (x + x @ w, None), x, params["a"])[0]
        return jax.random.categorical(jax.random.key(0), x @ params["b"].T)

    params = {"a": shaped(2, 128, 128), "b": shaped(2048, 128)}
    assert precisions(in_fp8(sample), params, X) == {"a": "FP8", "b": "bfloat16"}


def test_the_projections_before_a_softmax_are_no_heads():
    def attend(p, x):
        return jax.nn.softmax(x @ p["query"] @ (x @ p["key"]).T) @ x

    assert fp8_paths(in_fp8(attend), {"query": W, "key": W}, X) == ["query", "key"]


def test_padding_a_median_and_an_added_position_change_nothing():
    def fn(p, x):
        h = (x + p["positions"]) @ jnp.pad(p["a"], [(0, 0), (0, 8)])
        y = h @ jnp.concatenate([p["b"], jnp.zeros((8, 128))])
        return jnp.median(h, -1), y, (x + p["positions"]) @ (x + p["positions"]).T

    assert fp8_paths(in_fp8(fn), dict.fromkeys(["a", "b", "positions"], W), W) == ["a", "b"]


def test_the_last_of_a_stack_can_be_a_head():
    fn = in_fp8(lambda w, x: jax.nn.log_softmax(x @ w[0] @ w[1]))
    assert [row[2] for row in rows_of(fn, shaped(2, 128, 128), X)] == ["FP8", "bfloat16"]


def test_a_gate_with_a_routers_name_goes_by_its_use():
    def gate(params, x):
        return x @ params["mlp"]["gate"]["weight"]

    def mlp(params, x):
        return jax.nn.silu(gate(params, x)) @ params["down"]

    args = {"mlp": {"gate": {"weight": W}}, "down": W}, X
    assert fp8_paths(in_fp8(mlp), *args) == ["mlp.gate.weight", "down"]
    assert fp8_paths(in_fp8(lambda p, x: gate(p, x @ p["down"])), *args) == ["down"]


@pytest.mark.usefixtures("on_cpu")
def test_a_weights_size_is_its_whole_size_in_shard_map():
    @jax.shard_map(mesh=make_mesh(), in_specs=(P(None, "b"), P()), out_specs=P(None, "b"))
    def layer(params, x):
        return x @ params["wide"], x @ params["narrow"]

    assert fp8_paths(in_fp8(layer), {"wide": W, "narrow": shaped(128, 64)}, X) == ["wide"]


@pytest.mark.parametrize("fill", [-2, 0, 1000, None])
def test_a_stored_matrix_that_is_filled_in(fill, rng):
    w, x = random_quantized(rng, (2, 128, 128), TILE), np.ones((1, 128), F32)
    y = in_fp8(lambda w, x: x @ jnp.take(w, 5, axis=0, mode="fill", fill_value=fill))(w, x)
    np.testing.assert_array_equal(y, np.full((1, 128), np.nan if fill is None else 128 * fill))


USES = {
    "@": lambda w, x: x @ w[1],
    "matmul": lambda w, x: matmul(x, w[1]),
    "transposed": lambda w, x: (w.mT[1] @ x.T).T,
    "scan": lambda w, x: lax.map(lambda w: x @ (w * 1), w)[1],
    "take": lambda w, x: x @ jnp.take(w, jnp.array(1), axis=0),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_prequantized_leaf_is_a_weight_whose_gradient_flows_back(use, rng):
    w, x, dy = narrow(rng, 2, 128, 256), narrow(rng, 8, 128), narrow(rng, 8, 256)
    recipe = Recipe(power_of_two=False)  # Quantizing it again, by the default recipe, would show.

    def fn(w, x):
        return in_fp8(use)(prequantize(w, recipe=recipe), x)

    y, pullback = jax.vjp(jax.jit(fn), w, x)
    w8, (dw, dx) = decode(reference.quantize(w[1], TILE, power_of_two=False)), pullback(dy)
    assert_close(y, decode(reference.quantize(x, ROW)) @ w8, BOUND)
    assert_close(dx, decode(reference.quantize(dy, ROW)) @ w8.T, BOUND)
    assert_close(dw, np.stack([0 * w8, reference.linear(x, w[1], dy, Recipe())[2]]), BOUND)


@pytest.mark.usefixtures("on_cpu")
def test_a_gathered_prequantized_leaf_has_its_numbers_in_any_use(rng):
    @jax.shard_map(mesh=make_mesh(), in_specs=P("a"), out_specs=P("a"))
    def rows(w):
        whole = all_gather(prequantize(w), "a", tiled=True)
        return autocast(lambda w: w @ w[:128], rules={"": BF16})(whole)

    w = narrow(rng, 256, 128)
    with pytest.warns(UserWarning, match="still has FP8's error"):
        assert_close(jax.jit(rows)(w)[:256], w @ w[:128], 5e-2)


def test_explain_ends_with_the_share_of_flops():
    def model(params, x):
        x = lax.scan(lambda x, w: (x @ w, None), x, params["stack"])[0]
        x = lax.ragged_dot(x, params["experts"], jnp.array([3, 5]))
        return swiglu(x, *[params["up"]] * 3) @ params["head"]

    shapes = {"stack": shaped(5, 128, 128), "experts": shaped(2, 128, 128), "up": W}
    args = shapes | {"head": shaped(128, 384)}, X
    assert fp8_share(in_fp8(model), *args) == 9 / 12
    assert fp8_share(autocast(model), *args) == 3 / 12
    assert fp8_share(jax.grad(lambda *a: in_fp8(model)(*a).sum(), (0, 1)), *args) == 9 / 12
    assert fp8_share(lambda: ()) == 0


def test_a_policy_that_offloads_dots_offloads_fp8_products():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    layer = jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum(), policy=policy)
    eqns = list(equations(jax.make_jaxpr(jax.value_and_grad(in_fp8(layer)))(W, X).jaxpr))
    names = [eqn.primitive.name for eqn in eqns]
    assert (names.count("jaxbf16_weight_gemm"), names.count("device_put")) == (1, 2)
