import gradient_error
import jax
import numpy as np
import transformer
from adamw_loss import BATCH, LENGTH


def test_a_small_models_gradient_is_as_far_off_as_the_manual_says():
    params = transformer.random_params(gradient_error.MODELS[0], False)
    tokens = np.random.default_rng(0).integers(256, size=(BATCH, LENGTH + 1), dtype=np.int32)
    with jax.numpy_dtype_promotion("standard"):  # JAX's attention needs it.
        bf16, fp8, forward_only, worst = gradient_error.errors(params, tokens)
    assert bf16 < 0.01
    assert 0.02 < forward_only < fp8 < 0.1
    assert fp8 < worst < 0.2
