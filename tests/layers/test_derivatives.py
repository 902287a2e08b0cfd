"""Derivatives other than a first gradient: each is right, or an error that names the limit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import Offloadable
from programs import equations
from reference import F32, TILE, assert_close, f64

import jaxbf16
from jaxbf16 import Recipe, autocast, einsum, matmul, prequantize, quantize, ragged_dot, swiglu

RECIPES = [Recipe(), Recipe(wgrad="tile"), Recipe(dgrad="bf16", wgrad="bf16")]
FP8_ERROR = 3.5e-2  # That of one operand is 2.7%, and a tangent is not quantized.


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.wgrad)
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("tk,kn->tn", [(130, 200), (200, 72)]),
        ("btk,nk->btn", [(2, 128, 200), (136, 200)]),
        ("ebtk,ekn->ebtn", [(2, 3, 50, 136), (2, 136, 136)]),
    ],
)
def test_forward_mode(subscripts, shapes, recipe, rng):
    x, w, dx, dw = (rng.standard_normal(shape, F32) for shape in shapes * 2)
    fn = functools.partial(einsum, subscripts, recipe=recipe)
    _, dy = jax.jit(functools.partial(jax.jvp, fn))((x, w), (dx, dw))
    exact = np.einsum(subscripts, f64(dx), w) + np.einsum(subscripts, f64(x), dw)
    assert_close(dy, exact, FP8_ERROR)


@pytest.mark.parametrize("form", [lambda w: w, prequantize, lambda w: quantize(w, TILE)])
def test_jacfwd_with_each_form_of_a_weight(form, rng):
    x, w = rng.standard_normal(16, F32), rng.standard_normal((16, 24), F32)
    assert_close(jax.jit(jax.jacfwd(matmul))(x, form(w)), w.T, FP8_ERROR)


def test_forward_mode_reaches_the_array_of_a_prequantized(rng):
    x, w, dw = rng.standard_normal((3, 32, 32), F32)
    assert_close(jax.jvp(lambda w: matmul(x, prequantize(w)), [w], [dw])[1], x @ dw, FP8_ERROR)


@pytest.mark.parametrize("moving", [(0, 1, 2, 3), (2,), (3,)])
def test_forward_mode_of_swiglu(moving, rng):
    arrays = list(rng.standard_normal((4, 64, 64), F32) / 4)
    tangents = {i: rng.standard_normal((64, 64), F32) for i in moving}

    def tangent_of(fn):
        def of(moved):
            return fn(*(moved.get(i, x) for i, x in enumerate(arrays)))

        return jax.jit(functools.partial(jax.jvp, of))([{i: arrays[i] for i in moving}], [tangents])

    exact = tangent_of(lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down)[1]
    assert_close(tangent_of(swiglu)[1], exact, 8e-2)


def test_a_linearization_is_evaluated_transposed_and_differentiated(rng):
    x, w, dx = rng.standard_normal((3, 32, 32), F32)
    _, linear = jax.linearize(lambda x: matmul(x, w), x)
    assert_close(jax.jvp(linear, [x], [dx])[1], dx @ w, FP8_ERROR)
    assert_close(jax.linear_transpose(linear, x)(dx)[0], dx @ w.T, 5e-2)


def test_forward_mode_of_ragged_dot_names_the_limit():
    fn = functools.partial(ragged_dot, w=jnp.ones((1, 4, 4)), group_sizes=jnp.array([4]))
    with pytest.raises(TypeError, match="ragged_dot has reverse-mode derivatives only"):
        jax.jvp(fn, [jnp.ones((4, 4))], [jnp.ones((4, 4))])


LAYERS = {
    "array": ("matmul", matmul),
    "prequantized": ("matmul", lambda x, w: matmul(x, prequantize(w))),
    "wide for dx": (
        "matmul",
        lambda x, w: matmul(x, prequantize(w, recipe=RECIPES[2]), recipe=RECIPES[2]),
    ),
    "swiglu": ("swiglu", lambda x, w: swiglu(x, *[prequantize(w)] * 3)),
    "ragged_dot": ("ragged_dot", lambda x, w: ragged_dot(x, prequantize(w[None]), np.int32([4]))),
    "autocast": ("matmul", lambda x, w: autocast(lambda w: x @ w, rules={"": Recipe()})(w)),
}
WRAPPERS = {
    "bare": lambda fn: fn,
    "checkpoint": lambda fn: jax.jit(jax.checkpoint(fn)),
    "scan": lambda fn: lambda x, w: lax.map(lambda x: fn(x, w), x[None]),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize(("name", "layer"), LAYERS.values(), ids=LAYERS)
def test_a_second_derivative_names_the_op_and_the_limit(name, layer, wrap):
    def loss(x, w):
        return wrap(layer)(x, w).sum()

    def penalty(x, w):
        return (jax.grad(loss)(x, w) ** 2).sum()

    for second in (jax.grad(penalty, 1), jax.hessian(loss, 1), jax.jacfwd(jax.grad(loss), 1)):
        with pytest.raises(TypeError, match=f"{name} has first derivatives only"):
            jax.eval_shape(second, *[jnp.ones((4, 4))] * 2)


def test_second_derivatives_hold_in_16_bits(rng):
    def loss(w, x):
        return jax.nn.logsumexp(jnp.tanh(x @ w) @ w)

    w, x = rng.standard_normal((8, 8), F32) / 2, rng.standard_normal(8, F32)
    assert_close(jax.jit(jax.hessian(autocast(loss)))(w, x), jax.hessian(loss)(w, x), 3e-2)


@pytest.mark.parametrize("optimizer", [optax.sgd(1e-4), optax.lion(1e-5)], ids=["sgd", "lion"])
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("how", ["matmul", "autocast"])
def test_an_optimizers_step_on_a_prequantized_raises(how, wrap, optimizer, rng):
    x = rng.standard_normal((4, 128), F32)
    layers = {"matmul": lambda w: matmul(x, w), "autocast": autocast(lambda w: x @ w, fp8=Recipe())}

    def step(w):
        gradient = jax.grad(lambda w: layers[how](w).sum())(w)
        return optax.apply_updates(w, optimizer.update(gradient, optimizer.init(w), w)[0])

    w = prequantize(rng.standard_normal((128, 128), F32))
    with jax.numpy_dtype_promotion("standard"), pytest.raises(ValueError, match="was updated"):
        wrap(step)(w)


def test_gradients_of_a_prequantized_can_be_added_and_pulled_back(rng):
    x, w = rng.standard_normal((2, 128, 128), F32)
    weight, pullback = jax.vjp(prequantize, w)
    gradient = jax.jit(jax.grad(lambda w: matmul(x, w).sum()))(weight)
    [dw] = pullback(jax.tree.map(jnp.add, gradient, gradient))
    assert_close(dw, 2 * jax.grad(lambda w: matmul(x, w).sum())(w), 1e-6)


def test_a_mapped_prequantized_has_a_gradient(rng):
    x, w = rng.standard_normal((2, 2, 128, 128), F32)
    weight, pullback = jax.vjp(prequantize, w)
    gradient = jax.jit(jax.grad(lambda w: jax.vmap(matmul)(x, w).sum()))
    assert_close(pullback(gradient(weight))[0], gradient(w), 1e-6)


@pytest.mark.parametrize("factor", [0, 1e-5, 1])
def test_the_gradient_of_a_prequantized_has_the_norm_of_dw(factor, rng):
    x, w = rng.standard_normal((2, 128, 128), F32)
    weight, pullback = jax.vjp(prequantize, w)
    gradient = jax.jit(jax.grad(lambda w: matmul(x, w).mean() * factor))(weight)
    norm = np.linalg.norm(np.concatenate([f64(leaf).ravel() for leaf in jax.tree.leaves(gradient)]))
    assert norm == pytest.approx(np.linalg.norm(f64(pullback(gradient)[0])), rel=1e-7, abs=0)


def test_the_documented_policy_offloads_products():
    def offload(*args, **params):
        return Offloadable("device", "pinned_host") if jaxbf16.saveable(*args, **params) else False

    loss = jax.checkpoint(lambda x, w: jnp.sin(matmul(x, w)).sum(), policy=offload)
    traced = jax.make_jaxpr(jax.value_and_grad(loss, 1))(*[jnp.ones((128, 128))] * 2)
    names = [eqn.primitive.name for eqn in equations(traced.jaxpr)]
    assert (names.count("jaxbf16_weight_gemm"), names.count("device_put")) == (1, 2)
