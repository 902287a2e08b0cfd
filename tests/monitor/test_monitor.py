import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import P, lax
from jax.experimental import io_callback
from meshes import AUTO, EXPLICIT, run_sharded
from programs import equations, value_and_pullback, with_custom_vjp
from reference import BF16, COLUMN, E5M2, F32, ROW, TILE, decode, f64, varied

import jaxbf16
from jaxbf16 import Health, Recipe, autocast, matmul, monitor, prequantize, quantize


def statistics(*parts):
    """Those of one operand, from each array of it with its blocks and options."""
    x = np.concatenate([f64(array).ravel() for array, *_ in parts])
    rounded = np.concatenate([decode(reference.quantize(*part)).ravel() for part in parts])
    sound = np.isfinite(rounded)
    return {
        "amax": np.abs(x[np.isfinite(x)]).max(),
        "error": np.linalg.norm((x - rounded)[sound]) / np.linalg.norm(x[sound]),
        "underflow": np.sum((x != 0) & (rounded == 0)) / np.sum(x != 0),
        "nonfinite": np.sum(~np.isfinite(x)),
    }


def of_layer(name, x, w, dy, shards=1):
    x, dy = (array.reshape(-1, array.shape[-1]) for array in (x, dy))
    return {
        f"{name}/forward/x": statistics((x, ROW)),
        f"{name}/forward/w": statistics((w, TILE)),
        f"{name}/dgrad/dy": statistics((dy, ROW)),
        f"{name}/dgrad/w": statistics((w, TILE)),
        f"{name}/wgrad/x": statistics(*((part, COLUMN) for part in np.split(x, shards))),
        f"{name}/wgrad/dy": statistics(*((part, COLUMN) for part in np.split(dy, shards))),
    }


def assert_reports(health, expected):
    flat = {f"{name}/{key}": value for name, own in expected.items() for key, value in own.items()}
    assert health.scalars() == pytest.approx(flat, rel=1e-3)


def layer(params, x):
    return matmul(x, params["w"])


def operands(rng, *tokens, k=256, n=128):
    return (varied(rng, shape, octaves=30) for shape in [(*tokens, k), (k, n), (*tokens, n)])


def in_cond(params, x):
    return lax.cond(x[0, 0] < jnp.inf, layer, lambda params, x: x[:, :128], params, x)


FORMS = {
    "matmul": layer,
    "autocast": autocast(lambda params, x: x @ params["w"], fp8=Recipe()),
    "prequantized": lambda params, x: matmul(x, prequantize(params["w"].T).mT),
    "vmap": jax.vmap(layer, (None, 0)),
    "jit": jax.jit(layer),
    "checkpoint": jax.checkpoint(layer),
    "cond": in_cond,
    "custom_vjp": with_custom_vjp(layer),
    "microbatches": lambda params, x: lax.map(
        functools.partial(layer, params), x.reshape(2, 128, -1)
    ).reshape(256, -1),
}


@pytest.mark.parametrize("fn", FORMS.values(), ids=FORMS)
def test_each_operand_of_both_passes(fn, rng):
    x, w, dy = operands(rng, 256)
    (y, dw, dx), health = jax.jit(monitor(value_and_pullback(fn)))({"w": w}, x, dy)
    expected = of_layer("w", x, w, dy)
    assert all(own["underflow"] > 0.01 for own in expected.values())
    assert_reports(health, expected)
    for actual, exact in zip((y, dx, dw["w"]), reference.linear(x, w, dy, Recipe()), strict=True):
        reference.assert_close(actual, exact, 4e-3)  # Microbatches round dw once more.


@pytest.mark.optimized
def test_the_result_has_the_same_bits(rng):
    (x, w, dy), fn = operands(rng, 128, k=128), value_and_pullback(FORMS["autocast"])
    both = jax.jit(monitor(fn))({"w": w}, x, dy)[0], jax.jit(fn)({"w": w}, x, dy)
    jax.tree.map(reference.assert_same_bits, *both)


@pytest.mark.parametrize("tokens", [(1,), (3, 50), (2, 128)])
def test_any_tokens_on_each_back_end_without_jit(tokens, gemm_backend, rng):
    x, w, dy = operands(rng, *tokens, k=200, n=72)
    fn = value_and_pullback(
        lambda params, x: matmul(x, params["w"], recipe=Recipe(backend=gemm_backend))
    )
    expected = of_layer("w", x, w, dy)
    assert_reports(monitor(fn)({"w": w}, x, dy)[1], expected)
    forward = {name: own for name, own in expected.items() if "forward" in name}
    assert_reports(monitor(layer)({"w": w}, x)[1], forward)


def test_the_recipe_decides_what_is_measured(rng):
    x, w, dy = operands(rng, 256)
    recipe = Recipe(gradient_dtype=E5M2, power_of_two=False, dgrad="bf16", wgrad="tile")
    fn = value_and_pullback(lambda w, x: matmul(x, w, recipe=recipe))
    e4m3 = reference.E4M3, False
    assert_reports(
        jax.jit(monitor(fn))(w, x, dy)[1],
        {
            "weight#1/forward/x": statistics((x, ROW, *e4m3)),
            "weight#1/forward/w": statistics((w, TILE, *e4m3)),
            "weight#1/wgrad/x": statistics((x, TILE, *e4m3)),
            "weight#1/wgrad/dy": statistics((dy, COLUMN, E5M2, False)),
        },
    )


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e37])
def test_inf_and_nan_are_counted_and_hide_nothing_else(size, rng):
    x, w = (size * rng.standard_normal((256, 256))).astype(F32), np.zeros((256, 128), F32)
    x[3, 5], x[9, 200], x[9, 201] = np.inf, np.nan, -np.inf
    health = jax.jit(monitor(layer))({"w": w}, x)[1]
    zeros = dict.fromkeys(["amax", "error", "underflow", "nonfinite"], 0)
    assert_reports(health, {"w/forward/x": statistics((x, ROW)), "w/forward/w": zeros})
    assert health.scalars()["w/forward/x/nonfinite"] == 3


def scanned(params, xs, wrap=lambda fn: fn, prepare=lambda w: w, **options):
    step = wrap(lambda _, own: (None, matmul(own[1], own[0])))
    return lax.scan(step, None, (prepare(params["w"]), xs), **options)[1]


def plainly_scanned(params, xs):
    return lax.map(lambda own: own[1] @ own[0], (params["w"], xs))


SCANS = {
    "scan": scanned,
    "reversed, with checkpoint": functools.partial(scanned, wrap=jax.checkpoint, reverse=True),
    "prequantized": functools.partial(scanned, prepare=prequantize),
    "unrolled": lambda params, xs: jnp.stack([matmul(xs[i], params["w"][i]) for i in range(3)]),
    "in runs": autocast(plainly_scanned, fp8=Recipe(), rules={r"\[1\]": Recipe(backend="xla")}),
}


@pytest.mark.parametrize("fn", SCANS.values(), ids=SCANS)
def test_each_layer_of_a_stack(fn, rng):
    layers = [list(operands(rng, 128, k=128)) for _ in range(3)]
    x, w, dy = map(np.stack, zip(*layers, strict=True))
    health = jax.jit(monitor(value_and_pullback(fn)))({"w": w}, x, dy)[1]
    expected = [of_layer(f"w[{i}]", *own) for i, own in enumerate(layers)]
    assert_reports(health, expected[0] | expected[1] | expected[2])


def test_one_jitted_layer_with_several_weights_and_two_branches(rng):
    x, a, da = operands(rng, 128, k=128)
    _, b, db = operands(rng, 128, k=128)
    shared = jax.jit(matmul)

    def fn(params, x):
        branches = [lambda name=name: shared(x, params[name]) for name in ("unused", "b")]
        return shared(x, params["a"]), lax.switch((x[0, 0] < jnp.inf).astype(int), branches)

    health = jax.jit(monitor(value_and_pullback(fn)))({"a": a, "b": b, "unused": a}, x, (da, db))[1]
    idle = {name: dict.fromkeys(own, 0) for name, own in of_layer("unused", x, a, da).items()}
    assert_reports(health, of_layer("a", x, a, da) | of_layer("b", x, b, db) | idle)


def test_a_while_loop_merges_its_steps(rng):
    xs, w, _ = operands(rng, 3, 4)

    def fn(params, xs):
        def step(state):
            i, params, total = state
            return i + 1, params, total + layer(params, xs[i]).astype(F32).sum()

        return lax.while_loop(lambda state: state[0] < 2, step, (0, params, np.float32(0)))[2]

    expected = {"w/forward/x": statistics((xs[:2], ROW)), "w/forward/w": statistics((w, TILE))}
    assert_reports(monitor(fn)({"w": w}, xs)[1], expected)


def test_a_mapped_while_loop_and_steps_that_train_a_weight():
    def train(params, x):
        def step(params, _):
            gradient = jax.grad(lambda params: layer(params, x).sum())(params)
            return jax.tree.map(jnp.subtract, params, gradient), None

        counted = jax.vmap(lambda n: lax.fori_loop(0, n, lambda _, i: i + 2, 0))(jnp.arange(3))
        return lax.scan(step, params, length=3)[0], counted

    (_, counted), health = monitor(train)({"w": jnp.zeros((2, 2))}, jnp.ones((1, 2)))
    assert counted.tolist() == [0, 2, 4]
    assert health.names == ("w/forward/x", "w/forward/w", "w/wgrad/x", "w/wgrad/dy")
    assert health.scalars()["w/forward/w/amax"] == 2


def test_an_effect_happens_once():
    calls = []

    @with_custom_vjp
    def fn(x):
        jax.debug.callback(lambda: calls.append("debug"))
        return matmul(x, x)

    @with_custom_vjp
    def reading(x):
        return x, io_callback(lambda x: calls.append("io") or x, x, x)

    _, health = monitor(lambda x: reading(fn(x)))(jnp.ones((2, 2)))
    jax.effects_barrier()
    assert (sorted(calls), len(health.names)) == (["debug", "io"], 2)


def test_swiglu(rng):
    x, dy = rng.standard_normal((2, 256, 128)).astype(BF16)
    params = {name: rng.standard_normal((128, 128), F32) / 8 for name in ("gate", "up", "down")}

    def fused(p, x):
        return jaxbf16.swiglu(x, p["gate"], p["up"], p["down"])

    def unfused(p, x):
        gate, up = (matmul(x, p[name]).astype(F32) for name in ("gate", "up"))
        return matmul((jax.nn.silu(gate) * up).astype(BF16), p["down"])

    ours, expected = (
        jax.jit(monitor(value_and_pullback(f)))(params, x, dy)[1] for f in (fused, unfused)
    )
    assert len(ours.names) == 18
    assert ours.scalars() == pytest.approx(expected.scalars(), rel=2e-2, abs=2e-4)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_experts_have_blocks_for_each_group(on_mesh, rng):
    (x, _, dy), w = operands(rng, 200, k=128), varied(rng, (3, 128, 128))
    fn = monitor(
        value_and_pullback(lambda p, x: jaxbf16.ragged_dot(x, p["w"], np.int32([130, 0, 70])))
    )
    if on_mesh:
        health = run_sharded(fn, ({"w": w}, x, dy), (P(), P(), P()), P())[0][1]
    else:
        health = jax.jit(fn)({"w": w}, x, dy)[1]
    by_group = {
        f"w/wgrad/{name}": statistics((array[:130], COLUMN), (array[130:], COLUMN))
        for name, array in {"x": x, "dy": dy}.items()
    }
    assert_reports(health, of_layer("w", x, w, dy) | by_group)


def test_a_bare_gemm_and_a_weight_that_comes_in_fp8(rng):
    x, w, _ = operands(rng, 8)
    stored = reference.quantize(w.T, TILE)
    health = monitor(lambda p, x: jaxbf16.fp8_gemm(quantize(x), p["w"]))({"w": stored}, x)[1]
    as_given = {"amax": np.abs(decode(stored)).max(), "error": 0, "underflow": 0, "nonfinite": 0}
    assert_reports(health, {"w/gemm/a": statistics((x, ROW)), "w/gemm/b": as_given})


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("tokens", [48, 1024])
def test_on_a_mesh(tokens, types, rng):
    x, w, dy = operands(rng, tokens, n=512)
    w[0, 0] = np.inf
    specs = P(None, "b"), P("a"), P("a", "b")
    (_, health), _ = run_sharded(
        monitor(value_and_pullback(layer)), ({"w": w}, x, dy), specs, P(), types
    )
    assert_reports(health, of_layer("w", x, w, dy, shards=2))


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("check_vma", [True, False])
def test_in_shard_map_what_devices_share_counts_once(check_vma, rng):
    @jax.shard_map(in_specs=P("a"), out_specs=P("a"), check_vma=check_vma)
    def sharded(params, x):
        return matmul(x, jaxbf16.all_gather(prequantize(params["w"]), "a", tiled=True))

    x, w, dy = operands(rng, 256)
    w[0, 0] = x[200, 3] = np.nan
    (_, health), _ = run_sharded(
        monitor(value_and_pullback(sharded)), ({"w": w}, x, dy), [P("a")] * 3, P()
    )
    expected = of_layer("w", x, w, dy)
    for name in ("w/dgrad/dy", "w/wgrad/dy"):  # Unchecked, each copy gets its part of dy.
        expected[name]["amax"] /= 1 if check_vma else 4
    assert_reports(health, expected)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_sum_across_devices_counts_once(check_vma, rng):
    @jax.shard_map(in_specs=(P(), P("a")), out_specs=P(), check_vma=check_vma)
    def sharded(params, x):
        return matmul(jaxbf16.psum(x, "a"), params["w"])

    x, w, _ = operands(rng, 256)
    x[200, 3] = np.nan
    (_, health), _ = run_sharded(monitor(sharded), ({"w": w}, x.astype(BF16)), [P(), P("a")], P())
    assert health.scalars()["w/forward/x/nonfinite"] == 1


def test_a_gradient_can_be_taken_outside(rng):
    x, w, _ = operands(rng, 8)

    def loss(params, x):
        return layer(params, x).astype(F32).sum()

    dw, health = jax.grad(monitor(jax.jit(loss)), has_aux=True)({"w": w}, x)
    np.testing.assert_array_equal(dw["w"], jax.grad(loss)({"w": w}, x)["w"])
    assert health.names == ("w/forward/x", "w/forward/w")


def test_the_table_has_the_worst_first_and_merges_mapped_axes():
    arrays = [
        np.float32([[1, 2, 3], [4, 0, 0]]),
        np.float32([[0.03, 0.001, 0.02]] * 2),
        np.float32([[0, 0.5, 0]] * 2),
        np.int32([[0, 0, 1], [0, 0, 2]]),
    ]
    health = Health(*arrays, ("fine", "flushed", "poisoned"))
    assert [line.split() for line in str(health).splitlines()[2:]] == [
        ["poisoned", "3", "2.00%", "0.00%", "3"],
        ["flushed", "2", "0.10%", "50.00%", "0"],
        ["fine", "4", "3.00%", "0.00%", "0"],
    ]
    assert jax.jit(Health.scalars)(health) == pytest.approx(health.scalars())


def test_everything_else_passes_through():
    (y, text), health = monitor(lambda x, text, *, by: (x * by, text))(jnp.ones(2), "a", by=3)
    assert (y.tolist(), text, health.scalars()) == ([3, 3], "a", {})
    assert str(health) == "No product is in FP8."
    with pytest.raises(TypeError, match="monitor: fn must be callable, got dict"):
        monitor({})


@pytest.mark.usefixtures("fresh_warnings")
def test_products_that_it_cannot_see_are_named():
    def solve(w, x):
        return lax.custom_linear_solve(lambda v: matmul(v, w), x, lambda matvec, b: b)

    with pytest.warns(
        UserWarning, match="does not see the FP8 products inside custom_linear_solve"
    ):
        jax.eval_shape(monitor(solve), jnp.ones((4, 4)), jnp.ones(4))


def test_a_function_that_is_not_monitored_pays_nothing(rng):
    x, w, dy = operands(rng, 256)
    step = jax.jit(value_and_pullback(layer))
    jax.eval_shape(monitor(step), {"w": w}, x, dy)
    names = {e.primitive.name for e in equations(jax.make_jaxpr(step)({"w": w}, x, dy).jaxpr)}
    assert not names & {"reduce_sum", "optimization_barrier", "jaxbf16_dequantize"}
