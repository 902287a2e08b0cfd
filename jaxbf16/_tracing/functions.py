"""Traces a user's function on its arrays alone, and finds the updates that tracing would lose."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbf16._core.leaves import is_array, path_of
from jaxbf16._runtime.compat import Traced
from jaxbf16._tracing.forwarding import origin_of

_ARRAY = object()  # Stands for a result, whose tracer must not outlive the trace.


class TracedCall(NamedTuple):
    """`traced` takes the arrays among the arguments, and gives first those among the results."""

    traced: Traced
    outputs: list[Any]
    structure: Any

    def result(self, arrays: Sequence[Any]) -> Any:
        """What the function returns, given the results of `traced`."""
        remaining = iter(arrays)
        leaves = (jnp.asarray(next(remaining)) if y is _ARRAY else y for y in self.outputs)
        return self.structure.unflatten(leaves)


def trace_on_arrays(op: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> TracedCall:
    """Traces `fn`. If that changes an argument and does not return it, the error names `op`."""
    structure: Any
    leaves, structure = jax.tree.flatten((args, kwargs))
    returned: list[Any] = []
    changed: list[str] = []

    def on_arrays(traced: dict[int, Any]) -> list[Any]:
        own = structure.unflatten(traced.get(i, leaf) for i, leaf in enumerate(leaves))
        before = _by_path(own)
        result = fn(*own[0], **own[1])
        changes = _unreturned_changes(before, own, result)
        outputs, output_structure = jax.tree.flatten(result)
        returned[:] = [_ARRAY if is_array(y) else y for y in outputs], output_structure
        changed[:] = changes
        return [*filter(is_array, outputs), *changes.values()]

    traced = jax.make_jaxpr(on_arrays)({i: x for i, x in enumerate(leaves) if is_array(x)})
    if changed:
        _check_nothing_is_lost(op, traced.jaxpr, (args, kwargs), changed)
    return TracedCall(traced, *returned)


def _by_path(tree: Any) -> dict[str, Any]:
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def _unreturned_changes(before: dict[str, Any], arguments: Any, result: Any) -> dict[str, Any]:
    """The arrays that are new in `arguments`, and that `result` does not hold under their names."""
    returned = _by_path(result)

    def is_returned(path: str, leaf: Any) -> bool:
        within = path.split(".", 2)[-1]  # Without the place of the argument itself.
        return any(y is leaf and f".{at}".endswith(f".{within}") for at, y in returned.items())

    return {
        path: leaf
        for path, leaf in _by_path(arguments).items()
        if isinstance(leaf, jax.Array)
        and leaf is not before.get(path)
        and not is_returned(path, leaf)
    }


def _check_nothing_is_lost(op: str, jaxpr: Any, arguments: Any, changed: list[str]) -> None:
    """`jaxpr` takes the arrays of `arguments`, and `changed` names its last outputs."""
    inputs = [path for path, leaf in _by_path(arguments).items() if is_array(leaf)]
    given = dict(zip(inputs, jaxpr.invars, strict=True))
    for path, atom in zip(changed, jaxpr.outvars[len(jaxpr.outvars) - len(changed) :], strict=True):
        if origin_of(jaxpr, atom) is not given.get(path):
            raise ValueError(
                f"{op}: fn must be pure, but it changed {path.split('.', 2)[-1]} in one of its "
                "arguments, and that update would be lost. Return the module or its state from fn, "
                "and apply it outside, as with nnx.update(model, nnx.state(new))."
            )
