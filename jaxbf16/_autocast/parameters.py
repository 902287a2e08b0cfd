"""The parameters of a function under `autocast`: their paths, and which are skipped or stored."""

from typing import Any

import jax
from jax import lax

from jaxbf16._autocast.values import Leaf, Origin, Precision, Value
from jaxbf16._core.leaves import Predicate, is_array, path_of
from jaxbf16._core.quantized import TILE, Quantized, check_quantized
from jaxbf16._core.weight_names import is_skipped_by_default
from jaxbf16._ops.dequantize import dequantize


def describe(params: Any, precision: Precision, skips: Predicate | None) -> tuple[Any, list[Value]]:
    """`params` as the model is to see it, and a value for each of its leaves then."""

    def is_decoded(node: Any) -> bool:
        return precision.fp8 is not None and isinstance(node, Quantized)

    def is_skipped(path: str, leaf: Any) -> bool:
        if precision.fp8 is None:
            return False
        if skips:
            return bool(skips(path, leaf))
        return not is_decoded(leaf) and is_skipped_by_default(path)

    def value_of(path: str, leaf: Any) -> Value:
        if is_decoded(leaf):
            q = check_quantized(f"autocast: {path}", lax.stop_gradient(leaf))
            # The compiler drops the decoded array if only FP8 products use it.
            decoded = dequantize(q, precision.dtype)
            value = Value(decoded, Origin.PARAMETER, stored=q if q.block == TILE else None)
        elif is_array(leaf):
            value = Value.given(leaf, Origin.PARAMETER)
        else:
            return Value(leaf)
        value.leaf = Leaf(path, is_skipped(path, leaf), is_decoded(leaf))
        return value

    leaves, structure = jax.tree.flatten_with_path(params, is_leaf=is_decoded)
    values = [value_of(path_of(keys), leaf) for keys, leaf in leaves]
    return jax.tree.unflatten(structure, [value.array for value in values]), values
