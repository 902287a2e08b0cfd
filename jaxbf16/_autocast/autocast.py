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
    r"""Gives `fn` with its matmuls and convolutions in `dtype` or FP8, in the backward pass too.

    Nothing else runs narrower than it is written. Sums, powers, exponentials and their like run in
    float32, and outputs and loop carries keep their dtypes. Routers and other products that
    rounding would harm keep their operands, and so does any with `precision="highest"`. It reaches
    inside `jit`, loops, branches, `checkpoint`, `shard_map`, `composite` and custom derivatives.
    On a device without bf16 it warns once, and `fn` runs as it is.

    **Weights.** With `fp8`, a matmul or a `lax.ragged_dot` runs in FP8 if one operand is a matrix
    from `fn`'s first argument. That weight may stand on either side. It may be cast, transposed,
    reshaped, sliced, padded, repeated, multiplied by a scalar, gathered from other devices, joined
    with other weights or scanned over. A weight's path is its keys, joined by ".".

    **Weights in FP8.** With `fp8` or `rules`, `fn` sees a `Quantized` leaf of that argument as an
    array in `dtype`, and the default `skip` does not apply to it. A `Prequantized` is seen as the
    array that it was made from, and its gradient flows back. If `fn` needs such a leaf in its own
    class, pass it in another argument. `explain` reports a leaf that is quantized again.

    | Use of such a leaf | The leaf is |
    |---|---|
    | A product, after transposes, casts or a positive constant factor | used as it is |
    | A product, after any choice along leading axes | used as it is |
    | A product of a static slice of a `Quantized` that starts at a block | used as it is |
    | A product after any other move, or inside a custom derivative | quantized again |
    | A product that has a leading axis of the weight as a free axis | quantized again |
    | A product, if the blocks are not 128x128 | quantized again |
    | Anything else | decoded |

    Args:
        fn: A pure function that takes its parameters first. Its arrays are traced, and its other
            arguments and results pass through. Shapes and dtypes are checked as it is written, so
            an op that refuses float32, such as cuDNN's attention, still needs your cast.
        dtype: bfloat16, or float16, which needs your own loss scaling.
        fp8: The recipe for products with a weight. Without one, they run in `dtype`.
        skip: The weights that stay out of FP8: a regular expression that is searched in a leaf's
            path, or a predicate on `(path, leaf)`. It replaces the whole default, which is heads
            and routers (known by their use or their names), embeddings and Flax's caches (by their
            names), and weights with a contracted or a free size under 128 before any sharding.
        rules: Maps regular expressions to a `Recipe` or a dtype. The first that is found in a
            weight's path decides its products, and a weight with none follows `fp8` and `skip`.
            Float32 means both operands and the result, without TF32. In a stack that is scanned,
            whole or sliced, layer i's path ends in `[i]`, and an expression without `\[` also
            matches the bare path. A rule for a layer covers its router too, unless an earlier rule
            names that. Rules change neither calls of this library's layers nor a product that asks
            for the highest precision.

    Returns:
        A function with the arguments, result shapes and result dtypes of `fn`.

    Raises:
        TypeError: If `fn` holds arrays itself, as a module does, and `fp8` or `rules` is given.
        ValueError: When called, if `fn` changes an argument and does not return it.

    Warns:
        UserWarning: Once for each of these. The recipe reaches no product. A product is out of
            reach, as inside `pallas_call` or `ffi_call`. A weight stays out of FP8 because it was
            masked or otherwise altered. A `Prequantized` is kept out of FP8, but has already been
            rounded. A rule decides nothing, or names one of several joined weights.

    Examples:
        >>> jaxbf16.autocast(jnp.dot)(jnp.array([1.001, 0]), jnp.ones(2))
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
