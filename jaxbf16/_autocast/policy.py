"""The dtype in which `autocast` runs each first-order primitive."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxbf16._autocast import fp8, stored
from jaxbf16._autocast.products import PRODUCTS, product
from jaxbf16._autocast.values import Leaf, Origin, Precision, Value, as_declared
from jaxbf16._core.dtypes import BF16, F32, FLOATS, NARROW, DType
from jaxbf16._distributed.collectives import all_gather, psum
from jaxbf16._layers.layer import Layer
from jaxbf16._runtime.compat import Eqn
from jaxbf16._sharding.linear_maps import vary

# These run in float32, and their results stay so.
WIDENING = {
    *("reduce_sum", "reduce_prod", "reduce_window_sum", "cumsum", "cumprod", "cumlogsumexp"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt"),
    "reduce_max",  # So that a softmax subtracts it in float32.
}
# These are 16 bits wide if their operands are.
FOLLOWING = {
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp"),
    *("tanh", "erf", "erfc", "select_n"),
    *("concatenate", "stack", "pad", "dynamic_update_slice"),
}
# These only move their first operand's elements.
MOVING = {
    *("reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice", "split", "unstack"),
    *("broadcast_in_dim", "tile", "copy", "stop_gradient", "sharding_constraint", "reshard"),
}
REPEATING = {"broadcast_in_dim", "tile", "gather"}
# These cost little beside the memory that they move, so a backward pass can repeat them.
CHEAP = {
    *WIDENING,
    *FOLLOWING,
    *MOVING,
    *("convert_element_type", "iota", "sin", "cos", "is_finite", "and", "or", "not"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
}
SUMS_ACROSS = {"psum", "psum_invariant", "reduce_scatter"}
COLLECTIVES = {"psum", "psum_invariant", "all_gather"}


def bind(eqn: Eqn, arrays: Sequence[Any], **changed: Any) -> list[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params | changed))
    return results if eqn.primitive.multiple_results else [results]


def apply(eqn: Eqn, values: Sequence[Value], precision: Precision) -> list[Value]:
    name, results = eqn.primitive.name, _apply(eqn, values, precision)
    # Weights that are gathered, placed or joined are still weights.
    if name in ("all_gather", "device_put", "optimization_barrier"):
        for result, value in zip(results, values, strict=True):
            result.leaf, result.stored = value.leaf, None if name == "all_gather" else value.stored
    elif name in ("stack", "concatenate"):
        leaves = [value.leaf for value in values if value.leaf]
        results[0].leaf = Leaf.joined(leaves) if len(leaves) == len(values) else None
    return results


def _apply(eqn: Eqn, values: Sequence[Value], precision: Precision) -> list[Value]:
    name = eqn.primitive.name
    if name in PRODUCTS:
        return [product(eqn, values, precision)]
    if isinstance(eqn.params.get("layer"), Layer) and any(value.stored for value in values):
        return list(map(Value, fp8.rebound(eqn, values)))
    if name == "convert_element_type":
        return [_convert(eqn, values[0])]
    if name in MOVING or name in ("name", "gather", "reduce_window_max"):
        return _move(eqn, values)
    if name == "pvary" and len(values) == 1:
        return [values[0].recast(vary(values[0].array, eqn.params["axes"]))]
    if name in COLLECTIVES and (moved := _collective(eqn, values)) is not None:
        return list(map(Value, moved))

    if name == "scatter-add" and _computes_in_floats(eqn):
        options = {k: v for k, v in eqn.params.items() if not k.startswith("update_")}
        results = [lax.scatter_add(*(value.to(F32) for value in values), **options)]
    elif name in WIDENING | FOLLOWING | SUMS_ACROSS and _computes_in_floats(eqn):
        results = _arithmetic(eqn, values)
    else:
        results = bind(eqn, as_declared(values, eqn.invars))
    of_scalars = name in CHEAP and values and all(v.origin is Origin.SCALAR for v in values)
    return [Value(y, Origin.SCALAR if of_scalars else Origin.OTHER) for y in results]


def _computes_in_floats(eqn: Eqn) -> bool:
    return eqn.outvars[0].aval.dtype in FLOATS and eqn.params.get("out_dtype") is None


def _collective(eqn: Eqn, values: Sequence[Value]) -> list[Any] | None:
    """Ours send 16 bits and add in 32. They take no groups, nor the numbered axes of `vmap`."""
    params = eqn.params
    axes: Any = params.get("axes", params.get("axis_name"))
    if params.get("axis_index_groups") or any(isinstance(axis, int) for axis in axes):
        return None
    if eqn.primitive.name != "all_gather":
        return [psum(value.array, axes) for value in values]
    axis, tiled = params["all_gather_dimension"], params["tiled"]
    return [all_gather(values[0].array, axes, axis=axis, tiled=tiled)]


def _convert(eqn: Eqn, value: Value) -> Value:
    """The program's own casts hold, but for one that changes only a weak type."""
    declared: Any = eqn.invars[0].aval
    dtype = value.dtype if eqn.params["new_dtype"] == declared.dtype else eqn.params["new_dtype"]
    [array] = bind(eqn, [value.array], new_dtype=dtype)
    return value.holding(array, value.stored if dtype in FLOATS else None)


def _move(eqn: Eqn, values: Sequence[Value]) -> list[Value]:
    moved, *indices = values
    # The gradient of a repetition is a sum.
    repeats = moved.dtype in NARROW and eqn.primitive.name in REPEATING
    results = bind(eqn, [moved.to(F32 if repeats else moved.dtype), *(i.array for i in indices)])
    arrays = [Value(y).to(moved.dtype) for y in results]
    if moved.leaf and not _is_view(eqn):
        return [Value(array, moved.origin) for array in arrays]
    in_fp8 = moved.stored and stored.moved(eqn, moved.stored, [i.array for i in indices])
    return list(map(moved.holding, arrays, in_fp8) if in_fp8 else map(moved.holding, arrays))


def _is_view(eqn: Eqn) -> bool:
    """Whether a weight stays one: rows that are looked up, or repeated, are activations."""
    if eqn.primitive.name == "gather":
        return stored.takes_whole_matrices(eqn)
    if eqn.primitive.name in REPEATING:
        return eqn.outvars[0].aval.size == eqn.invars[0].aval.size
    return eqn.primitive.name != "reduce_window_max"


def _arithmetic(eqn: Eqn, values: Sequence[Value]) -> list[Any]:
    floats = [value for value in values if value.is_float]
    narrow = _narrow_result(eqn, floats)
    shapes = {jax.typeof(value.array).shape for value in floats}
    # Otherwise round the result only: constants keep their precision, and the gradient of a
    # broadcast is summed in float32.
    direct = len(shapes) == 1 and all(value.dtype == narrow for value in floats)
    results = bind(eqn, [value.array if direct else value.to(F32) for value in values])
    return [Value(y).to(narrow or F32) for y in results]


def _narrow_result(eqn: Eqn, floats: Sequence[Value]) -> DType | None:
    """The widest operand decides, as in PyTorch, except for scalars and a product's bias."""
    name = eqn.primitive.name
    squares = name == "mul" and eqn.invars[0] is eqn.invars[1]
    narrow = {value.dtype for value in floats if value.dtype in NARROW}
    if name not in FOLLOWING or squares or len(narrow) != 1:
        return None
    [dtype] = narrow
    by_origin = {value.origin: jax.typeof(value.array).shape for value in floats}
    if name == "add" and set(by_origin) == {Origin.PRODUCT, Origin.PARAMETER}:
        is_vector = sum(size != 1 for size in by_origin[Origin.PARAMETER]) <= 1  # Not a mask.
        if is_vector:
            return dtype

    def yields(value: Value) -> bool:
        if value.origin is not Origin.SCALAR:
            return False
        if value.constant is None:  # It could be a loss scale, which overflows f16.
            return name in ("mul", "div") and dtype == BF16
        if name in ("max", "min", "clamp"):  # A bound such as 1 - 1e-6 must not round to 1.
            return value.fits(dtype) and float(dtype.type(value.constant)) == value.constant
        return value.fits(dtype)  # A mask's constant must stay finite.

    return dtype if all(value.dtype == dtype or yields(value) for value in floats) else None
