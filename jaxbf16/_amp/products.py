"""Matmuls and convolutions under `autocast`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxbf16._amp.values import NARROW, Origin, Value
from jaxbf16._ops.bf16_gemm import Bf16Gemm, numbered
from jaxbf16._ops.checks import F32, DType
from jaxbf16._ops.op import Output
from jaxbf16._ops.sharding.types import is_partitioned, is_reduced, mesh_of, spec_of

PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}


def product(eqn: Any, values: Sequence[Value], dtype: DType) -> jax.Array | None:
    """The product of operands rounded to `dtype`, or None for one that is left alone."""
    lhs, rhs, *rest = values
    out = eqn.outvars[0].aval
    if not (lhs.is_float and rhs.is_float and out.dtype in (*NARROW, F32)) or _is_exempt(eqn):
        return None
    # A program that asks for float32 from 16-bit operands has chosen that.
    chose_wide = out.dtype == F32 and all(v.aval.dtype in NARROW for v in eqn.invars[:2])
    out_dtype = F32 if chose_wide else dtype
    a, b = _rounded(lhs, dtype), _rounded(rhs, dtype)

    # XLA would add the parts of a sharded contraction, a gradient's too, in the result's dtype.
    if Output(dtype).safe_sum and is_partitioned(mesh_of(jax.typeof(a), jax.typeof(b))):
        if eqn.primitive.name == "dot_general" and not any(
            is_reduced(v.aval) for v in eqn.invars + eqn.outvars
        ):
            labels = _labels(a.ndim, b.ndim, eqn.params["dimension_numbers"])
            return Bf16Gemm("xla", Output(out_dtype, spec_of(out)), *labels)(a, b)[0]
        a, b = a.astype(F32), b.astype(F32)
        out_dtype = F32 if is_reduced(out) else out_dtype  # Its sum is still to come.
    params = eqn.params | {"preferred_element_type": F32 if a.dtype == F32 else out_dtype}
    return eqn.primitive.bind(a, b, *(v.array for v in rest), **params).astype(out_dtype)


def _is_exempt(eqn: Any) -> bool:
    precision = eqn.params["precision"]
    if isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm):
        if lax.Precision.HIGHEST in precision:
            return True
    elif precision not in (None, lax.DotAlgorithmPreset.DEFAULT):
        return True
    if eqn.primitive.name != "dot_general":
        return False
    # An outer product, as of positions and rotary frequencies, has no sum to speed up.
    (contracted, _), _ = eqn.params["dimension_numbers"]
    size = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    return isinstance(size, int) and size <= 1  # An exported program's size can be symbolic.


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
