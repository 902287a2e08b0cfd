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
from jaxbf16._amp.values import NARROW, Origin, Value, as_declared
from jaxbf16._ops.checks import BF16, DType, check_dtype
from jaxbf16._runtime.capabilities import default_device, why_no_bf16
from jaxbf16._runtime.warn import warn_once

Fn = TypeVar("Fn", bound=Callable[..., Any])


def autocast(fn: Fn, dtype: DTypeLike = jnp.bfloat16) -> Fn:
    """Gives `fn` with its matmuls and convolutions in `dtype`, in the backward pass too.

    Sums, powers, exp and log run in float32. Outputs and loop carries keep their dtypes. On a
    device without bf16 this warns once, and `fn` runs as it is.

    Args:
        fn: Takes its parameters first, and is pure, as for `jit`. Its arrays are traced, and
            all its other arguments and results pass through.
        dtype: bfloat16, or float16, which needs loss scaling.

    >>> autocast(jnp.dot)(jnp.array([1.001, 0]), jnp.ones(2))
    Array(1., dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"autocast: fn must be callable, got {type(fn).__name__}")
    narrow = check_dtype("autocast: dtype", dtype, NARROW)

    def mixed(*args: Any, **kwargs: Any) -> Any:
        if not is_supported(narrow):
            return fn(*args, **kwargs)
        structure: Any
        leaves, structure = jax.tree.flatten((args, kwargs))
        parameters = len(jax.tree.leaves(args[:1]))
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
            Value.given(array, Origin.PARAMETER if i < parameters else Origin.OTHER)
            for i, array in arrays.items()
        ]
        results = iter(as_declared(Interpreter(narrow).run(traced, values), traced.jaxpr.outvars))
        outputs, output_structure = returned
        return output_structure.unflatten(
            jnp.asarray(next(results)) if is_array(y) else y for y in outputs
        )

    # A module's attributes are not the wrapper's.
    return cast(Fn, functools.wraps(fn, updated=())(mixed))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and (
        not isinstance(leaf.dtype, np.dtype) or leaf.dtype.kind not in "OSU"
    )


def is_supported(dtype: DType) -> bool:
    if dtype == BF16 and (why := why_no_bf16(default_device())):
        warn_once(f"autocast and cast_params stay in float32, because {why}.")
        return False
    return True
