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

    It sees into `jit`, loops, branches and `shard_map`, and works under them. To watch the backward
    products, monitor a function that takes the gradient.

    Args:
        fn: A pure function with our products in it, by themselves or under `autocast`. Its arrays
            are traced, and all its other arguments and results pass through.

    Returns:
        A function with the arguments of `fn`, which gives the result of `fn` and a `Health`.

    >>> loss = lambda params, x: jaxbf16.matmul(x, params["up"]).sum()
    >>> _, health = monitor(jax.grad(loss))({"up": jnp.ones((2, 2))}, jnp.array([[1e6, 1.0]]))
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
