"""Flax NNX, which uses JAX's private modules, and so may not import on the newest JAX."""

import pytest

try:
    from flax import nnx
except ImportError as error:
    nnx, why_no_nnx = None, f"Flax NNX does not import on this JAX: {error}"
else:
    why_no_nnx = ""

needs_nnx = pytest.mark.skipif(nnx is None, reason=why_no_nnx)
