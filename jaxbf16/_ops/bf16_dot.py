"""A bf16 product with float32 sums, for the gradients that a recipe keeps out of FP8."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jaxbf16._ops.op import Output, Product, Result
from jaxbf16._ops.sharding.plan import Signature


def bf16_dot(a: jax.Array, b: jax.Array, output: Output) -> jax.Array:
    """`a[..., M, K] @ b[..., N, K].mT`, on operands of one rank that are rounded to bf16."""
    return Bf16Dot("xla", output)(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))[0]


@dataclasses.dataclass(frozen=True)
class Bf16Dot(Product):
    name = "bf16_dot"

    def signature(self) -> Signature:
        return Signature(["mk", "nk"], ["mn"])

    def results(self, a: ShapedArray, b: ShapedArray) -> list[Result]:
        batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return [Result((*batch, a.shape[-2], b.shape[-2]), self.output.dtype)]

    def xla(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        dtype = self.output.dtype

        def product(a: jax.Array, b: jax.Array) -> jax.Array:
            # A bf16 result is summed in float32 too, and asking for it spares a pass to round it.
            wide = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
            return jnp.matmul(a, b.mT, preferred_element_type=wide).astype(dtype)

        def widened(a: jax.Array, b: jax.Array) -> jax.Array:
            a, b = (lax.reduce_precision(x.astype(jnp.float32), 8, 7) for x in (a, b))
            return jnp.matmul(a, b.mT).astype(dtype)

        # XLA's CPU back end fails on some bf16 products with a float32 result.
        return [lax.platform_dependent(a, b, cpu=widened, default=product)]
