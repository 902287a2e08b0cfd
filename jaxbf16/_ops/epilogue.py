"""What follows the product in `fp8_gemm`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._ops.checks import DType


class Epilogue(NamedTuple):
    """`gelu(product + bias + accumulate)` in float32, rounded once to `dtype`."""

    dtype: DType
    bias: jax.Array | None = None  # [..., N]
    accumulate: jax.Array | None = None  # [..., M, N]
    gelu: bool = False

    def __call__(self, product: jax.Array) -> jax.Array:
        total = product.astype(jnp.float32)
        if self.bias is not None:
            total += lax.broadcast_to_rank(self.bias[..., None, :], total.ndim).astype(jnp.float32)
        if self.accumulate is not None:
            total += self.accumulate.astype(jnp.float32)
        return (jax.nn.gelu(total, approximate=True) if self.gelu else total).astype(self.dtype)
