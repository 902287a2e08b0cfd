"""What the rest of a program does with each value, found by walking it backward.

A float32 program does not show where its author insists on float32, for a cast that changes nothing
leaves no trace. So `autocast` goes by what becomes of a product's result.
"""

import enum
import functools
import operator
import weakref
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxbf16._core.dtypes import is_narrow
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Jaxpr, Traced
from jaxbf16._tracing import primitives

MOST_EXPERTS = 1024  # A choice among more than this is one of tokens.


class Need(enum.Flag):
    """What a value reaches before any product. A cast to 16 bits ends the first two."""

    NONE = 0
    MAGNIFIED = enum.auto()  # An exponential, an angle, a rounding, a threshold or a choice.
    RETURNED_WIDE = enum.auto()
    RETURNED = enum.auto()
    SUMMED = enum.auto()  # With no arithmetic on the way.
    COMPARED = enum.auto()  # As the threshold of a row, with no arithmetic on the way.
    INTEGER = enum.auto()  # A cast to one or a test against one, with no factor on the way.
    ANGLE = enum.auto()
    SOFTMAX = enum.auto()  # Or a choice of tokens.
    CHOICE = enum.auto()  # Of experts, or of the nearest code.
    # It is, as a whole, an operand of such a product.
    HEAD = enum.auto()
    ROUTER = enum.auto()


Needs = tuple[Need, ...]

PRECISION = Need.MAGNIFIED | Need.RETURNED_WIDE
LOGITS = Need.SOFTMAX | Need.CHOICE
ROLES = Need.HEAD | Need.ROUTER

_ANGLES = {"sin", "cos", "tan"}
_ROUNDINGS = {"floor", "ceil", "round", "rem"}
_MAGNIFYING = {*primitives.EXPONENTIALS, *_ANGLES, *_ROUNDINGS}
# An index stays one through these. A factor is what a model uses to quantize an activation.
_INDEX_ARITHMETIC = {*_ROUNDINGS, "add", "sub", "neg", "abs", "max", "min", "clamp"}
_CHOICE_AXES = ("axis", "axes", "dimension", "reduction_dimension")

_known: weakref.WeakKeyDictionary[Jaxpr, dict[Needs, dict[Atom, Need]]]
_known = weakref.WeakKeyDictionary()


def of_outputs(traced: Traced) -> Needs:
    """For the function that the user gave."""
    return (Need.RETURNED | Need.RETURNED_WIDE,) * len(compat.opened(traced).outvars)


def in_program(traced: Traced, of_results: Needs) -> dict[Atom, Need]:
    """The need of each variable that has one. Results past `of_results` have none."""
    jaxpr = compat.opened(traced)
    known = _known.setdefault(jaxpr, {})
    if of_results not in known:
        known[of_results] = _walk(jaxpr, of_results)
    return known[of_results]


def in_loop(eqn: Eqn, of_results: Needs) -> Needs:
    """Those of the body's results in a `scan` or a `while`, where the next step reads the carry."""
    body, start, stop = _loop(eqn)
    count = stop - start
    # A stack's last layer is no head, for it shares its program with the others.
    needs = (*(need & PRECISION for need in of_results[:count]), *of_results[count:])
    while True:
        carried = [need & PRECISION for need in _of_inputs(body, needs)[start:stop]]
        wider = (*map(operator.or_, needs, carried), *needs[count:])
        if wider == needs:
            return needs
        needs = wider


def role_of(need: Need) -> Need:
    """HEAD or ROUTER if a product whose result has this need is one, or NONE."""
    if Need.CHOICE in need:
        return Need.ROUTER
    return Need.HEAD if Need.SOFTMAX in need else Need.NONE


def is_many(size: object) -> bool:
    """Whether so many classes are a vocabulary. An exported program's size can be symbolic."""
    return isinstance(size, int) and size > MOST_EXPERTS


def _loop(eqn: Eqn) -> tuple[Traced, int, int]:
    """The body, and where the carry starts and stops among its inputs."""
    if eqn.primitive.name == "scan":
        return eqn.params["jaxpr"], *compat.scan_carry_range(eqn)
    start = eqn.params["body_nconsts"]
    return eqn.params["body_jaxpr"], start, start + len(eqn.outvars)


def _walk(jaxpr: Jaxpr, of_results: Needs) -> dict[Atom, Need]:
    needs: dict[Atom, Need] = {}
    made_at = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.outvars}
    counted: set[Atom] = set()

    def add(atoms: Sequence[Atom], more: Iterable[Need]) -> None:
        for atom, need in zip(atoms, more, strict=False):
            if need and not isinstance(atom, Literal) and _is_float(atom):
                needs[atom] = needs.get(atom, Need.NONE) | need

    add(jaxpr.outvars, of_results)
    for eqn in reversed(jaxpr.eqns):
        passed = _of_operands(eqn, tuple(needs.get(v, Need.NONE) for v in eqn.outvars))
        if eqn.primitive.name == "add" and passed[0] & ~Need.MAGNIFIED:
            # What a block adds to the residual stream is no model's result, and holds no logits.
            for branch, stream in ((0, 1), (1, 0)):
                if _comes_from(eqn.invars[branch], eqn.invars[stream], jaxpr, made_at):
                    passed[branch] &= Need.MAGNIFIED
        if eqn.primitive.name == "convert_element_type":
            if Need.SUMMED in needs.get(eqn.outvars[0], Need.NONE):
                counted.update(primitives.variables(eqn.invars))
        elif eqn.primitive.name in ("eq", "ne"):
            sources = (_source(atom, jaxpr, made_at) for atom in eqn.invars)
            if any(_is_whole_numbers(atom, jaxpr, made_at) for atom in sources):
                passed = [need | Need.INTEGER for need in passed]
            if eqn.outvars[0] in counted:  # The derivative of a maximum counts its ties.
                passed = [need & ~Need.COMPARED for need in passed]
        elif eqn.primitive.name in primitives.CHOICES and _finds_nearest(eqn, jaxpr, made_at):
            passed = [need & ~Need.SOFTMAX | Need.CHOICE for need in passed]
        add(eqn.invars, passed)
    return needs


def _of_inputs(traced: Traced, of_results: Needs) -> list[Need]:
    needs = in_program(traced, of_results)
    return [needs.get(v, Need.NONE) for v in compat.opened(traced).invars]


def _of_operands(eqn: Eqn, of_results: Needs) -> list[Need]:
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        return _of_inputs(params["jaxpr"], in_loop(eqn, of_results))
    if name == "while":
        inside = _of_inputs(params["body_jaxpr"], in_loop(eqn, of_results))
        return [Need.NONE] * params["cond_nconsts"] + inside
    if name == "cond":
        branches = (_of_inputs(branch, of_results) for branch in params["branches"])
        return [Need.NONE, *map(_union, zip(*branches, strict=True))]
    if (body := compat.body_of(eqn)) is not None:
        return _of_inputs(body, of_results)
    if name in ("optimization_barrier", "device_put"):
        return list(of_results)
    need = _union(of_results)
    if name == "pow":
        return [_before(eqn, need), _before(eqn, need) | Need.MAGNIFIED]
    if primitives.contracts(eqn):
        return [role_of(need)] * len(eqn.invars)
    is_opaque = name in primitives.KERNELS or primitives.is_ours(eqn)
    return [Need.NONE if is_opaque else _before(eqn, need)] * len(eqn.invars)


def _before(eqn: Eqn, need: Need) -> Need:
    """The need of a first-order operation's operands, given that of its results."""
    name = eqn.primitive.name
    if name == "convert_element_type":
        if not _is_float(eqn.outvars[0]):
            is_integer = jnp.issubdtype(eqn.params["new_dtype"], jnp.integer)
            return Need.MAGNIFIED | Need.INTEGER if is_integer else Need.NONE
        return need & ~PRECISION if is_narrow(eqn.params["new_dtype"]) else need
    if name in primitives.SLICES or name == "gather":
        return need & ~ROLES
    if name in primitives.VIEWS or name in primitives.JOINS or name in primitives.SUMS_ACROSS:
        return need
    if name in ("exp", "exp2") and Need.SUMMED in need:
        need |= Need.SOFTMAX
    # Comparing scores with their largest, or their k-th largest, chooses as `top_k` does.
    is_threshold = Need.COMPARED in need and name in ("sort", "reduce_max", "reduce_min")
    need &= ~(Need.SUMMED | Need.COMPARED)
    if name not in _INDEX_ARITHMETIC:
        need &= ~Need.INTEGER
    if name in primitives.SUMS:
        return need & ~LOGITS | Need.SUMMED
    if name in primitives.COMPARISONS:
        # Rounding keeps a sign, and a NaN.
        first, second = eqn.invars
        is_sign = any(isinstance(atom, Literal) and not np.any(atom.val) for atom in eqn.invars)
        if is_sign or first is second:
            return Need.NONE
        broadcasts = first.aval.ndim == second.aval.ndim and first.aval.shape != second.aval.shape
        return Need.MAGNIFIED | Need.COMPARED if broadcasts else Need.MAGNIFIED
    # Without indices, as for a median, a sort chooses nothing.
    if is_threshold or (name in primitives.CHOICES and (name, len(eqn.invars)) != ("sort", 1)):
        axes = [eqn.params[key] for key in _CHOICE_AXES if key in eqn.params] or [-1]
        samples = any(is_many(eqn.invars[0].aval.shape[axis]) for axis in np.ravel(axes))
        return need & ~LOGITS | Need.MAGNIFIED | (Need.SOFTMAX if samples else Need.CHOICE)
    if name in _ANGLES:
        need |= Need.ANGLE
    return need | Need.MAGNIFIED if name in _MAGNIFYING else need


def _source(atom: Atom, jaxpr: Jaxpr, made_at: dict[Atom, int]) -> Atom:
    """The array that it is a view of, with all its elements."""
    while _maker(atom, jaxpr, made_at) in primitives.VIEWS - primitives.SLICES:
        atom = jaxpr.eqns[made_at[atom]].invars[0]
    return atom


def _is_whole_numbers(atom: Atom, jaxpr: Jaxpr, made_at: dict[Atom, int]) -> bool:
    if not atom.aval.ndim:  # It is a bound, as in the derivative of `clip`.
        return False
    return _maker(atom, jaxpr, made_at) == "iota" or jnp.issubdtype(atom.aval.dtype, jnp.integer)


def _finds_nearest(choice: Eqn, jaxpr: Jaxpr, made_at: dict[Atom, int]) -> bool:
    """Whether it takes the least of distances. However many they are, they are no logits."""
    scores = _source(choice.invars[0], jaxpr, made_at)
    is_negated = _maker(scores, jaxpr, made_at) == "neg"
    return choice.primitive.name in (("argmax", "top_k") if is_negated else ("argmin",))


def _maker(atom: Atom, jaxpr: Jaxpr, made_at: dict[Atom, int]) -> str:
    is_made = not isinstance(atom, Literal) and atom in made_at
    return jaxpr.eqns[made_at[atom]].primitive.name if is_made else ""


def _comes_from(branch: Atom, stream: Atom, jaxpr: Jaxpr, made_at: dict[Atom, int]) -> bool:
    """Whether `branch` was computed from `stream`, or from an array that it is a view of."""
    stream = _source(stream, jaxpr, made_at)
    if isinstance(branch, Literal) or isinstance(stream, Literal):
        return False
    first, pending, seen = made_at.get(stream, -1), [branch], set()
    while pending:
        at = made_at.get(pending.pop(), -1)
        if at > first and at not in seen:
            seen.add(at)
            operands = primitives.variables(jaxpr.eqns[at].invars)
            if stream in operands:
                return True
            pending += operands
    return False


def _is_float(atom: Atom) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.floating)


def _union(needs: Iterable[Need]) -> Need:
    return functools.reduce(operator.or_, needs, Need.NONE)
