"""Follows values through calls and loops that only hand them on, as Flax's wrappers do."""

from jax.extend.core import Var

from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Jaxpr, Traced


def origin_of(jaxpr: Jaxpr, atom: Atom) -> Atom:
    """The earliest variable of `jaxpr` that was handed on unchanged to become `atom`."""
    for eqn in reversed(jaxpr.eqns):
        if isinstance(atom, Var) and atom in eqn.outvars:
            operand = handed_on(eqn, eqn.outvars.index(atom))
            atom = atom if operand is None else eqn.invars[operand]
    return atom


def handed_on(eqn: Eqn, result: int) -> int | None:
    """The operand of `eqn` that comes out as that result, if one does."""
    name, params = compat.kind_of(eqn), eqn.params
    if name in ("jit", "checkpoint"):
        return _input_of(compat.body_of(eqn), result)
    if name == "shard_map":
        i = _input_of(params["jaxpr"], result)
        return i if i is not None and params["in_specs"][i] == params["out_specs"][result] else None
    if name == "scan":
        i, (start, stop) = _input_of(params["jaxpr"], result), compat.scan_carry_range(eqn)
        is_carry = result < stop - start
        return i if i is not None and (i == start + result if is_carry else i >= stop) else None
    if name == "while":
        i = params["body_nconsts"] + result
        return params["cond_nconsts"] + i if _input_of(params["body_jaxpr"], result) == i else None
    if name == "cond":
        i, *others = (_input_of(branch, result) for branch in params["branches"])
        return i + 1 if i is not None and set(others) <= {i} else None
    return None


def _input_of(traced: Traced, result: int) -> int | None:
    jaxpr = compat.opened(traced)
    source = origin_of(jaxpr, jaxpr.outvars[result])
    return (
        jaxpr.invars.index(source) if isinstance(source, Var) and source in jaxpr.invars else None
    )
