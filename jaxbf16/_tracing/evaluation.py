"""Evaluates a traced program, with a rule of the caller's for some of its equations."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

from jax.extend.core import Literal

from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Traced
from jaxbf16._sharding.specs import MeshAxes
from jaxbf16._tracing import rebinding

T = TypeVar("T")
Read = Callable[[Atom], Any]
Rule = Callable[[int, Eqn, Read], list[Any] | None]

CALLS = {"jit", "closed_call", "checkpoint"}  # These only run their body, on their own operands.


def evaluate(
    traced: Traced, args: Sequence[Any], rule: Rule, outputs: Sequence[Atom] | None = None
) -> list[Any]:
    """The values of `outputs`, which by default are the program's results.

    `rule` takes an equation's number, the equation, and a function that reads a variable. It gives
    the results, or None to leave the equation as it is.
    """
    jaxpr, consts = compat.opened(traced), getattr(traced, "consts", ())
    scope = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else scope[atom]

    for number, eqn in enumerate(jaxpr.eqns):
        with rebinding.in_place_of(eqn):
            if (results := rule(number, eqn, read)) is None:
                results = rebinding.bind(eqn, list(map(read, eqn.invars)))
        scope.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars if outputs is None else outputs))


def call_like(
    eqn: Eqn, body: Callable[[list[Any]], tuple[list[Any], T]], operands: list[Any]
) -> tuple[list[Any], T]:
    """One of the `CALLS`, but of `body`. That gives a pytree of its own beside the results."""
    if compat.kind_of(eqn) == "checkpoint":
        return compat.rebind_checkpoint(eqn, body, operands)
    if compat.kind_of(eqn) != "jit":
        return body(operands)
    results, more = body(list(map(rebinding.placed, operands, eqn.params["in_shardings"])))
    return list(map(rebinding.placed, results, eqn.params["out_shardings"])), more


def manual_axes(eqn: Eqn, varying: Collection[Hashable] | None = None) -> MeshAxes:
    """The manual axes of a `shard_map`. With `varying`, only those along which a value may vary."""
    params = eqn.params
    axes = [axis for axis in params["mesh"].axis_names if axis in params["newly_manual_axes"]]
    return tuple(a for a in axes if varying is None or a in varying or not params["check_vma"])
