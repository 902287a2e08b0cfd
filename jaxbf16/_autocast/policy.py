"""The dtype in which `autocast` runs each first-order primitive that is no product.

None runs narrower than the program declares. So a 16-bit array in a float32 program is always a
product's result, or holds only elements of such results, and constants that 16 bits hold exactly.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxbf16._autocast import labels, stored
from jaxbf16._autocast.values import Facts, Leaf, Value, as_declared
from jaxbf16._core.dtypes import F32, FLOATS, NARROW, DType
from jaxbf16._distributed.collectives import all_gather, psum, psum_scatter
from jaxbf16._runtime.compat import Atom, Eqn
from jaxbf16._sharding.linear_maps import vary
from jaxbf16._tracing import primitives
from jaxbf16._tracing.numbering import Numbering
from jaxbf16._tracing.rebinding import bind

REPEATING = {"broadcast_in_dim", "tile", "gather"}
COLLECTIVES = {"psum", "psum_invariant", "reduce_scatter", "all_gather"}
# These and their gradients send elements to other devices, and add none up.
EXCHANGES = {"all_to_all", "ragged_all_to_all", "ppermute", "all_gather_invariant"}
# Each result holds the numbers of one operand.
HANDING_ON = {"device_put", "optimization_barrier"}
COMPUTING = primitives.WIDENING | primitives.ARITHMETIC | primitives.JOINS | primitives.SUMS_ACROSS
SCALING = {"add", "sub", "mul", "div", "neg"}


def apply(eqn: Eqn, values: Sequence[Value]) -> list[Value]:
    name = eqn.primitive.name
    if name == "convert_element_type":
        return [_convert(eqn, values[0])]
    if name == "gather" and labels.picks_one_class(eqn):
        return [Value(labels.pick(eqn, values[0].to(F32), values[1].array))]
    if name in primitives.MOVES or name in ("gather", "reduce_window_max"):
        return _move(eqn, values)
    if name == "pvary" and len(values) == 1:
        return [values[0].recast(vary(values[0].array, eqn.params["axes"]))]

    results = _compute(eqn, values)
    # Weights that are gathered, placed, padded or joined are still weights.
    if name == "all_gather":
        return [values[0].holding(results[0])]
    if name in HANDING_ON:
        return list(map(Value.recast, values, results))
    if name in ("stack", "concatenate", "pad"):
        parts = [value.leaf for value in values if not value.is_scalar]
        if (leaves := [leaf for leaf in parts if leaf]) and len(leaves) == len(parts):
            return [Value(results[0]).with_leaf(Leaf.joined(leaves))]
    if name in primitives.CHEAP and values and name not in primitives.SUMS:
        return [_following(eqn, values, result) for result in results]
    return list(map(Value, results))


def _compute(eqn: Eqn, values: Sequence[Value]) -> list[Any]:
    name = eqn.primitive.name
    if name in COLLECTIVES and (moved := _collective(eqn, values)) is not None:
        return moved
    if name in HANDING_ON:
        return bind(eqn, list(map(_at_most_declared, values, eqn.invars)))
    if name in EXCHANGES and (dtype := _narrow_dtype_of(values, eqn)) is not None:
        return bind(eqn, [value.to(dtype) for value in values])
    if name in primitives.CHOICES:  # Rounding the scores to their declared dtype would make ties.
        return bind(
            eqn, [_at_least_declared(*pair) for pair in zip(values, eqn.invars, strict=True)]
        )
    if name == "scatter-add" and _computes_in_floats(eqn):
        options = {k: v for k, v in eqn.params.items() if not k.startswith("update_")}
        return [lax.scatter_add(*(value.to(F32) for value in values), **options)]
    if name in COMPUTING and _computes_in_floats(eqn):
        return _arithmetic(eqn, values)
    return bind(eqn, as_declared(values, eqn.invars))


def _at_least_declared(value: Value, atom: Any) -> Any:
    return value.array if value.dtype == atom.aval.dtype else value.to(F32)


def _at_most_declared(value: Value, atom: Any) -> Any:
    return value.to(atom.aval.dtype) if value.dtype == F32 else value.array


def _narrow_dtype_of(values: Sequence[Value], eqn: Eqn) -> DType | None:
    """The 16-bit dtype that holds every element of a float32 result, if they are these values'."""
    floats = [value for value in values if value.is_float]
    dtype = next((value.dtype for value in floats if value.dtype in NARROW), None)
    if dtype is None or eqn.outvars[0].aval.dtype != F32:
        return None
    others = [value.facts.constant for value in floats if value.dtype != dtype]
    return dtype if all(c is not None and _rounded(c, dtype) == c for c in others) else None


def _rounded(constant: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):  # A mask's constant may become infinite, as it does in JAX.
        return float(np.dtype(dtype).type(constant))


def _computes_in_floats(eqn: Eqn) -> bool:
    return eqn.outvars[0].aval.dtype in FLOATS and eqn.params.get("out_dtype") is None


def _collective(eqn: Eqn, values: Sequence[Value]) -> list[Any] | None:
    """Runs `eqn` as our collective, which adds in float32. None for groups and `vmap`'s axes."""
    params = eqn.params
    axes: Any = params.get("axes", params.get("axis_name"))
    if params.get("axis_index_groups") or any(isinstance(axis, int) for axis in axes):
        return None
    if eqn.primitive.name == "reduce_scatter":
        options = {key: params[key] for key in ("scatter_dimension", "tiled")}
        return [psum_scatter(values[0].array, axes, **options)]
    if eqn.primitive.name != "all_gather":
        return [psum(value.array, axes) for value in values]
    axis, tiled = params["all_gather_dimension"], params["tiled"]
    return [all_gather(values[0].array, axes, axis=axis, tiled=tiled)]


def _convert(eqn: Eqn, value: Value) -> Value:
    """The program's own casts are kept, except one that changes only a weak type."""
    old, new = eqn.invars[0].aval.dtype, eqn.params["new_dtype"]
    dtype = value.dtype if new == old else new
    [array] = bind(eqn, [value.to(F32) if dtype == F32 else value.array], new_dtype=dtype)
    if dtype not in FLOATS:
        return Value(array, facts=value.facts._replace(constant=None, cast_from=None))
    constant = value.facts.constant and _rounded(value.facts.constant, dtype)
    widens = old == np.dtype(bool) or (old in NARROW and new == F32)
    cast_from = value.facts.cast_from if new == old else old if widens else None
    facts = value.facts._replace(constant=constant, cast_from=cast_from)
    return Value(array, value.stored, facts, value.uncast_for(dtype))


def _move(eqn: Eqn, values: Sequence[Value]) -> list[Value]:
    moved, indices = values[0], [value.array for value in values[1:]]
    # The gradient of a repetition is a sum.
    repeats = moved.is_float and eqn.primitive.name in REPEATING
    results = bind(eqn, [moved.to(F32) if repeats else moved.array, *indices])
    arrays = [Value(y).to(moved.dtype) for y in results]
    if moved.is_scalar and eqn.primitive.name in primitives.MOVES:
        return [Value(y, facts=Facts(True, moved.facts.constant)) for y in arrays]
    if moved.leaf and (copies := _copies(eqn)) and _is_matrix(eqn.invars[0]):
        leaf = moved.leaf._replace(copies=moved.leaf.copies + copies)
        return [moved.holding(arrays[0]).with_leaf(leaf)]
    if not (moved.leaf and _is_view(eqn)):
        return [Value(y, facts=Facts(cast_from=moved.facts.cast_from)) for y in arrays]
    in_fp8 = (moved.stored and stored.moved(eqn, moved.stored, indices)) or [None] * len(arrays)
    # A squeeze or an unstack drops the axis that was numbered.
    drops_axis = eqn.outvars[0].aval.ndim < eqn.invars[0].aval.ndim
    numbering = Numbering() if drops_axis else moved.leaf.numbering
    return [
        moved.holding(*own).changing_leaf(numbering=numbering.after(eqn, i) or numbering)
        for i, own in enumerate(zip(arrays, in_fp8, strict=True))
    ]


def _copies(eqn: Eqn) -> tuple[int, ...]:
    """How many times it repeats its operand, for each axis along which it does."""
    if eqn.primitive.name == "tile":
        return tuple(count for count in eqn.params["reps"] if count != 1)
    if eqn.primitive.name != "broadcast_in_dim":
        return ()
    old = dict(zip(eqn.params["broadcast_dimensions"], eqn.invars[0].aval.shape, strict=True))
    return tuple(n for axis, n in enumerate(eqn.outvars[0].aval.shape) if n != old.get(axis, 1))


def _is_view(eqn: Eqn) -> bool:
    """Whether a weight stays one: looked-up rows and the copies of a vector are activations."""
    if eqn.primitive.name == "gather":
        return stored.takes_whole_matrices(eqn)
    if eqn.primitive.name in REPEATING:
        return eqn.outvars[0].aval.size == eqn.invars[0].aval.size
    return eqn.primitive.name != "reduce_window_max"


def _arithmetic(eqn: Eqn, values: Sequence[Value]) -> list[Any]:
    floats = [value for value in values if value.is_float]
    dtype = _result_dtype(eqn, floats)
    joins = eqn.primitive.name in primitives.JOINS
    broadcasts = not joins and len({jax.typeof(value.array).shape for value in floats}) > 1
    # Otherwise round the result only, so that the gradient of a broadcast is summed in float32.
    direct = not broadcasts and all(value.dtype == dtype for value in floats)
    results = bind(eqn, [value.array if direct else value.to(F32) for value in values])
    return [Value(y).to(dtype) for y in results]


def _result_dtype(eqn: Eqn, floats: Sequence[Value]) -> Any:
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    if name in primitives.JOINS and len({value.dtype for value in floats}) == 1:
        return floats[0].dtype  # Nothing is rounded.
    if name in primitives.JOINS and (exact := _narrow_dtype_of(floats, eqn)) is not None:
        return exact
    if primitives.squares(eqn) or name in primitives.WIDENING or name in primitives.SUMS_ACROSS:
        return F32
    # A 16-bit program goes on in float32 from where it was widened, unless that was a scalar.
    deciding = [value for value in floats if not value.is_scalar or out.shape == ()]
    narrow = out.dtype in NARROW and all(value.dtype == out.dtype for value in deciding)
    return out.dtype if narrow else F32


def _following(eqn: Eqn, values: Sequence[Value], result: Any) -> Value:
    """The result of an elementwise operation, with what it inherits from a scalar or a weight."""
    name, shape = eqn.primitive.name, eqn.outvars[0].aval.shape
    arrays = [value for value in values if not value.is_scalar]
    if not arrays:
        return Value(result, facts=Facts(uniform=name not in primitives.JOINS))
    scales = name in SCALING and len(arrays) == 1 and not (name == "div" and arrays[0] is values[1])
    weights = (v for v in arrays if (v.leaf if scales else v.unrepeated))
    weight = next((v for v in weights if jax.typeof(v.array).shape == shape), None)
    if weight is None or eqn.outvars[0].aval.dtype not in FLOATS:
        return Value(result)
    facts = weight.facts._replace(cast_from=None)
    if not scales:
        return Value(result, facts=facts).changing_leaf(altered=True)
    constant = next((value.facts.constant for value in values if value is not weight), None)
    if weight.stored and constant and name in ("mul", "div"):
        factor = constant if name == "mul" else 1 / constant
        return Value(result, stored.scaled(weight.stored, factor), facts)
    return Value(result, facts=facts)


def traced_to_weights(eqn: Eqn, values: Sequence[Value], results: list[Value]) -> list[Value]:
    """Marks what an operation with no rule makes of a weight, so that none leaves FP8 unseen."""
    weights = {
        atom.aval.shape: leaf._replace(altered=True)
        for atom, value in zip(eqn.invars, values, strict=True)
        # One that is altered already may be an activation, to which a position was added.
        if (leaf := value.unrepeated) and not leaf.altered and value.is_float and _is_matrix(atom)
    }
    if not weights or _multiplies_matrices(eqn):
        return results
    return [
        y.with_leaf(weights.get(atom.aval.shape)) if y.is_float and not y.leaf else y
        for atom, y in zip(eqn.outvars, results, strict=True)
    ]


def _is_matrix(atom: Atom) -> bool:
    return sum(size != 1 for size in atom.aval.shape) > 1


def _multiplies_matrices(eqn: Eqn) -> bool:
    is_opaque = eqn.primitive.name in primitives.KERNELS or primitives.is_ours(eqn)
    return is_opaque or primitives.contracts(eqn) or primitives.holds_product(eqn)
