"""The dtypes that the library computes in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import DTypeLike

DType = np.dtype[Any]
Shaped = jax.Array | ShapedArray | jax.ShapeDtypeStruct  # Only its shape and dtype are read.

BF16: DType = jnp.dtype(jnp.bfloat16)
F16: DType = jnp.dtype(jnp.float16)
F32: DType = jnp.dtype(jnp.float32)
E4M3: DType = jnp.dtype(jnp.float8_e4m3fn)
E5M2: DType = jnp.dtype(jnp.float8_e5m2)

NARROW = (BF16, F16)
FLOATS = (BF16, F16, F32)
FP8S = (E4M3, E5M2)


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether it is a float of under 32 bits, in which no sum may be kept."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4
