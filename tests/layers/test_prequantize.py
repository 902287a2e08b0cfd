import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from programs import custom_calls, lowered_for_cuda, value_and_pullback
from reference import BF16, F32, assert_close, assert_same_bits, varied

from jaxbf16 import Recipe, einsum, matmul, prequantize


@pytest.mark.optimized
@pytest.mark.parametrize(
    "options", [{}, {"dgrad": "bf16"}, {"wgrad": "tile", "power_of_two": False}], ids=str
)
@pytest.mark.parametrize("stored_transposed", [False, True])
def test_equals_quantizing_at_each_call(gemm_backend, options, stored_transposed, rng):
    recipe = Recipe(**options, backend=gemm_backend)
    x, w, dy = varied(rng, (130, 200)), varied(rng, (200, 136), F32), varied(rng, (130, 136))

    def once(x, w):
        weight = (
            prequantize(w.T, recipe=recipe).mT
            if stored_transposed
            else prequantize(w, recipe=recipe)
        )
        return matmul(x, weight, recipe=recipe)

    expected = value_and_pullback(functools.partial(matmul, recipe=recipe))(x, w, dy)
    jax.tree.map(assert_same_bits, jax.jit(value_and_pullback(once))(x, w, dy), expected)


def microbatches(x, w):
    weight = prequantize(w)
    return jax.lax.map(lambda x: matmul(x, weight), x)


def test_microbatches_share_one_quantization_and_add_dw_in_float32(rng):
    x, w, dy = varied(rng, (3, 128, 256)), varied(rng, (256, 384), F32), varied(rng, (3, 128, 384))
    _, _, dw = value_and_pullback(microbatches)(x, w, dy)
    assert_close(dw, reference.linear(x.reshape(-1, 256), w, dy.reshape(-1, 384), Recipe())[2])
    calls = custom_calls(lowered_for_cuda(value_and_pullback(microbatches), x, w, dy), "quantize")
    assert sum("1x256x384xf32" in call for call in calls) == 1


@pytest.mark.optimized
def test_a_stack_of_weights_scans_and_batches(rng):
    x, w, dy = (rng.integers(-2, 3, s).astype(F32) for s in [(3, 5, 130), (3, 130, 7), (3, 5, 7)])
    expected = value_and_pullback(jnp.matmul)(x, w, dy)
    for fn in (
        lambda x, w: jax.lax.map(lambda pair: matmul(*pair), (x, prequantize(w))),
        lambda x, w: jax.vmap(matmul)(x, prequantize(w)),
        lambda x, w: einsum("etk,ekn->etn", x, prequantize(w)),
    ):
        jax.tree.map(np.testing.assert_array_equal, value_and_pullback(fn)(x, w, dy), expected)


def test_bad_input():
    with pytest.raises(ValueError, match="prequantize: w must have rank 2 or more"):
        prequantize(jnp.ones(4))
    with pytest.raises(TypeError, match="prequantize: recipe must be a Recipe"):
        prequantize(jnp.ones((4, 4)), recipe="tile")
    whole = prequantize(jnp.ones((256, 256), BF16))
    halved = jax.tree.map(lambda x: x[: len(x) // 2, len(x) // 2 :], whole)  # As in_specs would.
    with pytest.raises(ValueError, match=r"matmul: w was prequantized as .* prequantize it there"):
        matmul(jnp.ones((4, 128)), halved)
