import gradient_error
import transformer
from adamw_loss import BATCH


def test_a_small_models_gradient_is_as_far_off_as_the_manual_says():
    params = transformer.random_params(gradient_error.MODELS[0], False)
    bf16, fp8, forward_only, worst = gradient_error.errors(
        params, gradient_error.sequences()[:BATCH]
    )
    assert bf16 < 0.01
    assert 0.02 < forward_only < fp8 < 0.1
    assert fp8 < worst < 0.2
