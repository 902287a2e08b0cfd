"""The parameters of a function under `autocast`: their paths, and which are skipped or stored."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxbf16._autocast.rules import Options
from jaxbf16._autocast.values import Facts, Leaf, Stored, Value, alias
from jaxbf16._core.leaves import Predicate, is_array, path_of
from jaxbf16._core.quantized import TILE, check_quantized
from jaxbf16._core.weight_names import is_skipped_by_default
from jaxbf16._layers.weights import Prequantized, check_prequantized, is_quantized, marked
from jaxbf16._ops.dequantize import dequantize


def keyword_of_params(fn: Callable[..., Any], kwargs: dict[str, Any]) -> str | None:
    """Which of `kwargs` holds the parameters, in a call with no positional argument."""
    try:
        first = list(inspect.signature(fn).parameters)[:1]
    except ValueError:  # Some built-in callables have no signature.
        first = []
    return next((name for name in (*first, "params") if name in kwargs), None)


def describe(params: Any, options: Options, skips: Predicate | None) -> tuple[Any, list[Value]]:
    """`params` as the model is to see it, and a value for each of its leaves then."""

    def is_decoded(node: Any) -> bool:
        return bool(options.fp8 or options.rules) and is_quantized(node)

    def is_skipped(path: str, leaf: Any) -> bool:
        if options.fp8 is None:
            return False
        if skips:
            return bool(skips(path, leaf))
        return not is_decoded(leaf) and is_skipped_by_default(path)

    def value_of(path: str, leaf: Any) -> Value:
        if not (is_decoded(leaf) or is_array(leaf)):
            return Value(leaf)
        array, stored = _decode(path, leaf, options) if is_decoded(leaf) else (leaf, None)
        described = Leaf((path,), is_skipped(path, leaf), quantized=is_decoded(leaf))
        return Value(array, stored, Facts(leaf=described))

    leaves, structure = jax.tree.flatten_with_path(params, is_leaf=is_decoded)
    values = [value_of(path_of(keys), leaf) for keys, leaf in leaves]
    return jax.tree.unflatten(structure, [value.array for value in values]), values


def _decode(path: str, w: Stored, options: Options) -> tuple[jax.Array, Stored | None]:
    """The array that the model sees, and its FP8 form. XLA drops the array if nothing reads it."""
    if isinstance(w, Prequantized):
        # Only a gradient may reach the source: after `all_gather`, it holds no numbers.
        w = check_prequantized(f"autocast: {path}", w)
        source, fixed = marked(w)._source, lax.stop_gradient(w)
        return alias(dequantize(fixed._as_is, source.dtype), source), fixed
    q = check_quantized(f"autocast: {path}", lax.stop_gradient(w))
    return dequantize(q, options.dtype), q if q.block == TILE else None
