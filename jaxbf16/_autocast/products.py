"""Runs a matmul or a convolution under `autocast`, in the precision that was decided for it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxbf16._autocast import fp8
from jaxbf16._autocast.decisions import Choice, Decision, asks_for_wide_result, decide
from jaxbf16._autocast.findings import Finding
from jaxbf16._autocast.needs import Need
from jaxbf16._autocast.notes import Note
from jaxbf16._autocast.rules import Options
from jaxbf16._autocast.values import Value, as_declared
from jaxbf16._core.dtypes import BF16, F32, DType
from jaxbf16._layers.recipe import Recipe
from jaxbf16._layers.weights import Weight, is_quantized
from jaxbf16._ops.gemm.bf16 import Bf16Gemm
from jaxbf16._ops.op import Output
from jaxbf16._runtime.capabilities import default_device
from jaxbf16._runtime.compat import CPU_SUMS_IN_BF16, Eqn
from jaxbf16._sharding.plan import numbered
from jaxbf16._sharding.specs import is_partitioned, is_reduced, mesh_of, spec_of


def product(
    eqn: Eqn, values: Sequence[Value], need: Need, options: Options, found: set[Finding]
) -> Value:
    decision = decide(eqn, values, need, options, found)
    choice, side, out_dtype, note = decision
    if choice is None or choice.recipe is None:
        with note.scope():
            if choice is None:
                return Value(eqn.primitive.bind(*as_declared(values, eqn.invars), **eqn.params))
            return Value(_unquantized(eqn, values, choice, out_dtype))

    assert side is not None
    x = values[1 - side].to(choice.dtype)
    w, note = noted_weight(eqn, values[side], decision, choice.recipe)
    with note.scope():
        if eqn.primitive.name == "dot_general":
            return Value(fp8.dense_product(eqn, side, w, x.dtype, out_dtype, choice.recipe)(x))
        return Value(fp8.grouped_product(eqn, x, w, values[2].array, out_dtype, choice.recipe))


def noted_weight(
    eqn: Eqn, weight: Value, decision: Decision, recipe: Recipe
) -> tuple[Weight, Note]:
    """The weight of an FP8 product in the form that its layer takes, and the note on it."""
    _, side, _, note = decision
    assert side is not None
    w = fp8.weight_of(eqn, side, weight, recipe)
    again = weight.leaf and weight.leaf.quantized and not (weight.stored and is_quantized(w))
    return w, note._replace(remark=fp8.REQUANTIZED if again else "")


def _unquantized(eqn: Eqn, values: Sequence[Value], choice: Choice, out_dtype: DType) -> jax.Array:
    """A product in 16 bits or in float32."""
    (lhs, rhs, *others), out, dtype = values, eqn.outvars[0].aval, choice.dtype
    a, b, rest = lhs.to(dtype), rhs.to(dtype), [value.array for value in others]
    params = eqn.params
    if dtype == F32 and choice.exact:
        params = params | {"precision": (lax.Precision.HIGHEST,) * 2}

    # XLA would add the parts of a sharded contraction, a gradient's too, in the result's dtype.
    if Output(dtype).safe_sum and is_partitioned(mesh_of(a, b)):
        if eqn.primitive.name == "dot_general" and not any(
            is_reduced(v.aval) for v in eqn.invars + eqn.outvars
        ):
            labels = _labels(a.ndim, b.ndim, params["dimension_numbers"])
            return Bf16Gemm("xla", Output(out_dtype, spec_of(out)), *labels)(a, b)[0]
        a, b = a.astype(F32), b.astype(F32)
        out_dtype = F32 if is_reduced(out) else out_dtype  # Its sum is still to come.

    may_lose_precision = CPU_SUMS_IN_BF16 and Output(dtype).safe_sum

    def multiply(dtype: DType, *operands: jax.Array) -> jax.Array:
        own = params | {"preferred_element_type": dtype}
        in_bf16 = eqn.primitive.name == "dot_general" and operands[0].dtype == BF16
        # In these cases, XLA's bf16 kernel for a CPU fails or loses precision on some layouts.
        if in_bf16 and (dtype == F32 or may_lose_precision) and _is_on_cpu():
            own["precision"] = lax.DotAlgorithmPreset.F32_F32_F32
        return eqn.primitive.bind(*operands, **own)

    if a.dtype == F32:
        return multiply(F32, a, b, *rest).astype(out_dtype)
    if out_dtype == dtype or asks_for_wide_result(eqn):
        return multiply(out_dtype, a, b, *rest)
    if eqn.primitive.name == "dot_general" and out.ndim == len(params["dimension_numbers"][1][0]):
        # A GPU fuses an inner product with the casts before it, and would then skip their rounding.
        a, b = map(lax.optimization_barrier, (a, b))
    return _with_narrow_derivatives(multiply, a, b, *rest)


def _is_on_cpu() -> bool:
    return default_device().platform == "cpu"


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_narrow_derivatives(multiply: Any, *operands: jax.Array) -> jax.Array:
    """A product with a float32 result. JAX would run its gradient's products in float32 too."""
    return multiply(F32, *operands)


@functools.partial(_with_narrow_derivatives.defjvp, symbolic_zeros=True)
def _narrow_derivatives(multiply: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (a, b, *rest), (da, db, *_) = primals, tangents
    pairs = [p for p in ((da, b), (a, db)) if not any(isinstance(x, SymbolicZero) for x in p)]
    first, *others = (multiply(a.dtype, *pair, *rest).astype(F32) for pair in pairs)
    # A bare product, so that the policy of a `checkpoint` sees one.
    return multiply(F32, *primals), sum(others, first)


def _labels(a_ndim: int, b_ndim: int, dimension_numbers: Any) -> tuple[tuple[str, ...], ...]:
    """The labels of the axes of a `dot_general`'s two operands and its result, as in `einsum`."""
    (a_contracted, b_contracted), (a_batch, b_batch) = dimension_numbers
    a, b = numbered("a", range(a_ndim)), list(numbered("b", range(b_ndim)))
    for of_a, of_b in zip((*a_batch, *a_contracted), (*b_batch, *b_contracted), strict=True):
        b[of_b] = a[of_a]
    free = [label for label in (*a, *b) if (label in a) != (label in b)]
    return a, tuple(b), (*(a[axis] for axis in a_batch), *free)
