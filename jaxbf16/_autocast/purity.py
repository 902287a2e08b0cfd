"""Finds updates that a function makes to its arguments, which tracing would lose."""

from typing import Any

import jax

from jaxbf16._autocast.forwarding import origin_of
from jaxbf16._core.leaves import is_array, path_of


def by_path(tree: Any) -> dict[str, Any]:
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def unreturned_changes(before: dict[str, Any], arguments: Any, result: Any) -> dict[str, Any]:
    """The arrays that are new in `arguments`, and that `result` does not hold under their names."""
    returned = by_path(result)

    def is_returned(path: str, leaf: Any) -> bool:
        within = path.split(".", 2)[-1]  # Without the place of the argument itself.
        return any(y is leaf and f".{at}".endswith(f".{within}") for at, y in returned.items())

    return {
        path: leaf
        for path, leaf in by_path(arguments).items()
        if isinstance(leaf, jax.Array)
        and leaf is not before.get(path)
        and not is_returned(path, leaf)
    }


def check_nothing_is_lost(jaxpr: Any, arguments: Any, changed: list[str]) -> None:
    """`jaxpr` takes the arrays of `arguments`, and `changed` names its last outputs."""
    inputs = [path for path, leaf in by_path(arguments).items() if is_array(leaf)]
    given = dict(zip(inputs, jaxpr.invars, strict=True))
    for path, atom in zip(changed, jaxpr.outvars[len(jaxpr.outvars) - len(changed) :], strict=True):
        if origin_of(jaxpr, atom) is not given.get(path):
            raise ValueError(
                f"autocast: fn must be pure, but it changed {path.split('.', 2)[-1]} in one of its "
                "arguments, and that update would be lost. Return the module or its state from fn, "
                "and apply it outside, as with nnx.update(model, nnx.state(new))."
            )
