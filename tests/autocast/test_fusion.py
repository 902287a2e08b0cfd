"""Gated MLPs and shared inputs in an unmodified model."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from explained import fp8_paths, precisions
from jax import P
from meshes import AUTO, EXPLICIT, run_sharded
from programs import equations
from reference import BF16, F32, assert_close, f64

from jaxbf16 import Recipe, autocast, monitor, swiglu

in_fp8 = functools.partial(autocast, fp8=Recipe())
NAMES = ("gate", "up", "down")


def ops_in(fn, *args):
    names = (eqn.primitive.name for eqn in equations(jax.make_jaxpr(fn)(*args).jaxpr))
    return collections.Counter(name.removeprefix("jaxbf16_") for name in names if "jaxbf16" in name)


def both_passes(fn):
    def passes(w, x, dy):
        y, pullback = jax.vjp(fn, w, x)
        return y, *pullback(dy)

    return passes


def mlp_operands(rng, dtype=F32, tokens=(2, 128)):
    shapes = (128, 256), (128, 256), (256, 128)
    w = {name: rng.standard_normal(s, F32) / 12 for name, s in zip(NAMES, shapes, strict=True)}
    return w, *rng.standard_normal((2, *tokens, 128)).astype(BF16).astype(dtype)


def plain(w, x):
    return (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]


def with_casts(w, x):
    def linear(x, name):
        return jnp.einsum("...k,kn->...n", x.astype(BF16), w[name].astype(BF16))

    up, gate = linear(x, "up"), linear(x, "gate").astype(F32)
    return linear(up.astype(F32) * jax.nn.sigmoid(gate) * gate, "down").astype(x.dtype)


def for_each_token(w, x):
    """As Equinox writes it, with the weight on the left."""

    def one(x):
        return w["down"].T @ (jax.nn.silu(w["gate"].T @ x) * (w["up"].T @ x))

    return jax.vmap(jax.vmap(one))(x)


def in_calls(w, x):
    """As Haliax traces it, with each product in a call that has a further result."""
    linear = jax.jit(lambda x, w: (0, x @ w))
    hidden = jax.nn.silu(linear(x, w["gate"] * 1.0)[1]) * linear(x, w["up"] * 1.0)[1]
    return linear(hidden, w["down"] * 1.0)[1]


def by_hand(w, x):
    return swiglu(x.astype(BF16), *map(w.get, NAMES)).astype(x.dtype)


@pytest.mark.parametrize("model", [plain, with_casts, for_each_token, in_calls])
def test_a_gated_mlp_becomes_swiglu(model, rng):
    args = mlp_operands(rng)
    assert ops_in(in_fp8(model), *args[:2])["swiglu"] == 1
    assert fp8_paths(in_fp8(model), *args[:2]) == list(NAMES)
    results, expected = (jax.jit(both_passes(fn))(*args) for fn in (in_fp8(model), by_hand))
    jax.tree.map(functools.partial(assert_close, bound=3e-3), results, expected)


def returns_the_gate(w, x):
    gate = x @ w["gate"]
    return (jax.nn.silu(gate) * (x @ w["up"])) @ w["down"] + gate[..., :128]


def with_gelu(w, x):
    return (jax.nn.gelu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]


def with_a_sigmoid_of_up(w, x):
    up = x @ w["up"]
    return (jax.nn.sigmoid(up) * (x @ w["gate"]) * 0.5) @ w["down"]


def with_a_frozen_gate(w, x):
    return (jax.nn.silu(jax.lax.stop_gradient(x) @ w["gate"]) * (x @ w["up"])) @ w["down"]


@pytest.mark.parametrize(
    "model", [returns_the_gate, with_gelu, with_a_sigmoid_of_up, with_a_frozen_gate]
)
def test_what_only_looks_like_one_keeps_its_meaning(model, rng):
    args = mlp_operands(rng)
    ops = ops_in(in_fp8(model), *args[:2])
    assert (ops["swiglu"], ops["matmuls"]) == (0, model is not with_a_frozen_gate)
    results, expected = (jax.jit(both_passes(fn))(*args) for fn in (in_fp8(model), model))
    jax.tree.map(functools.partial(assert_close, bound=0.1), results, expected)


@pytest.mark.parametrize(
    ("rule", "layers"),
    [({"down": BF16}, {"matmuls": 1}), ({"up": Recipe(wgrad="tile")}, {"matmul": 3})],
)
def test_a_rule_for_one_weight_still_holds(rule, layers, rng):
    model, (w, x, _) = in_fp8(plain, rules=rule), mlp_operands(rng)
    assert {name: n for name, n in ops_in(model, w, x).items() if "quantize" not in name} == layers
    assert precisions(model, w, x)["down"] == ("bfloat16" if "down" in rule else "FP8")


def projections(w, x):
    return [jnp.einsum("btk,khd->bthd", x, w[name]) for name in sorted(w)]


def projection_operands(rng, heads):
    w = {f"w{i}": rng.standard_normal((128, n, 128), F32) for i, n in enumerate(heads)}
    dys = [rng.standard_normal((2, 128, n, 128), F32).astype(BF16).astype(F32) for n in heads]
    return w, rng.standard_normal((2, 128, 128)).astype(BF16).astype(F32), dys


def check_projections(results, w, x, dys):
    flat = (
        reference.linear(x.reshape(256, -1), own.reshape(128, -1), dy.reshape(256, -1), Recipe())
        for own, dy in zip(w.values(), dys, strict=True)
    )
    (ys, dws, dx), (wanted_ys, dxs, wanted_dws) = results, zip(*flat, strict=True)
    pairs = zip([*ys, *dws.values(), dx], [*wanted_ys, *wanted_dws, sum(dxs)], strict=True)
    for actual, wanted in pairs:
        assert_close(actual, wanted.reshape(actual.shape), 4e-3)


@pytest.mark.parametrize(("heads", "dx_gemms"), [((2, 1, 1), 1), ((1, 1, 1, 2, 1, 1), 2)])
def test_a_shared_input_is_quantized_once_and_gets_one_dx(heads, dx_gemms, kernel_backend, rng):
    args = projection_operands(rng, heads)
    passes = both_passes(autocast(projections, fp8=Recipe(backend=kernel_backend)))
    check_projections(jax.jit(passes)(*args), *args)
    ops = ops_in(passes, *args)
    assert (ops["quantize"], ops["summed_gemm"]) == (1 + 2 * len(heads), dx_gemms)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
def test_with_sharded_heads_the_one_dx_crosses_devices_once(types, rng):
    args = projection_operands(rng, (4, 4, 4))
    of_w, of_y = dict.fromkeys(args[0], P(None, "b")), [P("a", None, "b")] * 3

    def model(w, x):
        sharding = of_y[0] if types == EXPLICIT else None
        return [jnp.einsum("btk,khd->bthd", x, w[name], out_sharding=sharding) for name in w]

    specs = (of_w, P("a"), of_y), (of_y, of_w, P("a"))
    results, collectives = run_sharded(both_passes(in_fp8(model)), args, *specs, types)
    check_projections(results, *args)
    over_heads = [c for c in collectives if c.devices == 4]  # Each dw is summed over the other two.
    assert [c.size for c in over_heads if c.kind == "all-to-all"] == [128 * 128]


def test_forward_mode_through_one_of_the_products(rng):
    w, x, _ = projection_operands(rng, (1, 2))

    def model(first):
        return in_fp8(projections)(w | {"w0": first}, x)

    ys, (moved, still) = jax.jit(lambda own: jax.jvp(model, [own], [own]))(w["w0"])
    assert_close(moved, ys[0], 6e-2)
    assert not still.any()


def two_products(w, x):
    return x @ w[0], x @ w[1]


def test_a_product_that_has_no_gradient_does_not_reach_dx(rng):
    x, w = rng.standard_normal((2, 128, 128), F32)

    def loss(x):
        used, other = in_fp8(two_products)((w, w * np.nan), x)
        return (used * jnp.isnan(jax.lax.stop_gradient(other)).astype(F32)).sum()

    wanted = reference.linear(x, w, np.ones_like(x), Recipe())[1]
    assert_close(jax.jit(jax.grad(loss))(x), wanted, 4e-3)


def test_each_result_depends_on_its_own_weight_alone(rng):
    x, first, second = rng.standard_normal((3, 128, 128), F32)

    def model(own):
        return in_fp8(two_products)((first, own), x)

    shared, each = jax.jit(jax.vmap(model, out_axes=(None, 0)))(np.stack([first, -first]))
    assert_close(-each[1], shared)

    def loss(own):
        fixed, moving = model(own)
        return (
            jax.lax.while_loop(lambda s: s < 1, lambda s: s + abs(fixed).max(), 0.0) * moving.sum()
        )

    wanted = reference.linear(x.astype(BF16), second, np.ones_like(x), Recipe())[2]
    assert_close(jax.jit(jax.grad(loss))(second), wanted * abs(shared).max(), 6e-2)


def test_monitor_names_each_weight_of_a_fused_layer(rng):
    w, x, _ = mlp_operands(rng)
    w = {name: own * F32.type(4**i) for i, (name, own) in enumerate(w.items())}

    def gradients(x):
        return jax.grad(lambda w, x: in_fp8(plain)(w, x).sum(), (0, 1))(w, x)

    scalars = jax.jit(monitor(gradients))(x)[1].scalars()
    for name, own in w.items():
        assert (
            scalars[f"{name}/forward/w/amax"] == scalars[f"{name}/dgrad/w/amax"] == abs(own).max()
        )
        assert scalars[f"{name}/dgrad/dy/amax"] == scalars[f"{name}/wgrad/dy/amax"]
        assert 1e-2 < scalars[f"{name}/forward/x/error"] < 4e-2
        assert 1e-2 < scalars[f"{name}/wgrad/x/error"] < 4e-2


def test_a_policy_for_dots_keeps_the_fused_products(rng):
    def gemms(policy):
        loss = in_fp8(jax.checkpoint(lambda w, x: plain(w, x).sum(), policy=policy))
        return ops_in(jax.value_and_grad(loss), *mlp_operands(rng)[:2])["swiglu_gemm"]

    assert (gemms(jax.checkpoint_policies.dots_saveable), gemms(None)) == (1, 2)


@pytest.mark.parametrize("scanned", [False, True])
def test_a_weight_that_the_model_casts_is_quantized_from_float32(scanned, rng):
    w, (x, dy) = (
        rng.standard_normal((1, 128, 128), F32),
        rng.standard_normal((2, 128, 128)).astype(BF16),
    )

    def layer(x, w):
        return x @ w.astype(BF16), None

    def model(w, x):
        return jax.lax.scan(layer, x, w)[0] if scanned else layer(x, w[0])[0]

    y, dw, dx = jax.jit(both_passes(in_fp8(model)))(w, x, dy)
    for actual, wanted in zip((y, dx, dw[0]), reference.linear(x, w[0], dy, Recipe()), strict=True):
        assert_close(actual, wanted, 3e-3)


@pytest.mark.parametrize("mode", ["fill", "clip", "promise_in_bounds"])
def test_the_lookup_of_a_label_has_its_gradient_without_a_scatter(mode, rng):
    logits, scale = (
        rng.standard_normal((3, 1, 4, 1100), F32),
        rng.standard_normal((3, 1, 4, 1), F32),
    )
    labels = rng.integers(-1100, 1400, (3, 1, 4, 1), np.int32)

    def loss(logits):
        return jnp.nansum(jnp.take_along_axis(logits, labels, -1, mode=mode) * scale)

    ours, theirs = (jax.value_and_grad(fn) for fn in (autocast(loss), loss))
    jax.tree.map(np.testing.assert_allclose, ours(logits), theirs(logits))
    assert "scatter" not in str(jax.make_jaxpr(ours)(logits))
    assert f64(ours(logits)[1]).any()
