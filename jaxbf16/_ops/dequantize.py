"""`dequantize`: blockwise FP8 back to an ordinary array."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxbf16._core.checks import check_dtype
from jaxbf16._core.dtypes import FLOATS, DType, Shaped
from jaxbf16._core.quantized import Block, Quantized, check_quantized, spread
from jaxbf16._ops.op import Op, Result
from jaxbf16._sharding.plan import Signature


def dequantize(q: Quantized, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Multiplies each value by its scale in float32, and rounds once. It is not differentiable.

    Args:
        q: `[..., R, C]`, in blocks of any shape.
        dtype: bfloat16, float16 or float32.

    Returns:
        An array of q's shape. It saturates at the top of `dtype`, so finite numbers stay finite.

    Raises:
        TypeError: If q is not a `Quantized`, or for another `dtype`.
        ValueError: If q's scales do not fit its values and its block.

    Examples:
        >>> jaxbf16.dequantize(jaxbf16.quantize(jnp.array([[1.0, -0.3]])))
        Array([[ 1.    , -0.3125]], dtype=float32)
    """
    q = check_quantized("dequantize: q", q)
    op = Dequantize("xla", q.block, check_dtype("dequantize: dtype", dtype, FLOATS))
    return op(q.values, q.scales)[0]


def decode(q: Quantized, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The arithmetic of `dequantize`, for use inside other ops."""
    values, scales = q.values.astype(jnp.float32), spread(q.scales, q.block, q.shape)
    product = values * scales
    top = np.float32(jnp.finfo(dtype).max)
    overflowed = (jnp.abs(product) > top) & jnp.isfinite(values) & jnp.isfinite(scales)
    return jnp.where(overflowed, jnp.copysign(top, product), product).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Dequantize(Op):
    name = "dequantize"

    block: Block
    dtype: DType

    def signature(self) -> Signature:
        blocked = [label for label, length in zip("rc", self.block, strict=True) if length > 1]
        return Signature(["rc", "rc"], ["rc"], blocked, widens=True, may_cut=blocked)

    def results(self, values: Shaped, scales: Shaped) -> list[Result]:
        batch = jnp.broadcast_shapes(values.shape[:-2], scales.shape[:-2])
        return [Result((*batch, *values.shape[-2:]), self.dtype)]

    def xla(self, values: jax.Array, scales: jax.Array) -> list[jax.Array]:
        return [decode(Quantized(values, scales, self.block), self.dtype)]
