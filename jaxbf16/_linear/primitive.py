"""The linear layer as a primitive, so that `vmap` sees it before `grad` takes it apart.

A bare `custom_vjp` under `vmap` would build a dw for each example, and then add them up.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxbf16._linear.products import Linear, Operand, Saved
from jaxbf16._ops.fp8_gemm import Fp8Gemm
from jaxbf16._ops.quantized import TILE, Quantized

linear_p = Primitive("jaxbf16_matmul")


def apply(layer: Linear, x: jax.Array, w: Operand) -> jax.Array:
    frozen = isinstance(w, Quantized)
    return linear_p.bind(x, *jax.tree.leaves(lax.stop_gradient(w) if frozen else w), layer=layer)


def saveable(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that keeps the results of FP8 matmuls, so that each runs once.

    To keep those of `lax.dot_general` too, join it with `dots_saveable` through
    `jax.checkpoint_policies.save_from_both_policies`.
    """
    return primitive in (linear_p, Fp8Gemm.primitive)


def _weight(leaves: Sequence[jax.Array]) -> Operand:
    return leaves[0] if len(leaves) == 1 else Quantized(leaves[0], leaves[1], TILE)


def _evaluate(x: jax.Array, *w: jax.Array, layer: Linear) -> jax.Array:
    return layer.forward(x, _weight(w))[0]


def _abstract_eval(x: ShapedArray, *w: ShapedArray, layer: Linear) -> ShapedArray:
    shape = (*x.shape[:-1], w[0].shape[-2 if layer.transposed else -1])
    return x.update(shape, layer.out_dtype, weak_type=False)


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, layer: Linear
) -> tuple[jax.Array, int]:
    (x, *w), (x_axis, *w_axes) = operands, axes
    if x_axis is not None and all(axis is None for axis in w_axes):
        first_token_axis = w[0].ndim - 2
        x = jnp.moveaxis(x, x_axis, first_token_axis)
        return linear_p.bind(x, *w, layer=layer), first_token_axis
    pairs = list(zip(operands, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    return linear_p.bind(*(batching.bdim_at_front(*pair, size) for pair in pairs), layer=layer), 0


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, layer: Linear
) -> tuple[jax.Array, jax.Array]:
    x, w = primals[0], _weight(primals[1:])
    for_dx, for_dw = (not isinstance(tangent, ad.Zero) for tangent in tangents[:2])
    types = len(w.shape) - 2, x.dtype, primals[1].dtype

    @jax.custom_vjp
    def differentiable(x: jax.Array, w: Operand) -> jax.Array:
        return layer.forward(x, w)[0]

    def backward(saved: Saved, dy: jax.Array) -> tuple[jax.Array | None, jax.Array | None]:
        return layer.backward(saved, dy, *types)

    differentiable.defvjp(functools.partial(layer.forward, for_dx=for_dx, for_dw=for_dw), backward)

    def of_moving(moving: dict[int, jax.Array]) -> jax.Array:
        return differentiable(moving.get(0, x), moving.get(1, w))

    moving = [i for i, moves in enumerate((for_dx, for_dw)) if moves]
    return jax.jvp(of_moving, [{i: primals[i] for i in moving}], [{i: tangents[i] for i in moving}])


linear_p.def_impl(functools.partial(xla.apply_primitive, linear_p))
linear_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[linear_p] = _batch
ad.primitive_jvps[linear_p] = _jvp
mlir.register_lowering(linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
