"""A bf16 product is added in float32 in every layout, even where plain JAX on a CPU does not."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import BF16, assert_close, f64

from jaxbf16 import autocast, bf16_gemm

ONE_ROUNDING = 2**-9
PRODUCTS = {
    "bf16_gemm": lambda a, b: bf16_gemm(a, b, backend="xla"),
    "autocast": autocast(lambda a, b: a @ b.mT),
}


@pytest.mark.optimized
@pytest.mark.parametrize("name", PRODUCTS)
def test_operands_in_any_layout(name, rng):
    a, b = (rng.standard_normal((rows, 512)).astype(BF16) for rows in (128, 256))
    for turn_a, turn_b in itertools.product([jnp.asarray, jnp.transpose], repeat=2):
        product = jax.jit(lambda a, b: PRODUCTS[name](turn_a(a), turn_b(b)))  # noqa: B023
        assert_close(product(turn_a(a), turn_b(b)), f64(a) @ f64(b).T, ONE_ROUNDING)


@pytest.mark.optimized
def test_a_weights_gradient_over_several_token_axes(rng):
    x, dy = (rng.standard_normal((4, 128, width)).astype(BF16) for width in (128, 256))
    layer = autocast(lambda w, x: x @ w)
    gradient = jax.jit(jax.grad(lambda w, x, dy: (layer(w, x) * dy).sum()))
    found = gradient(jnp.ones((128, 256)), np.float32(x), np.float32(dy))
    assert_close(found, np.tensordot(f64(x), f64(dy), ((0, 1), (0, 1))), ONE_ROUNDING)
