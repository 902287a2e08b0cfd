import collections
import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from frameworks import needs_nnx, nnx
from jax import lax
from programs import equations, with_custom_vjp
from reference import BF16, E5M2, F32, TILE, assert_close, f64, varied

import jaxbf16
from jaxbf16 import Recipe, accumulate_gradients, autocast, matmul, prequantize, swiglu


def part_by_part(fn, count, params, batch):
    """Plain `value_and_grad` for each part, and their mean in float64."""
    differentiate = jax.jit(jax.value_and_grad(fn))
    parts = [jax.tree.map(lambda x, i=i: np.split(x, count)[i], batch) for i in range(count)]
    results = [differentiate(params, part) for part in parts]
    return jax.tree.map(lambda *own: np.mean(list(map(f64, own)), 0), *results)


def assert_accumulates(fn, count, params, batch, bound=3e-4):
    actual = accumulate_gradients(fn, count)(params, batch)
    assert {g.dtype for g in jax.tree.leaves(actual[1])} == {F32}
    expected = part_by_part(fn, count, params, batch)
    jax.tree.map(functools.partial(assert_close, bound=bound), actual, expected)


def in_the_loop(fn, params, batch):
    """How often a microbatch quantizes a weight, and runs each kind of GEMM for dw."""
    traced = jax.make_jaxpr(accumulate_gradients(fn, 2))(params, batch)
    loop = [eqn for eqn in equations(traced.jaxpr) if eqn.primitive.name == "scan"]
    loop = next(eqn for eqn in loop if eqn.params["length"] == 2)
    found = collections.Counter()
    for op in (eqn.params.get("op") for eqn in equations(loop.params["jaxpr"].jaxpr)):
        name = getattr(op, "name", "")
        found["quantized"] += name == "quantize" and TILE in op.blocks
        found["added"] += name == "accumulating_gemm"
        found["apart"] += getattr(op, "can_add", False)
    return dict(+found)


RECIPES = [Recipe(), Recipe(wgrad="tile"), Recipe(gradient_dtype=E5M2, power_of_two=False)]


@pytest.mark.parametrize("recipe", RECIPES, ids=["default", "tile", "e5m2"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_bf16_weights_gradient_is_never_rounded(rng, gemm_backend, recipe, transposed):
    x, w, dy = (varied(rng, shape) for shape in [(3 * 160, 200), (200, 136), (3 * 160, 136)])
    own = Recipe(**vars(recipe) | {"backend": gemm_backend})

    def fn(w, batch):
        y = matmul(batch[0], w.mT if transposed else w, recipe=own)
        return (y.astype(F32) * batch[1].astype(F32)).sum()

    _, dw = accumulate_gradients(fn, 3)(w.T if transposed else w, (x, dy))
    parts = zip(np.split(x, 3), np.split(dy, 3), strict=True)
    expected = np.mean([reference.linear(x, w, dy, recipe)[2] for x, dy in parts], 0)
    assert dw.dtype == F32
    assert_close(dw.T if transposed else dw, expected)


@pytest.mark.optimized
@pytest.mark.parametrize("terms", [[1.0] * 600, [256.0, 1.0, 1.0, -256.0]], ids=["equal", "cancel"])
def test_terms_that_a_bf16_sum_would_lose(gemm_backend, terms):
    def fn(params, x):
        y = matmul(x, params["w"], recipe=Recipe(backend=gemm_backend)) + x * params["gain"]
        return (y + params["table"][jnp.zeros(1, int)] * x).astype(F32).sum()

    params = {name: jnp.ones((1, 1), BF16) for name in ("w", "gain", "table")}
    _, gradients = accumulate_gradients(fn, len(terms))(params, jnp.array(terms, BF16)[:, None])
    for gradient in gradients.values():
        assert gradient.item() == pytest.approx(np.mean(terms), rel=1e-6)


def block(x, w):
    x = x + matmul(x * w["gain"][None].astype(x.dtype), w["mix"].astype(F32).mT)
    return x + swiglu(x, w["gate"], w["up"], w["down"])


def plain_block(x, w):
    x = x + (x * w["gain"][None]) @ w["mix"].T
    return x + (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]


def stacked_params(rng, layers=3):
    shapes = dict.fromkeys(["mix", "gate", "up", "down"], (128, 128)) | {"gain": (128,)}
    return {k: (0.05 * rng.standard_normal((layers, *s))).astype(F32) for k, s in shapes.items()}


def scanned(apply, **options):
    return lambda w, x: lax.scan(lambda x, w: (apply(x, w), None), x, w, **options)[0]


def indexed(w, x):
    layers = ({name: own[i] for name, own in w.items()} for i in range(3))
    return functools.reduce(block, layers, x)


def unstacked(w, x):
    layers = zip(*map(jnp.unstack, w.values()), strict=True)
    return functools.reduce(block, (dict(zip(w, own, strict=True)) for own in layers), x)


def in_two_scans(w, x):
    return scanned(lambda x, w: scanned(block)(w, x))(jax.tree.map(lambda a: a[None], w), x)


def prequantizing(x, w):
    return block(x, w | {name: prequantize(w[name]) for name in ("gate", "up", "down")})


STACKS = {
    "scan": (scanned(block), 4),
    "reversed": (scanned(block, reverse=True), 4),
    "two scans": (in_two_scans, 4),
    "checkpoint": (scanned(jax.checkpoint(block)), 4),
    "saveable": (scanned(jax.checkpoint(jax.jit(block), policy=jaxbf16.saveable)), 4),
    "prequantized": (scanned(prequantizing), 4),
    "indexed": (indexed, 12),
    "unstacked": (unstacked, 12),
    "autocast": (autocast(scanned(plain_block), fp8=Recipe()), 4),
    "autocast and checkpoint": (autocast(scanned(jax.checkpoint(plain_block)), fp8=Recipe()), 4),
}


def loss_of(model):
    return lambda params, x: (model(params, x).astype(F32) ** 2).mean()


@pytest.mark.parametrize("form", STACKS)
def test_a_stack_of_layers(rng, form):
    (model, products), params = STACKS[form], stacked_params(rng)
    x = rng.standard_normal((256, 128)).astype(F32)
    assert in_the_loop(loss_of(model), params, x) == {"added": products}
    assert_accumulates(loss_of(model), 2, params, x)


def shared(w, x):
    return matmul(jnp.tanh(matmul(jnp.tanh(matmul(x, w)), w)), w.mT)


def shared_in_scan(w, x):
    return lax.scan(lambda x, _: (jnp.tanh(matmul(x, w)), None), x, length=3)[0]


def halves(w, x):
    return sum(jnp.tanh(matmul(x, half)) for half in jnp.split(w, 2, 1))


USES = {
    "shared": (shared, {"added": 3}),
    "halves": (halves, {"added": 2}),
    "mapped": (lambda w, x: jax.vmap(matmul, (0, None))(x, w), {"added": 1}),
    "scaled": (lambda w, x: matmul(x, 3 * w), {"apart": 1}),
    "shared in a scan": (shared_in_scan, {"apart": 1}),
    "made from the batch": (lambda w, x: matmul(x, w * x.mean()), {"apart": 1, "quantized": 1}),
    "custom rule": (with_custom_vjp(lambda w, x: matmul(x, w)), {"added": 1, "quantized": 1}),
    "bf16 products": (lambda w, x: matmul(x, w, recipe=Recipe(dgrad="bf16", wgrad="bf16")), {}),
    "unused": (lambda w, x: x, {}),
}


@pytest.mark.parametrize("use", USES)
def test_other_uses_of_a_weight(rng, use):
    model, counts = USES[use]
    w, x = (rng.standard_normal(shape).astype(F32) / 8 for shape in [(128, 128), (64, 128)])
    assert in_the_loop(loss_of(model), w, x) == counts
    assert_accumulates(loss_of(model), 2, w, x)


def test_a_weight_has_one_total_in_its_own_orientation():
    w, x = np.ones((256, 128), BF16), np.ones((2, 256), BF16)
    fn = loss_of(lambda w, x: matmul(matmul(matmul(x, w), w.mT), w))
    loop = jax.make_jaxpr(accumulate_gradients(fn, 2))(w, x)
    [loop] = [eqn for eqn in equations(loop.jaxpr) if eqn.primitive.name == "scan"]
    assert [y.aval.shape for y in loop.outvars] == [(256, 128), (2,)]


def test_a_weight_of_several_axes(rng):
    w, x = (rng.standard_normal(shape).astype(F32) for shape in [(2, 128, 128), (64, 128)])
    fn = loss_of(lambda w, x: jaxbf16.einsum("tk,nkh->tnh", x, w))
    assert in_the_loop(fn, w, x) == {"added": 1}
    assert_accumulates(fn, 2, w, x)


def test_an_embedding_experts_and_a_tied_head(rng):
    shapes = {
        "table": (200, 128),
        "gate": (2, 128, 128),
        "up": (2, 128, 128),
        "down": (2, 128, 128),
    }
    params = {k: (0.1 * rng.standard_normal(shape)).astype(F32) for k, shape in shapes.items()}

    def fn(w, tokens):
        x, experts = w["table"][tokens], tokens[:, None] % 2
        x += jaxbf16.moe(x, w["gate"], w["up"], w["down"], experts, jnp.ones(experts.shape))
        x += jaxbf16.ragged_dot(x, w["up"], jnp.array([10, 22]))
        return jaxbf16.linear_cross_entropy(x, w["table"].mT, tokens[::-1], recipe=Recipe())

    tokens = rng.integers(0, 200, 64, np.int32)
    assert "quantized" not in in_the_loop(fn, params, tokens)
    assert_accumulates(fn, 2, params, tokens)


def test_frozen_weights_that_fn_closes_over(rng):
    w, x, a = (rng.standard_normal(s).astype(F32) for s in [(128, 128), (64, 128), (128, 128)])
    stored, w = jaxbf16.quantize(w, TILE), jnp.asarray(w)
    fn = loss_of(lambda a, x: matmul(matmul(matmul(x, w) @ a, stored.mT), w))
    assert in_the_loop(fn, a, x) == {}
    assert_accumulates(fn, 2, a, x)


@pytest.mark.parametrize("count", [1, 3])
def test_parts_are_consecutive_rows_and_each_has_its_aux(count):
    def fn(w, batch):
        return w * batch["x"].max(), batch["key"][0]

    batch = {"x": jnp.arange(6.0), "key": jax.random.split(jax.random.key(0), 6)}
    (loss, keys), gradient = accumulate_gradients(fn, count, has_aux=True)(2.0, batch)
    largest = np.arange(6).reshape(count, -1).max(1).mean()
    assert (loss, gradient) == (2 * largest, largest)
    assert (keys == batch["key"][:: 6 // count]).all()


def test_an_effect_is_had_once_for_each_part():
    seen = []

    def fn(w, x):
        jax.debug.callback(seen.append, w[0, 0])
        return matmul(x, w).sum()

    jax.block_until_ready(accumulate_gradients(fn, 3)(jnp.ones((2, 2)), jnp.ones((3, 2))))
    jax.effects_barrier()
    assert len(seen) == 3


def test_an_ensemble_under_vmap(rng):
    ws, x = (rng.standard_normal(shape).astype(F32) for shape in [(2, 128, 128), (64, 128)])
    fn = loss_of(lambda w, x: matmul(x, w))
    _, dws = jax.vmap(accumulate_gradients(fn, 2), (0, None))(ws, x)
    for w, dw in zip(ws, dws, strict=True):
        assert_close(dw, part_by_part(fn, 2, w, x)[1])


def test_an_equinox_module_under_autocast(rng):
    model = eqx.nn.MLP(128, 128, 128, 1, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    fn = autocast(loss_of(lambda p, x: jax.vmap(eqx.combine(p, static))(x)), fp8=Recipe())
    x = rng.standard_normal((64, 128)).astype(F32)
    assert in_the_loop(fn, params, x) == {"added": 2}
    assert_accumulates(fn, 2, params, x)


@needs_nnx
def test_an_nnx_module_whose_change_would_be_lost_is_refused(rng):
    x = rng.standard_normal((64, 128)).astype(F32)
    fn = autocast(loss_of(lambda model, x: model(x)), fp8=Recipe())
    assert_accumulates(fn, 2, nnx.Linear(128, 128, rngs=nnx.Rngs(0)), x)
    for count in (1, 2):
        with pytest.raises(ValueError, match="accumulate_gradients: fn must be pure"):
            accumulate_gradients(loss_of(lambda model, x: model(x)), count)(
                nnx.BatchNorm(128, rngs=nnx.Rngs(0)), x
            )


@pytest.mark.optimized
@pytest.mark.parametrize("form", ["scan", "indexed"])
def test_monitor_names_each_weight_and_changes_nothing(rng, form):
    fn, x = loss_of(STACKS[form][0]), rng.standard_normal((256, 128)).astype(BF16)
    params = jax.tree.map(lambda w: w.astype(BF16), stacked_params(rng))
    result, health = jax.jit(jaxbf16.monitor(accumulate_gradients(fn, 2)))(params, x)
    jax.tree.map(reference.assert_same_bits, result, accumulate_gradients(fn, 2)(params, x))
    _, whole = jax.jit(jaxbf16.monitor(jax.grad(fn)))(params, x)
    ours, theirs = health.scalars(), whole.scalars()
    assert set(ours) == set(theirs)
    of_forward = [key for key in ours if "/forward/" in key]
    assert [ours[k] for k in of_forward] == pytest.approx([theirs[k] for k in of_forward], rel=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["scan", "indexed"])
def test_each_gemm_for_dw_writes_its_total_in_place(rng, form):
    fn, params = loss_of(STACKS[form][0]), stacked_params(rng)
    x = rng.standard_normal((256, 128)).astype(BF16)
    text = jax.jit(accumulate_gradients(fn, 2)).lower(params, x).compile().as_text()
    assert (
        len(re.findall(r"custom-call.*(?:accumulates = true|gemm_into_stack)", text))
        == STACKS[form][1]
    )
    assert not re.findall(r"= f32\[(?:\d,)?128,128\]\S* copy\(.*while/body", text)


@pytest.mark.gpu
def test_a_checkpointed_layer_does_not_hold_its_operands_to_the_end():
    def temporaries(layers):
        shapes = dict.fromkeys(["mix", "gate", "up", "down"], (4096, 4096)) | {"gain": (4096,)}
        w = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
        fn = loss_of(lambda params, x: functools.reduce(jax.checkpoint(block), params, x))
        x = jax.ShapeDtypeStruct((2 * 4096, 4096), BF16)
        compiled = jax.jit(accumulate_gradients(fn, 2)).lower([w] * layers, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    # A layer keeps its input and its FP8 weights, in 168 MB. The operands of dw would add 117 MB.
    assert temporaries(8) - temporaries(4) < 4 * 220e6


@pytest.mark.parametrize("form", ["scan", "indexed"])
def test_explain_lists_the_gemms_that_add(rng, form):
    def fn(params, x):
        return loss_of(STACKS[form][0])(params, x @ jnp.ones((128, 128)))

    params, x = stacked_params(rng), np.ones((256, 128), F32)
    ours = jaxbf16.explain(accumulate_gradients(fn, 2), params, x).splitlines()
    plain = jaxbf16.explain(jax.value_and_grad(fn), params, x[:128]).splitlines()
    assert (len(ours), ours[-1]) == (len(plain), plain[-1])


@pytest.mark.usefixtures("on_cpu")  # For a GPU, XLA itself removes such a pair of casts.
def test_a_gradient_that_is_rounded_to_fp8_on_purpose_stays_so():
    rounding = jax.custom_vjp(lambda w: w)
    rounding.defvjp(lambda w: (w, None), lambda _, g: (g.astype(E5M2).astype(F32),))
    fn = accumulate_gradients(lambda w, x: (rounding(w) * x).sum(), 2)
    assert fn(jnp.ones(1), jnp.array([1.1, 2.1]))[1] == 1.5


def test_parameters_in_the_hosts_memory():
    w = jax.device_put(jnp.ones(2), jax.memory.Space.Host)
    fn = accumulate_gradients(lambda w, x: (x @ jax.device_put(w, jax.memory.Space.Device))[0], 2)
    assert np.asarray(fn(w, jnp.arange(4.0).reshape(2, 2))[1]).tolist() == [1, 2]


@pytest.mark.usefixtures("on_cpu")
def test_export_with_a_symbolic_batch_and_depth(rng):
    fn = loss_of(scanned(matmul))
    scope = jax.export.SymbolicScope()
    shapes = ["layers, 128, 128", "2 * b, 128, 128"]
    types = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), F32) for s in shapes]
    exported = jax.export.export(accumulate_gradients(fn, 2), platforms=["cpu"])(*types)
    w, x = (rng.standard_normal((n, 128, 128)).astype(F32) / 8 for n in (3, 4))
    assert_close(exported.call(w, x)[1], part_by_part(fn, 2, w, x)[1])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (np.ones(5), "a batch of 5 cannot be cut into 2 equal parts"),
        (np.ones(0), "a batch of 0 cannot"),
        ((np.ones(4), np.ones(2)), r"one leading axis, got shapes \(\(4,\), \(2,\)\)"),
        ((np.ones(4), 1.0), "one leading axis"),
        (None, "one leading axis"),
    ],
)
def test_a_batch_that_cannot_be_cut_is_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        accumulate_gradients(lambda w, x: w, 2)(1.0, batch)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="microbatches must be at least 1"):
        accumulate_gradients(jnp.dot, 0)
    with pytest.raises(TypeError, match="microbatches must be a static int"):
        accumulate_gradients(jnp.dot, 2.0)
    with pytest.raises(TypeError, match="fn must be callable"):
        accumulate_gradients(2, jnp.dot)
