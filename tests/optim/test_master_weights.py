import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import BF16, F16, F32, assert_same_bits, varied

from jaxbf16 import with_master_weights

pytestmark = pytest.mark.optimized


@pytest.fixture(autouse=True)
def standard_promotion():
    """Optax needs it."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def stepper(optimizer):
    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def test_small_updates_are_not_lost():
    optimizer, params = with_master_weights(optax.sgd(2**-12)), jnp.ones(1, BF16)
    state, step = optimizer.init(params), stepper(optimizer)
    for _ in range(256):
        params, state = step(params, state, jnp.ones(1, BF16))
    assert params.tolist() == [1 - 2**-4]


def test_the_infinities_of_a_mask_stay():
    optimizer, mask = with_master_weights(optax.adam(1e-3)), jnp.array([0, -jnp.inf], BF16)
    mask, state = stepper(optimizer)(mask, optimizer.init(mask), jnp.zeros(2, BF16))
    assert mask.tolist() == state.master.tolist() == [0, -np.inf]


def test_follows_the_float32_optimizer_and_rounds_it_exactly(rng):
    inner, dtypes = optax.adamw(1e-3), (BF16, F16, F32)
    params = [jnp.asarray(varied(rng, (64, 64), dtype, octaves=8)) for dtype in dtypes]
    exact = [jnp.array(p, F32) for p in params]
    optimizer = with_master_weights(inner)
    state, exact_state = optimizer.init(params), inner.init(exact)
    step, exact_step = stepper(optimizer), stepper(inner)
    for _ in range(20):
        gradients = [rng.standard_normal((64, 64)).astype(dtype) for dtype in dtypes]
        params, state = step(params, state, gradients)
        exact, exact_state = exact_step(exact, exact_state, [g.astype(F32) for g in gradients])
        for param, master in zip(params, state.master, strict=True):
            np.testing.assert_array_equal(param, np.asarray(master).astype(param.dtype))
    for master, wanted in zip(state.master, exact, strict=True):
        np.testing.assert_allclose(master, wanted, rtol=1e-5, atol=1e-8)
    assert {leaf.dtype for leaf in jax.tree.leaves(state) if leaf.ndim} == {F32}


def test_a_step_that_nearly_cancels_a_parameter():
    optimizer, params = with_master_weights(optax.sgd(1.0)), jnp.ones(1, BF16)
    state = optimizer.init(params)._replace(master=jnp.array([1 + 2**-23]))
    updates, state = optimizer.update(jnp.ones(1, BF16), state, params)
    assert state.master.tolist() == [2**-23]
    assert updates.dtype == F32
    assert_same_bits(optax.apply_updates(params, updates), state.master.astype(BF16))


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_it_follows_parameters_that_were_changed_from_outside(dtype):
    optimizer = with_master_weights(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(2**-13)))
    params, step = jnp.ones(2, dtype), stepper(optimizer)
    params, state = step(params, optimizer.init(params), jnp.zeros(2, dtype))
    params, state = step(params.at[0].set(5), state, jnp.zeros(2, dtype))
    # The decay sees the new value, and the other element keeps its small steps.
    np.testing.assert_allclose(state.master, [5 * (1 - 2**-14), (1 - 2**-14) ** 2], rtol=1e-7)
    np.testing.assert_array_equal(params, np.asarray(state.master).astype(dtype))


def test_the_documented_line_keeps_an_equinox_model_in_bf16():
    model = eqx.nn.MLP(2, 2, 2, 1, dtype=BF16, key=jax.random.key(0))
    params, optimizer = eqx.filter(model, eqx.is_inexact_array), with_master_weights(optax.sgd(0.5))
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    model = eqx.combine(
        optax.apply_updates(eqx.filter(model, eqx.is_inexact_array), updates), model
    )
    assert_same_bits(model.layers[0].weight, params.layers[0].weight / 2)
    assert model(jnp.ones(2, BF16)).dtype == BF16


def test_other_leaves_and_arguments_pass_through():
    def update(updates, state, params, *, factor):
        return {**updates, "w": factor * updates["w"]}, state

    optimizer = with_master_weights(
        optax.GradientTransformationExtraArgs(lambda params: (), update)
    )
    params = {"w": jnp.ones(1, BF16), "n": jnp.arange(2), "key": jax.random.key(0), "empty": {}}
    gradients = {"w": jnp.ones(1, BF16), "n": jnp.zeros(2, int), "key": None, "empty": {}}
    updates, state = optimizer.update(gradients, optimizer.init(params), params, factor=2)
    assert (updates["w"].tolist(), updates["n"].dtype, updates["key"]) == ([2], jnp.int32, None)
    assert state.master["key"] == params["key"]
    plain = with_master_weights(optax.sgd(1.0))
    assert plain.update({}, plain.init({}), {})[0] == {}


def test_bad_input():
    with pytest.raises(TypeError, match=r"optimizer must be an optax\.GradientTransformation"):
        with_master_weights(optax.adamw)
    optimizer = with_master_weights(optax.sgd(1.0))
    with pytest.raises(ValueError, match="update needs params"):
        optimizer.update(jnp.ones(1), optimizer.init(jnp.ones(1)))
