"""Lets the equal layers of a model share one trace of each pass."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from jaxbf16._runtime.compat import INLINE_WHILE_TRACING, is_being_staged

Static = TypeVar("Static", bound=Hashable)
T = TypeVar("T")


def traced_once(fn: Callable[[Static, Any], T]) -> Callable[[Static, Any], T]:
    """Gives `fn(static, arrays)`, whose equations are copied from an earlier call on such types.

    That is `jit`'s cache, so its key holds the mesh and every setting, `config`'s too. The copies
    get the named scopes of their own call.
    """
    inlined = jax.jit(fn, static_argnums=0, inline=INLINE_WHILE_TRACING)

    @functools.wraps(fn)
    def call(static: Static, arrays: Any) -> T:
        # Outside of a program, `jit` would copy each array that `fn` only hands on. Under a further
        # transformation, it would hide the named scopes by which errors name the layer.
        tracers = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.core.Tracer)]
        is_only_staged = tracers and all(map(is_being_staged, tracers))
        return (inlined if is_only_staged else fn)(static, arrays)

    return call
