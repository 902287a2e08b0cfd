import jax
import pytest


@pytest.fixture(autouse=True)
def standard_promotion():
    """As the models that users bring are written."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
