"""`autocast`: runs an unmodified function in mixed precision."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxbf16._autocast import needs
from jaxbf16._autocast.findings import Findings
from jaxbf16._autocast.interpreter import Interpreter
from jaxbf16._autocast.parameters import describe, keyword_of_params
from jaxbf16._autocast.rules import Options, Rules, check_rules
from jaxbf16._autocast.values import Value, as_declared
from jaxbf16._core.checks import check_dtype
from jaxbf16._core.dtypes import NARROW
from jaxbf16._core.leaves import Selector, as_predicate, is_array
from jaxbf16._layers.recipe import Recipe
from jaxbf16._runtime.capabilities import is_supported
from jaxbf16._tracing.functions import trace_on_arrays

Fn = TypeVar("Fn", bound=Callable[..., Any])


def autocast(
    fn: Fn,
    dtype: DTypeLike = jnp.bfloat16,
    *,
    fp8: Recipe | None = None,
    skip: Selector | None = None,
    rules: Rules | None = None,
) -> Fn:
    r"""Gives `fn` with its matmuls and convolutions in `dtype`, in the backward pass too.

    Nothing else runs narrower than it is written, and sums, powers and what saturates run in
    float32. Outputs and loop carries keep their dtypes. A product that is out of reach, or a recipe
    or rule that reaches nothing, warns once. On a device without bf16, `fn` runs as it is.

    Args:
        fn: Takes its parameters first, and is pure, as for `jit`. Its arrays are traced, and
            all its other arguments and results pass through.
        dtype: bfloat16, or float16, which needs loss scaling.
        fp8: With a recipe, a matmul one of whose operands is a leaf of the parameters runs in FP8,
            with that operand as the weight. `fn` then sees a quantized leaf as an array.
        skip: The weights that stay out of FP8: a regular expression that is searched in a leaf's
            path (its keys joined by "."), or a predicate on `(path, leaf)`. The default is heads,
            routers, embeddings, and weights with an axis under 128.
        rules: Maps regular expressions to a `Recipe` or a dtype. The first that is found in a
            weight's path decides its products, and a weight with none follows `fp8` and `skip`.
            In a stack that is scanned, layer i's path ends in `[i]`: `{r"\[0\]$": jnp.bfloat16}`.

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
    skips = as_predicate("autocast: skip", skip)
    options = Options(narrow, fp8, check_rules(rules, narrow), default_skips=skips is None)
    if (fp8 or rules) and any(map(is_array, jax.tree.leaves(fn))):
        raise TypeError(
            f"autocast: with fp8 or rules, the weights must be fn's first argument, but this "
            f"{type(fn).__name__} holds them itself. Pass lambda model, x: model(x)."
        )
    warned: set[str] = set()

    def mixed(*args: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = fn
        if not args and (keyword := keyword_of_params(fn, kwargs)):
            args, call = (kwargs.pop(keyword),), lambda first, /, **k: fn(**{keyword: first}, **k)
        params, parameters = describe(args[0], options, skips) if args else (None, [])
        if any(value.leaf and value.leaf.quantized for value in parameters):
            args = (params, *args[1:])
        if not is_supported(narrow):
            return call(*args, **kwargs)
        interpreter = Interpreter(options)
        result = _interpret(call, (args, kwargs), parameters, interpreter)
        for message in Findings(frozenset(interpreter.found)).warnings(options):
            if message not in warned:
                warned.add(message)
                warnings.warn(f"jaxbf16: autocast: {message}", stacklevel=2)
        return result

    # A module's attributes are not the wrapper's.
    return cast(Fn, functools.wraps(fn, updated=())(mixed))


def _interpret(
    fn: Callable[..., Any], arguments: Any, parameters: list[Value], interpreter: Interpreter
) -> Any:
    """Calls `fn` on `(args, kwargs)`, whose first leaves are those that `parameters` describe."""
    call = trace_on_arrays("autocast", fn, *arguments)
    values = [
        parameters[i] if i < len(parameters) else Value(leaf)
        for i, leaf in enumerate(jax.tree.leaves(arguments))
        if is_array(leaf)
    ]
    results = interpreter.start(call.traced, values, needs.of_outputs(call.traced))
    return call.result(as_declared(results, call.traced.jaxpr.outvars))
