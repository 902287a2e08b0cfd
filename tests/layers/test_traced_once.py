"""Equal layers share one trace of each pass, but only where all that tracing reads is the same."""

import contextlib
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from compiling import compiled_apart
from meshes import make_mesh
from programs import equations
from reference import BF16

from jaxbf16 import Recipe, autocast, config, matmul, monitor
from jaxbf16._layers.matmul import Matmul

X, W = jax.ShapeDtypeStruct((256, 128), BF16), jax.ShapeDtypeStruct((128, 128), BF16)


@pytest.fixture
def traces(monkeypatch):
    counts = Counter()

    def count(name):
        usual = getattr(Matmul, name)
        monkeypatch.setattr(Matmul, name, lambda *args: counts.update([name]) or usual(*args))

    count("forward")
    count("backward")
    with compiled_apart(object()):
        yield counts


def gradient(linear=matmul, transform=lambda loss: loss):
    def loss(weights, x):
        for i, w in enumerate(weights):
            with jax.named_scope(f"layer{i}"):
                x = jnp.tanh(linear(x, w))
        return x.astype(jnp.float32).sum()

    return jax.grad(transform(loss), (0, 1))


@pytest.mark.parametrize(
    "step",
    [gradient(), gradient(jnp.matmul, lambda loss: autocast(loss, fp8=Recipe()))],
    ids=["matmul", "autocast"],
)
def test_equal_layers_are_traced_once(step, traces):
    jax.make_jaxpr(step)([W] * 4, X)
    assert traces == {"forward": 1, "backward": 1}


@pytest.mark.parametrize(
    "context",
    [
        lambda: config(allow_bf16_reduced_precision_reduction=True),
        lambda: jax.set_mesh(make_mesh()),
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.enable_x64(True),
    ],
    ids=["bf16 sums", "mesh", "precision", "x64"],
)
def test_another_context_is_traced_anew(context, traces):
    for own, expected in (contextlib.nullcontext, 1), (context, 2), (context, 2):
        with own():
            jax.make_jaxpr(gradient())([W], X)
        assert traces == {"forward": expected, "backward": expected}


def test_a_monitored_gradient_is_traced_anew(traces):
    jax.make_jaxpr(gradient())([W], X)
    jax.make_jaxpr(monitor(gradient()))([W], X)
    assert traces == {"forward": 2, "backward": 2}


def test_another_recipe_or_other_gradients_give_other_ops():
    def gemms(recipe, argnums):
        step = jax.grad(lambda x, w: matmul(x, w, recipe=recipe).sum(), argnums)
        names = (eqn.primitive.name for eqn in equations(jax.make_jaxpr(step)(X, W).jaxpr))
        return [name.removeprefix("jaxbf16_") for name in names if name.endswith("gemm")]

    assert gemms(Recipe(), 0) == ["weight_gemm", "weight_gemm"]
    assert gemms(Recipe(), 1) == ["weight_gemm", "wgrad_gemm"]
    assert gemms(Recipe(wgrad="bf16"), 1) == ["weight_gemm", "bf16_gemm"]


def test_each_layer_keeps_its_own_named_scopes():
    eqns = equations(jax.make_jaxpr(gradient())([W] * 2, X).jaxpr)
    scopes = [str(eqn.source_info.name_stack) for eqn in eqns if "gemm" in eqn.primitive.name]
    found = [("layer1" in scope, "jaxbf16.matmul.backward" in scope) for scope in scopes]
    assert found == [(False, False), (True, False), *[(True, True)] * 2, *[(False, True)] * 2]
