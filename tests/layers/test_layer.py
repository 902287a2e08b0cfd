"""A layer that the library has never heard of gets all that its own layers get."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from programs import equations
from reference import F32, assert_close, decode, f64

from jaxbf16 import Recipe, autocast, explain, quantize, saveable
from jaxbf16._layers.layer import Layer
from jaxbf16._layers.matmul import Matmul
from jaxbf16._ops.op import Output


@dataclasses.dataclass(frozen=True)
class Scaled(Layer):
    """Takes a scale for each token, x and w. Gives `x @ w`, and that times the scales."""

    name = "scaled"
    weight_positions = (2,)

    def forward(self, perturbed, scales, x, w):
        [y], residuals = Matmul(self.recipe, self.output).forward(perturbed[1:], x, w)
        return [y, y * scales], (residuals, y, scales)

    def backward(self, residuals, cotangents, types):
        (residuals, y, scales), (dy, dz) = residuals, cotangents
        matmul = Matmul(self.recipe, self.output)
        dx, dw = matmul.backward(residuals, [dy + dz * scales], types[1:])
        return (dz * y).sum(-1, keepdims=True), dx, dw


scaled = Scaled(Recipe(), Output(F32))


def gemms_in(fn, *args):
    eqns = equations(jax.make_jaxpr(fn)(*args).jaxpr)
    return [eqn.primitive.name for eqn in eqns if eqn.primitive.name.endswith("gemm")]


@pytest.fixture
def operands(rng):
    return [rng.standard_normal(shape, F32) for shape in [(256, 1), (256, 192), (192, 72)]]


@pytest.mark.parametrize("mapped", [False, True])
def test_both_results_are_differentiated_with_one_dw(mapped, operands, rng):
    scales, x, w = operands
    dy, dz = rng.standard_normal((2, 256, 72), F32)

    def layer(scales, x, w):
        if not mapped:
            return scaled(scales, x, w)
        halves = (array.reshape(2, 128, -1) for array in (scales, x))
        return [y.reshape(256, 72) for y in jax.vmap(scaled, (0, 0, None))(*halves, w)]

    def both_passes(*operands):
        results, pullback = jax.vjp(layer, *operands)
        return *results, *pullback([dy, dz])

    y, dx, dw = reference.linear(x, w, dy + dz * scales, Recipe())
    expected = y, y * scales, (dz * y).sum(-1, keepdims=True), dx, dw
    jax.tree.map(assert_close, both_passes(*operands), expected)
    assert gemms_in(both_passes, *operands).count("jaxbf16_wgrad_gemm") == 1


def test_saveable_keeps_its_product(operands):
    def products(policy):
        loss = jax.checkpoint(lambda *args: jnp.sin(scaled(*args)[1]).sum(), policy=policy)
        return len(gemms_in(jax.value_and_grad(loss, (0, 1, 2)), *operands))

    assert (products(None), products(saveable)) == (4, 3)


def test_explain_lists_its_product(operands):
    row, _ = explain(scaled, *operands).splitlines()[2:]
    assert "[256, 192] x [192, 72]  FP8" in row


def test_autocast_hands_it_a_stored_weight(operands):
    scales, x, w = operands
    q = quantize(w, (128, 128), power_of_two=False)
    y, _ = autocast(lambda w: scaled(scales, x, w), fp8=Recipe())(q)
    assert_close(y, decode(reference.quantize(x, (1, 128))) @ decode(q))
    assert not np.allclose(f64(y), x @ w, rtol=1e-3)
