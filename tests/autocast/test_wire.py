"""Under autocast, FP8 sends in 16 bits whatever would cross devices in 16 bits without it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from meshes import AB, AUTO, EXPLICIT, bytes_sent, make_mesh, run_sharded
from traffic import compile_and_list

import jaxbf16
from jaxbf16 import Recipe, autocast

pytestmark = pytest.mark.usefixtures("on_cpu")

F32, BF16, WIDTH, TOKENS = jnp.float32, jnp.bfloat16, 256, 512
FULLY_SHARDED, REPLICATED = "a", None


def swiglu(w, x):
    return (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2]


def joined(w, x):
    return (x @ w[0]) * (x @ w[1]) + x @ w[2]


def reused(w, x):
    return jax.nn.relu(x @ w[0]) @ w[0].T


def scanned(w, x):
    return lax.scan(jax.checkpoint(lambda x, w: (x + x @ w, None)), x, w)[0]


def heads(w, x):
    return jnp.einsum("tk,khd->thd", x, w[0].reshape(WIDTH, 2, -1))


def head(w, x):
    return jax.nn.log_softmax(x @ w[0].T)


def experts(w, x):
    return lax.ragged_dot(x, w, jnp.array([200, 300, 12]))


def both_passes(fn, w, x):
    y, pullback = jax.vjp(fn, w, x)
    return y, *pullback(jnp.sign(y))


def wide_bytes(collectives):
    """Those of float32 arrays that are too large to be scales."""
    return bytes_sent(c for c in collectives if c.itemsize > 2 and c.size > TOKENS * WIDTH // 64)


@pytest.mark.parametrize(
    ("model", "axis", "types", "recipe"),
    [
        (swiglu, FULLY_SHARDED, AUTO, Recipe()),
        (swiglu, REPLICATED, EXPLICIT, Recipe()),
        (joined, FULLY_SHARDED, EXPLICIT, Recipe(wgrad="bf16")),
        (reused, REPLICATED, AUTO, Recipe()),
        (scanned, FULLY_SHARDED, AUTO, Recipe()),
        (heads, FULLY_SHARDED, AUTO, Recipe()),
        (head, REPLICATED, AUTO, Recipe()),
        (experts, REPLICATED, AUTO, Recipe()),
    ],
)
def test_a_float32_models_dw_crosses_in_16_bits(model, axis, types, recipe):
    def collectives(**options):
        step = functools.partial(both_passes, autocast(model, **options))
        args = np.zeros((3, WIDTH, WIDTH), F32), np.zeros((TOKENS, WIDTH), F32)
        specs = P(None, axis), P("a")
        return run_sharded(step, args, specs, (P("a"), *specs), types, run=False)[1]

    plain, in_fp8 = collectives(), collectives(fp8=recipe, skip="nothing")
    assert wide_bytes(in_fp8) == 0
    assert 0 < bytes_sent(in_fp8) <= bytes_sent(plain)


def test_dw_crosses_in_16_bits_with_in_shardings_alone_and_from_a_prequantized():
    def loss(w, x):
        return autocast(lambda w, x: x @ w, fp8=Recipe())(jaxbf16.prequantize(w), x).sum()

    shardings = [jax.NamedSharding(make_mesh(), spec) for spec in (P(), P("b"))]
    step = jax.jit(jax.grad(loss), in_shardings=shardings, out_shardings=shardings[0])
    lowered = step.lower(np.zeros((WIDTH, WIDTH), F32), np.zeros((TOKENS, WIDTH), F32))
    assert bytes_sent(compile_and_list(lowered)[1]) == 2 * (3 / 4) * WIDTH * WIDTH * 2


def test_the_parts_of_dw_are_added_in_float32_and_one_device_rounds_nothing():
    def model(w, x, y):
        return x @ w + y @ w

    # Of x's four shards, the first gives 256 and the others 1 each. In bf16, 256 + 1 is 256.
    x, y = np.zeros((2, TOKENS, 128), F32)
    x[::128], y[0] = np.array([[256], [1], [1], [1]]), 1
    step = jax.grad(lambda *args: autocast(model, fp8=Recipe())(*args).sum())
    args = np.ones((128, 128), F32), x, y
    dw, _ = run_sharded(step, args, (P(), P("b"), P("b")), P())
    np.testing.assert_array_equal(dw, np.float32(BF16(259)) + 1)
    np.testing.assert_array_equal(jax.jit(step)(*args), 259 + 1)


RING = [(i, (i + 1) % 4) for i in range(4)]
EXCHANGES = {
    "all_to_all": lambda y: lax.all_to_all(y, "b", 0, 0, tiled=True),
    "ppermute": lambda y: lax.ppermute(y, "b", RING),
    "all_gather": lambda y: lax.all_gather(y, "b", tiled=True),
    "invarying": lambda y: lax.all_gather(y, "b", tiled=True, to="invarying"),
    "psum_scatter": lambda y: lax.psum_scatter(y, "b", tiled=True),
    "barrier": lambda y: lax.ppermute(lax.optimization_barrier(y), "b", RING),
    "masked": lambda y: lax.ppermute(jnp.where(jnp.tri(128, dtype=bool), y, 0), "b", RING),
    "padded": lambda y: lax.ppermute(jnp.pad(y, (0, 128)), "b", RING),
}


def small_integers(rng, *shape):
    """FP8 holds these exactly, and bf16 the sums of their products."""
    return rng.integers(-1, 2, shape).astype(F32)


@pytest.mark.parametrize("name", EXCHANGES)
def test_a_result_and_its_gradient_are_exchanged_in_16_bits(name, rng):
    of_y = P() if name == "invarying" else P("b")

    @jax.shard_map(in_specs=P("b"), out_specs=of_y)
    def model(w, x):
        return EXCHANGES[name](lax.ragged_dot(x, w, jnp.array([100, 28])))

    specs = (P("b"), P("b")), (of_y, P("b"), P("b"))
    args = small_integers(rng, 8, 128, 128), small_integers(rng, TOKENS, 128)
    (expected, wide), (found, narrow) = (
        run_sharded(functools.partial(both_passes, fn), args, *specs)
        for fn in (model, autocast(model, fp8=Recipe()))
    )
    assert bytes_sent(narrow) == bytes_sent(wide) / 2 > 0
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_allclose(found[2], expected[2], rtol=2**-8)


@pytest.mark.parametrize(("fill", "sent"), [(0, "bf16"), (1.001, "f32")])
def test_ragged_all_to_all_sends_16_bits_unless_that_would_round_its_buffer(fill, sent):
    @jax.shard_map(mesh=make_mesh(), in_specs=P(AB), out_specs=P(AB))
    def model(w, x, sizes):
        buffer = lax.pcast(jnp.full(x.shape, fill, F32), AB, to="varying")
        return lax.ragged_all_to_all(x @ w, buffer, *[sizes] * 4, axis_name="b")

    args = *np.zeros((2, 1024, 128), F32), np.zeros(32, np.int32)
    traced = jax.jit(autocast(model, fp8=Recipe())).trace(*args)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    [call] = (line for line in lines if "@ragged_all_to_all" in line)
    assert f"-> tensor<128x128x{sent}>" in call


def unchecked(y):
    return jax.shard_map(lambda y: y, in_specs=P(AB), out_specs=P(AB), check_vma=False)(y)


@pytest.mark.parametrize(
    ("move", "types"),
    [
        (lambda y: lax.with_sharding_constraint(y, P(None, AB)), AUTO),
        (lambda y: jax.reshard(y, P(None, AB)), EXPLICIT),
        (lambda y: jax.device_put(y, P(None, AB)), EXPLICIT),
        (lambda y: unchecked(lax.with_sharding_constraint(y, P(None, AB))), AUTO),
    ],
    ids=["constraint", "reshard", "device_put", "unchecked shard_map"],
)
def test_a_result_is_resharded_in_16_bits(move, types):
    def model(w, x):
        y = x @ w
        return move(lax.with_sharding_constraint(y, P(AB)) if types == AUTO else y).sum()

    args = np.zeros((WIDTH, WIDTH), F32), np.zeros((TOKENS, WIDTH), F32)
    fn = autocast(model, fp8=Recipe())
    _, collectives = run_sharded(fn, args, (P(), P(AB)), P(), types, run=False)
    assert {c.itemsize for c in collectives if c.size > 1} == {2}
