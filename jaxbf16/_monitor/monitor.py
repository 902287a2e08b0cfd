"""`monitor`: runs a function, and measures each operand of its FP8 products."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxbf16._core.leaves import is_array, path_of
from jaxbf16._layers.weights import is_quantized
from jaxbf16._monitor.health import Health, health_of
from jaxbf16._monitor.origins import ARGUMENT, Origin
from jaxbf16._monitor.tagged import Tagged, Tags
from jaxbf16._monitor.watcher import Watcher
from jaxbf16._runtime.config import monitoring
from jaxbf16._tracing.functions import trace_on_arrays

T = TypeVar("T")


def monitor(fn: Callable[..., T]) -> Callable[..., tuple[T, Health]]:
    """Gives `fn` with a second result: what quantizing did to each operand of its FP8 products.

    The first result is unchanged. It sees into `jit`, loops, branches, `checkpoint` and
    `shard_map`, and works under them and on a mesh. To watch the backward products, monitor a
    function that takes the gradient.

    Calls that share a weight share its rows, and their counts add up. So it is with microbatches,
    the steps of a recurrence, and all the experts of a `moe` or a `ragged_dot`. What `checkpoint`
    computes again counts once. So does an array that several devices hold, unless it is a loop's
    carry under `check_vma=False`. A branch that is not taken reports zeros.

    Args:
        fn: A pure function with FP8 products in it: this library's layers, `fp8_gemm`, or those of
            `autocast`. Its arrays are traced, and its other arguments and results pass through.

    Returns:
        A function with the arguments of `fn`, which gives the result of `fn` and a `Health`.

    Warns:
        UserWarning: Once, of products that it cannot see: in the condition of a `while`, in a
            primitive that it does not know, or in a function with a custom rule that also reads a
            reference or calls `io_callback`.

    Examples:
        >>> loss = lambda params, x: jaxbf16.matmul(x, params["up"]).sum()
        >>> params, x = {"up": jnp.ones((2, 2))}, jnp.array([[1e6, 1.0]])
        >>> _, health = jaxbf16.monitor(jax.grad(loss))(params, x)
        >>> health.scalars()["up/forward/x/underflow"], health.scalars()["up/wgrad/dy/amax"]
        (0.5, 1.0)
    """
    if not callable(fn):
        raise TypeError(f"monitor: fn must be callable, got {type(fn).__name__}")

    def monitored(*args: Any, **kwargs: Any) -> tuple[T, Health]:
        with monitoring(True):
            call = trace_on_arrays("monitor", fn, args, kwargs)
        results, records = Watcher().run(call.traced, _tagged((args, kwargs)))
        return call.result([result.array for result in results]), health_of(records)

    # A module's attributes are not the wrapper's.
    return functools.wraps(fn, updated=())(monitored)


def _tagged(arguments: Any) -> list[Tagged]:
    """The arrays of `(args, kwargs)`, each with its path within its argument."""
    nodes = jax.tree.leaves_with_path(arguments, is_leaf=is_quantized)
    return [
        Tagged(array, tags=Tags((Origin((ARGUMENT, i), _path(keys)),)))
        for i, (keys, node) in enumerate(nodes)
        for array in filter(is_array, jax.tree.leaves(node))
    ]


def _path(keys: Any) -> str:
    """A leaf's path within its argument. One that is a whole argument has its keyword, if any."""
    args_or_kwargs, argument, *within = keys
    is_keyword = args_or_kwargs.idx == 1
    return path_of([argument] if is_keyword and not within else within)
