"""Makes an optimizer's step on a `Prequantized` detectable.

Such a step would update the source array, which no product reads, and so training would silently do
nothing. So one of the two copies of the scales gets a tiny gradient, the mark. A step then makes
the copies differ, and `Prequantized` raises an error when it is built from them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxbf16._core.quantized import BLOCK
from jaxbf16._sharding.linear_maps import vary_together

# The mark's norm over dw's. This is too little to change the gradient's norm in float32. But scales
# are about 1e-4 of their weight in norm, so only a step near float32's resolution goes unseen.
SHARE = 2.0**-12

mark_p = Primitive("jaxbf16_step_mark")  # It takes the two tangents, and gives the first.


@jax.custom_jvp
def with_mark(source: jax.Array, scales: jax.Array) -> jax.Array:
    """`source`, whose gradient leaves a mark in that of `scales`."""
    return source


@functools.partial(with_mark.defjvp, symbolic_zeros=True)
def _jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    if any(isinstance(tangent, SymbolicZero) for tangent in tangents):
        return primals[0], tangents[0]
    return primals[0], mark_p.bind(*vary_together(*tangents))


def _transpose(dw: Any, source: Any, scales: Any) -> list[Any]:
    if isinstance(dw, ad.Zero) or not ad.is_undefined_primal(scales):
        return [dw, None]
    typical = jnp.abs(dw).mean((-2, -1), jnp.float32, keepdims=True)
    # Each scale stands for a block of elements. An exported program's size can be symbolic.
    sides = (min(size, BLOCK) if isinstance(size, int) else BLOCK for size in dw.shape[-2:])
    return [dw, ad.zeros_like_aval(scales.aval) + SHARE * math.sqrt(math.prod(sides)) * typical]


def _batch(tangents: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    pairs = list(zip(tangents, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return mark_p.bind(*(batching.bdim_at_front(x, axis, size) for x, axis in pairs)), 0


mark_p.def_impl(lambda source, scales: source)
mark_p.def_abstract_eval(lambda source, scales: source)
mlir.register_lowering(mark_p, lambda ctx, source, scales: [source])
ad.deflinear2(mark_p, _transpose)
batching.primitive_batchers[mark_p] = _batch
