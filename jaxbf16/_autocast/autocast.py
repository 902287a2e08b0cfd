"""`autocast`: runs an unmodified function in mixed precision."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxbf16._autocast import purity
from jaxbf16._autocast.interpreter import Interpreter
from jaxbf16._autocast.parameters import describe
from jaxbf16._autocast.values import Precision, Value, as_declared
from jaxbf16._core.checks import check_dtype
from jaxbf16._core.dtypes import NARROW
from jaxbf16._core.leaves import Selector, as_predicate, is_array
from jaxbf16._layers.recipe import Recipe
from jaxbf16._runtime.capabilities import is_supported

Fn = TypeVar("Fn", bound=Callable[..., Any])

_ARRAY = object()  # Stands for a result, whose tracer must not outlive the trace.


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

    Returns:
        A function with the arguments, result shapes and result dtypes of `fn`.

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
    precision, skips = Precision(narrow, fp8), as_predicate("autocast: skip", skip)

    def mixed(*args: Any, **kwargs: Any) -> Any:
        params, parameters = describe(args[0], precision, skips) if args else (None, [])
        if any(value.leaf and value.leaf.quantized for value in parameters):
            args = (params, *args[1:])
        if not is_supported(narrow):
            return fn(*args, **kwargs)
        return _interpret(fn, (args, kwargs), parameters, precision)

    # A module's attributes are not the wrapper's.
    return cast(Fn, functools.wraps(fn, updated=())(mixed))


def _interpret(
    fn: Callable[..., Any], arguments: Any, parameters: list[Value], precision: Precision
) -> Any:
    """Calls `fn` on `(args, kwargs)`, whose first leaves are those that `parameters` describe."""
    structure: Any
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if is_array(leaf)}
    returned: list[Any] = []
    changed: list[str] = []

    def on_arrays(traced: dict[int, Any]) -> list[Any]:
        own = structure.unflatten(traced.get(i, leaf) for i, leaf in enumerate(leaves))
        before = purity.by_path(own)
        result = fn(*own[0], **own[1])
        changes = purity.unreturned_changes(before, own, result)
        outputs, output_structure = jax.tree.flatten(result)
        returned[:] = [_ARRAY if is_array(y) else y for y in outputs], output_structure
        changed[:] = changes
        return [*filter(is_array, outputs), *changes.values()]

    traced = jax.make_jaxpr(on_arrays)(arrays)
    if changed:
        purity.check_nothing_is_lost(traced.jaxpr, arguments, changed)
    values = [parameters[i] if i < len(parameters) else Value.given(x) for i, x in arrays.items()]
    results = iter(as_declared(Interpreter(precision).run(traced, values), traced.jaxpr.outvars))
    outputs, output_structure = returned
    return output_structure.unflatten(
        jnp.asarray(next(results)) if y is _ARRAY else y for y in outputs
    )
