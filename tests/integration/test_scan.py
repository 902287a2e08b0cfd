"""What XLA makes of our GEMMs in a stack of layers that is scanned."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
import transformer

from jaxbf16 import Recipe, autocast, matmul, ragged_dot, saveable

pytestmark = pytest.mark.gpu

MODEL = transformer.Architecture(2048, 4096, 1024, 2048, layers=3, tied=True)
PARTS = transformer.OURS._replace(cross_entropy=transformer.cross_entropy)


def gemms_in(loss, *types):
    text = jax.jit(jax.value_and_grad(loss)).lower(*types).compile().as_text()
    return len(re.findall(r'custom_call_target="jaxbf16_\w*gemm', text))


@pytest.mark.parametrize(
    ("loss", "forward", "backward", "repeated"),
    # Gate and up share a GEMM, and so do their dx. Under autocast, so do the dx of q, k and v.
    # A backward pass that recomputes runs gate and up apart, and has no need of down.
    [
        (functools.partial(transformer.loss, parts=PARTS), 6, 13, 6),
        (autocast(transformer.loss, fp8=Recipe()), 6, 11, 6),
    ],
    ids=["our layers", "autocast"],
)
@pytest.mark.parametrize("recomputes", [False, True])
def test_no_gemm_of_a_transformer_runs_twice(recomputes, loss, forward, backward, repeated):
    params = jax.eval_shape(functools.partial(transformer.random_params, MODEL, True))
    tokens = jax.ShapeDtypeStruct((2, 4097), jnp.int32)
    count = gemms_in(functools.partial(loss, recomputes=recomputes), params, tokens)
    assert count == forward + backward + recomputes * repeated


def with_experts(x, w):
    return ragged_dot(x, jnp.stack([w, -w]), jnp.array([100, 156]))


@pytest.mark.parametrize("product", [matmul, with_experts])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_result_that_is_used_and_kept_is_computed_once(checkpoint, product):
    def layer(x, w):
        y = product(x, w)
        return y * y, None

    def loss(weights, x):
        step = jax.checkpoint(layer, policy=saveable, prevent_cse=False) if checkpoint else layer
        return jax.lax.scan(step, x, weights)[0].astype(jnp.float32).sum()

    types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(3, 256, 256), (256, 256)])
    assert gemms_in(loss, *types) == 3
