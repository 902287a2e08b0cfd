"""Matmuls and convolutions under `autocast`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxbf16._autocast import fp8
from jaxbf16._autocast.notes import Note
from jaxbf16._autocast.values import Origin, Precision, Value, as_declared
from jaxbf16._core.dtypes import F32, FLOATS, NARROW, DType
from jaxbf16._core.quantized import Quantized
from jaxbf16._ops.gemm.bf16 import Bf16Gemm
from jaxbf16._ops.op import Output
from jaxbf16._runtime.compat import Eqn
from jaxbf16._sharding.plan import numbered
from jaxbf16._sharding.specs import is_partitioned, is_reduced, mesh_of, spec_of

PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}


def product(eqn: Eqn, values: Sequence[Value], precision: Precision) -> Value:
    side = fp8.weight_side(eqn, values)
    weight = None if side is None else values[side]
    leaf = weight.leaf if weight else None
    path = leaf.path if leaf else ""
    if why := _why_left_alone(eqn, values):
        with Note(path, why).scope():
            return Value(eqn.primitive.bind(*as_declared(values, eqn.invars), **eqn.params))

    # A program that asks for float32 from 16-bit operands has chosen that.
    out = eqn.outvars[0].aval
    chose_wide = out.dtype == F32 and all(v.aval.dtype in NARROW for v in eqn.invars[:2])
    dtype, out_dtype = precision.dtype, F32 if chose_wide else precision.dtype
    if why := fp8.obstacle(eqn, weight, precision.fp8):
        with Note(path, why).scope():
            return Value(_in_16_bits(eqn, values, dtype, out_dtype), Origin.PRODUCT)

    assert side is not None
    assert precision.fp8
    x, w = _rounded(values[1 - side], dtype), fp8.weight_of(eqn, side, values[side])
    rest = [value.array for value in values[2:]]
    again = leaf and leaf.quantized and not isinstance(w, Quantized)
    with Note(path, fp8.REQUANTIZED if again else "").scope():
        return Value(fp8.product(eqn, side, x, w, rest, out_dtype, precision.fp8), Origin.PRODUCT)


def _in_16_bits(eqn: Eqn, values: Sequence[Value], dtype: DType, out_dtype: DType) -> jax.Array:
    (lhs, rhs, *rest), out = values, eqn.outvars[0].aval
    a, b = _rounded(lhs, dtype), _rounded(rhs, dtype)

    # XLA would add the parts of a sharded contraction, a gradient's too, in the result's dtype.
    if Output(dtype).safe_sum and is_partitioned(mesh_of(a, b)):
        if eqn.primitive.name == "dot_general" and not any(
            is_reduced(v.aval) for v in eqn.invars + eqn.outvars
        ):
            labels = _labels(a.ndim, b.ndim, eqn.params["dimension_numbers"])
            return Bf16Gemm("xla", Output(out_dtype, spec_of(out)), *labels)(a, b)[0]
        a, b = a.astype(F32), b.astype(F32)
        out_dtype = F32 if is_reduced(out) else out_dtype  # Its sum is still to come.
    params = eqn.params | {"preferred_element_type": F32 if a.dtype == F32 else out_dtype}
    return eqn.primitive.bind(a, b, *(v.array for v in rest), **params).astype(out_dtype)


def _why_left_alone(eqn: Eqn, values: Sequence[Value]) -> str:
    if not (values[0].is_float and values[1].is_float and eqn.outvars[0].aval.dtype in FLOATS):
        return "its dtypes are not bfloat16, float16 or float32"
    precision = eqn.params["precision"]
    if isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm):
        if lax.Precision.HIGHEST in precision:
            return "it asks for the highest precision"
    elif precision not in (None, lax.DotAlgorithmPreset.DEFAULT):
        return "it names its algorithm"
    if eqn.primitive.name != "dot_general":
        return ""
    # An outer product, as of positions and rotary frequencies, has no sum to speed up.
    (contracted, _), _ = eqn.params["dimension_numbers"]
    size = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    # An exported program's size can be symbolic.
    return "it has nothing to sum" if isinstance(size, int) and size <= 1 else ""


def _rounded(value: Value, dtype: DType) -> jax.Array:
    if value.origin is Origin.PARAMETER:  # Cast for each use, so that its gradients add in float32.
        return value.to(dtype)
    if value.rounded is None:
        value.rounded = value.to(dtype)
    return value.rounded


def _labels(a_ndim: int, b_ndim: int, dimension_numbers: Any) -> tuple[tuple[str, ...], ...]:
    (a_contracted, b_contracted), (a_batch, b_batch) = dimension_numbers
    a, b = numbered("a", range(a_ndim)), list(numbered("b", range(b_ndim)))
    for of_a, of_b in zip((*a_batch, *a_contracted), (*b_batch, *b_contracted), strict=True):
        b[of_b] = a[of_a]
    free = [label for label in (*a, *b) if (label in a) != (label in b)]
    return a, tuple(b), (*(a[axis] for axis in a_batch), *free)
