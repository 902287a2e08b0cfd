import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from frameworks import needs_nnx, nnx
from jax import P, lax
from meshes import AB, AUTO, EXPLICIT, run_sharded
from reference import BF16, F16, F32, assert_close, assert_same_bits, f64, varied

import jaxbf16
from jaxbf16 import adamw
from jaxbf16._optim.stochastic_rounding import mix, noise

pytestmark = pytest.mark.optimized


@pytest.fixture(autouse=True)
def standard_promotion():
    """Optax needs it."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def trained(optimizer, params, gradients, state=None):
    """The parameters and the state, after a step for each entry along the gradients' first axis."""

    def step(carry, gradient):
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return lax.scan(step, (params, state or optimizer.init(params)), gradients)[0]


def in_float64(params, gradients, rate, b1=0.9, b2=0.999, decay=1e-4):
    params, mu, nu = f64(params), 0, 0
    for count, gradient in enumerate(f64(gradients), 1):
        mu, nu = b1 * mu + (1 - b1) * gradient, b2 * nu + (1 - b2) * gradient**2
        direction = mu / (1 - b1**count) / (np.sqrt(nu / (1 - b2**count)) + 1e-8)
        params = params - rate * (direction + decay * params)
    return params, mu, nu


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_updates_far_below_the_resolution_add_up_on_average(sign, dtype):
    """Rounded to the nearest, the parameter would not move, and nu would stop at a quarter."""
    params, gradients = np.full((64, 128), sign, BF16), np.full((2000, 64, 128), 3, dtype)
    after, ((_, mu, nu), *_) = trained(adamw(1e-5, weight_decay=0.5), params, gradients)
    expected = in_float64(sign, gradients[:, 0, 0], 1e-5, decay=0.5)
    assert f64(after).mean() - sign == pytest.approx(expected[0] - sign, rel=0.03)
    assert [f64(mu).mean(), f64(nu).mean()] == pytest.approx(expected[1:], rel=3e-3)


def test_a_moment_decays_when_its_gradient_stops():
    gradients = np.concatenate([np.ones((1, 4096)), np.zeros((1000, 4096))]).astype(BF16)
    _, (state, *_) = trained(adamw(0.0), np.ones(4096, BF16), gradients)
    assert f64(state.nu).mean() == pytest.approx(1e-3 * 0.999**1000, rel=0.01)


def test_each_element_follows_float64_on_random_gradients(rng):
    params = (0.02 * rng.standard_normal((32, 64))).astype(BF16)
    gradients = varied(rng, (32, 64), F32, 12) * rng.normal(0.3, 1, (200, 32, 64)).astype(F32)
    after, ((_, mu, nu), *_) = trained(adamw(1e-3, b2=0.95), params, gradients)
    expected = in_float64(params, gradients, 1e-3, b2=0.95)
    # 200 roundings of 2^-9 add up to about 2% in the parameters. The moments forget theirs.
    for actual, own, bound in zip((after, mu, nu), expected, (0.03, 0.01, 0.015), strict=True):
        assert actual.dtype == BF16
        assert_close(actual, own, bound)


def test_roundings_are_independent_between_elements_leaves_steps_and_seeds():
    def rounds_down(seed, count):
        optimizer, params = (
            adamw(2**-9, weight_decay=0, seed=seed),
            [jnp.ones((256, 256), BF16)] * 2,
        )
        first, *rest = optimizer.init(params)
        wide = 0.9**count, 0.999**count  # These moments make each step half of the spacing.
        mu, nu = ([np.full((256, 256), 1 - decay, BF16)] * 2 for decay in wide)
        state = first._replace(count=jnp.int32(count), mu=mu, nu=nu), *rest
        return [f64(own) < 0 for own in optimizer.update(params, state, params)[0]]

    first, second = rounds_down(0, 0)
    shifted = [np.roll(first, 1, axis) for axis in (0, 1)]
    others = [second, *shifted, *rounds_down(0, 1), *rounds_down(1, 0), *rounds_down(2**32 - 1, 0)]
    agreement = np.corrcoef([own.ravel() for own in (first, *others)]) - np.eye(1 + len(others))
    assert np.abs(agreement).max() < 0.02
    assert first.mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("shape", [(), (7,), (0, 3), (3, 0), (5, 3), (2, 3, 1, 4)], ids=str)
@pytest.mark.parametrize("place", [17, 2**35 - 4])
def test_the_noise_follows_an_elements_place_whatever_the_shape(shape, place):
    key = np.uint32(12345)
    expected = mix((place + int(key) + np.arange(np.prod(shape), dtype=np.int64)).astype(np.uint32))
    np.testing.assert_array_equal(noise(key, place, shape)[0].ravel(), expected >> 16)


def test_an_elements_three_noises_are_uniform_and_uncorrelated():
    shares = f64(np.stack(noise(np.uint32(1), 0, (2**16,)))) / 2**16
    np.testing.assert_allclose(np.sort(shares), [np.linspace(0, 1, 2**16)] * 3, atol=0.01)
    assert np.abs(np.corrcoef(shares) - np.eye(3)).max() < 0.02


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_float32_parameters_get_the_bits_of_optax(rng, dtype):
    options = {
        "learning_rate": optax.cosine_decay_schedule(1e-2, 5),
        "weight_decay": optax.linear_schedule(0.1, 0.2, 5),
        "mask": {"w": True, "gain": False, "narrow": True},
    }
    params = {"w": varied(rng, (4, 8), F32), "gain": np.ones(8, F32), "narrow": np.ones(3, BF16)}
    gradients = jax.tree.map(lambda p: rng.standard_normal((5, *p.shape)).astype(dtype), params)
    gradients["narrow"] = gradients["narrow"].astype(BF16)
    ours, theirs = (trained(f(**options), params, gradients) for f in (adamw, optax.adamw))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for name in ("w", "gain"):
        assert_same_bits(ours[0][name], theirs[0][name])
        assert_same_bits(ours[1][0].nu[name], theirs[1][0].nu[name])


def test_dtypes_and_the_size_of_the_state():
    params = {"narrow": jnp.ones((50, 20), BF16), "wide": jnp.ones(()), "none": None}
    optimizer = adamw(
        1e-3, mask=lambda own: jax.tree.map(lambda p: p.dtype == BF16, own), weight_decay=100
    )
    gradients = jax.tree.map(lambda p: jnp.zeros(p.shape), params)
    updates, state = optimizer.update(gradients, optimizer.init(params), params)
    assert (updates["narrow"].dtype, updates["wide"].dtype) == (BF16, F32)
    assert f64(updates["narrow"]).mean() == pytest.approx(-0.1, rel=0.01)
    assert updates["wide"] == 0
    assert sum(x.nbytes for x in jax.tree.leaves(state)) == 4 * 1000 + 8 + 4


def test_nan_spreads_and_a_masks_infinity_stays():
    canonical = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000], np.uint32).view(F32)
    params, gradients = np.array([1, 1, 1, -np.inf], BF16), np.append(canonical, F32.type(0))[None]
    after, (state, *_) = trained(adamw(1e-3, weight_decay=0), params, gradients)
    np.testing.assert_array_equal(f64(after), [np.nan] * 3 + [-np.inf])
    np.testing.assert_array_equal(f64(state.nu), [np.nan, np.nan, np.inf, 0])


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("types", [AUTO, EXPLICIT], ids=["automatic", "explicit"])
def test_sharding_changes_no_bit_and_sends_nothing(rng, types):
    def run(params, gradients):
        after, (state, *_) = trained(adamw(1e-4), params, gradients)
        return after, state.mu, state.nu

    arrays = varied(rng, (16, 32), octaves=2), varied(rng, (3, 16, 32))
    results, collectives = run_sharded(run, arrays, (P(*AB), P(None, *AB)), P(*AB), types)
    jax.tree.map(assert_same_bits, results, jax.jit(run)(*arrays))
    assert collectives == []


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 6144), (16, 2048, 768)], ids=str)
def test_each_clipped_leaf_has_a_kernel_of_its_own(shape):
    """One kernel for many leaves runs at half the speed."""
    params = [jnp.ones(shape, BF16)] * 5
    optimizer = optax.chain(jaxbf16.clip_by_global_norm(1.0), adamw(1e-3))
    lowered = jax.jit(optimizer.update).lower(params, optimizer.init(params), params)
    results = re.findall(r"= (.*?) fusion\(", lowered.compile().as_text())
    assert max(own.count("bf16[") for own in results) <= 3


def test_replicas_stay_identical(rng):
    params, gradients = varied(rng, (16, 32), octaves=2), varied(rng, (3, 16, 32))
    each = jax.pmap(
        lambda _: trained(adamw(1e-4), params, gradients)[0], devices=jax.devices("cpu")
    )
    first, *others = np.asarray(each(np.arange(8)))
    assert (first != params).any()
    for other in others:
        assert_same_bits(other, first)


def test_a_run_resumes_from_orbax_bit_for_bit(rng, tmp_path):
    def optimizer():
        return optax.chain(jaxbf16.clip_by_global_norm(1), adamw(lambda i: 1e-4 * i, seed=7))

    params = {"w": jnp.asarray(varied(rng, (16, 32), octaves=2)), "gain": jnp.ones(3)}
    gradients = jax.tree.map(lambda p: rng.standard_normal((6, *p.shape)).astype(F32), params)
    first, second = (jax.tree.map(lambda g, i=i: g[i : i + 3], gradients) for i in (0, 3))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", trained(optimizer(), params, first))
        checkpointer.wait_until_finished()
        loaded, state = checkpointer.restore(tmp_path / "run", (params, optimizer().init(params)))
    resumed = trained(optimizer(), loaded, second, state)
    jax.tree.map(assert_same_bits, resumed, trained(optimizer(), params, gradients))


def test_optax_wrappers():
    params, gradients = [np.ones(4096, BF16)] * 2, [np.ones((100, 4096), BF16)] * 2
    injected = optax.inject_hyperparams(adamw, hyperparam_dtype=F32)(1e-4, seed=3)
    optimizer = optax.partition({0: injected, 1: optax.set_to_zero()}, [0, 1])
    (moved, frozen), _ = trained(optax.apply_if_finite(optimizer, 1), params, gradients)
    assert (1 - f64(moved).mean(), f64(frozen).mean()) == pytest.approx((0.01, 1), rel=0.04)
    with pytest.raises(TypeError, match=r"b1 must not be bfloat16.*hyperparam_dtype"):
        optax.inject_hyperparams(adamw)(1e-4).init(params)


def test_an_equinox_model_stays_in_bf16():
    model = eqx.nn.MLP(8, 8, 8, 1, dtype=BF16, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    optimizer = adamw(0.1, mask=jax.tree.map(lambda p: p.ndim > 1, params))
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    before, after = model.layers[0].weight, eqx.apply_updates(model, updates).layers[0].weight
    assert after.dtype == BF16
    assert_close(after, f64(before) - 0.1 * np.sign(f64(before)), 0.01)


@needs_nnx
def test_an_nnx_optimizer():
    model = nnx.Linear(
        64, 64, param_dtype=BF16, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
    )
    optimizer = nnx.Optimizer(model, adamw(1e-3), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model.kernel[...].sum())(model))
    assert model.kernel.dtype == BF16
    assert 1 - f64(model.kernel[...]).mean() == pytest.approx(1e-3, rel=0.1)


def test_bad_arguments_are_refused():
    optimizer, params = adamw(1e-3), jnp.ones(2, BF16)
    with pytest.raises(ValueError, match="update needs params"):
        optimizer.update(params, optimizer.init(params))
    with pytest.raises(TypeError, match=r"layer\.w is float16.*with_master"):
        optimizer.init({"layer": {"w": jnp.ones(2, F16)}})
    with pytest.raises(TypeError, match="is float8_e4m3fn"):
        optimizer.init(jaxbf16.quantize(jnp.ones((2, 2))))
    with pytest.raises(ValueError, match="b2 must be at least 0 and less than 1, got 1"):
        adamw(1e-3, b2=1)
    for seed in (-1, 2**32, 0.5, jax.random.key(0)):
        with pytest.raises(ValueError, match="seed must be an integer"):
            adamw(1e-3, seed=seed)
