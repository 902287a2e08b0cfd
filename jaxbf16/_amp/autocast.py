"""`autocast`: runs an unmodified function in mixed precision."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxbf16._amp import purity
from jaxbf16._amp.interpreter import Interpreter
from jaxbf16._amp.selectors import Predicate, Selector, as_predicate
from jaxbf16._amp.skip import is_skipped_by_default
from jaxbf16._amp.values import NARROW, Leaf, Origin, Precision, Value, as_declared
from jaxbf16._linear.recipe import Recipe
from jaxbf16._ops.checks import BF16, DType, check_dtype
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.quantized import TILE, Quantized, check_quantized
from jaxbf16._runtime.capabilities import default_device, why_no_bf16
from jaxbf16._runtime.warn import warn_once

Fn = TypeVar("Fn", bound=Callable[..., Any])


def autocast(
    fn: Fn,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    fp8: Recipe | None = None,
    skip: Selector | None = None,
) -> Fn:
    """Gives `fn` with its matmuls and convolutions in `dtype`, in the backward pass too.

    Sums, powers, exp and log run in float32. Outputs and loop carries keep their dtypes. On a
    device without bf16 this warns once, and `fn` runs as it is.

    Args:
        fn: Takes its parameters first, and is pure, as for `jit`. Its arrays are traced, and
            all its other arguments and results pass through.
        dtype: bfloat16, or float16, which needs loss scaling.
        fp8: With a recipe, a matmul one of whose operands is a leaf of the parameters runs in FP8,
            with that operand as the weight. `fn` then sees a `Quantized` leaf as an array.
        skip: The weights that stay in `dtype`: a regular expression that is searched in a leaf's
            path (its keys joined by "."), or a predicate on `(path, leaf)`. The default goes by
            the usual names of embeddings, output heads and routers.

    >>> autocast(jnp.dot)(jnp.array([1.001, 0]), jnp.ones(2))
    Array(1., dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"autocast: fn must be callable, got {type(fn).__name__}")
    narrow = check_dtype("autocast: dtype", dtype, NARROW)
    if fp8 is not None and not isinstance(fp8, Recipe):
        raise TypeError(f"autocast: fp8 must be a Recipe or None, got {fp8!r}")
    if fp8 is not None and any(map(is_array, jax.tree.leaves(fn))):
        raise TypeError(
            f"autocast: with fp8, the weights must be fn's first argument, but this "
            f"{type(fn).__name__} holds them itself. Pass lambda model, x: model(x)."
        )
    skips = as_predicate("autocast: skip", skip)

    def mixed(*args: Any, **kwargs: Any) -> Any:
        params, parameters = _described(args[:1], Precision(narrow, fp8), skips)
        if any(value.leaf and value.leaf.quantized for value in parameters):
            args = (*params, *args[1:])
        if not is_supported(narrow):
            return fn(*args, **kwargs)
        structure: Any
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)}
        returned: list[Any] = []
        changed: dict[str, Any] = {}

        def on_arrays(traced: dict[int, Any]) -> list[Any]:
            arguments = structure.unflatten(traced.get(i, leaf) for i, leaf in enumerate(leaves))
            before = purity.by_path(arguments)
            result = fn(*arguments[0], **arguments[1])
            returned[:] = jax.tree.flatten(result)
            changed.update(purity.unreturned_changes(before, arguments, result))
            return [*filter(is_array, returned[0]), *changed.values()]

        traced = jax.make_jaxpr(on_arrays)(arrays)
        if changed:
            paths = [
                path for path, leaf in purity.by_path((args, kwargs)).items() if is_array(leaf)
            ]
            purity.check_nothing_is_lost(traced.jaxpr, paths, list(changed))
        values = [
            parameters[i] if i < len(parameters) else Value.given(array)
            for i, array in arrays.items()
        ]
        results = iter(
            as_declared(
                Interpreter(Precision(narrow, fp8)).run(traced, values), traced.jaxpr.outvars
            )
        )
        outputs, output_structure = returned
        return output_structure.unflatten(
            jnp.asarray(next(results)) if is_array(y) else y for y in outputs
        )

    # A module's attributes are not the wrapper's.
    return cast(Fn, functools.wraps(fn, updated=())(mixed))


def _described(
    params: Any, precision: Precision, skips: Predicate | None
) -> tuple[Any, list[Value]]:
    """`(params,)` as the model is to see it, and a value for each leaf."""

    def is_decoded(node: Any) -> bool:
        return precision.fp8 is not None and isinstance(node, Quantized)

    def describe(keys: Any, leaf: Any) -> Value:
        path, quantized = (
            jax.tree_util.keystr(keys[1:], simple=True, separator="."),
            is_decoded(leaf),
        )
        if not (quantized or is_array(leaf)):
            return Value(leaf)
        stored = (
            check_quantized(f"autocast: {path}", jax.lax.stop_gradient(leaf)) if quantized else None
        )
        # The compiler drops the decoded array if only FP8 products use it.
        value = Value.given(
            dequantize(stored, precision.dtype) if stored else leaf, Origin.PARAMETER
        )
        by_default = not quantized and (is_skipped_by_default(path) or _is_cache(path))
        skipped = precision.fp8 is not None and (skips(path, leaf) if skips else by_default)
        value.leaf = Leaf(path, bool(skipped), quantized)
        value.stored = stored if stored and stored.block == TILE else None
        return value

    leaves, structure = jax.tree.flatten_with_path(params, is_leaf=is_decoded)
    values = [describe(*pair) for pair in leaves]
    return jax.tree.unflatten(structure, [value.array for value in values]), values


def _is_cache(path: str) -> bool:
    """Flax keeps attention's keys and values among a model's variables."""
    return any(key in ("cache", "cached_key", "cached_value") for key in path.split("."))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and (
        not isinstance(leaf.dtype, np.dtype) or leaf.dtype.kind not in "OSU"
    )


def is_supported(dtype: DType) -> bool:
    if dtype == BF16 and (why := why_no_bf16(default_device())):
        warn_once(f"autocast and cast_params stay in float32, because {why}.")
        return False
    return True
