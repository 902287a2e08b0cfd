"""What the rest of a program does with each value, found by walking it backward.

A float32 program does not show where its author insists on float32, for a cast that changes nothing
leaves no trace. So `autocast` goes by what becomes of a product's result.
"""

import enum
import functools
import math
import operator
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxbf16._autocast.makers import Makers
from jaxbf16._core.dtypes import is_narrow
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Jaxpr, Traced
from jaxbf16._tracing import primitives
from jaxbf16._tracing.primitives import is_float

MOST_EXPERTS = 1024  # A choice among more than this is one of tokens.


class Need(enum.Flag):
    """What a value reaches before any product. A cast to 16 bits ends the first two."""

    NONE = 0
    MAGNIFIED = enum.auto()  # An exponential, an angle, a rounding, a threshold or a choice.
    RETURNED_WIDE = enum.auto()
    RETURNED = enum.auto()
    SUMMED = enum.auto()  # With no arithmetic on the way.
    TESTED = enum.auto()  # A ReLU or a comparison with a scalar, with only scalars on the way.
    THRESHOLD = enum.auto()  # Of a row, with only sums and plain arithmetic on the way.
    INTEGER = enum.auto()  # A cast to one or a test against one, with no factor on the way.
    ANGLE = enum.auto()
    SOFTMAX = enum.auto()  # Or a choice of tokens.
    CHOICE = enum.auto()  # Of experts, or of the nearest code.
    SUMMED_CHOICE = enum.auto()  # A sum feeding such a choice, with no square or reshape between.
    GROUPS = enum.auto()  # Such a sum over groups of it, with no reduction or lookup on the way.
    # It is, as a whole, an operand of such a product.
    HEAD = enum.auto()
    ROUTER = enum.auto()
    # Only products have these, from `marks`.
    CANCELLED = enum.auto()  # A sum with the squared norms of its own operands.
    RECURRENT = enum.auto()  # Its own operand in a loop's next step, by linear arithmetic alone.
    CHAINED = enum.auto()  # Like RECURRENT, but its other operand changes at each step too.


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
    """The needs of the results of the user's function."""
    return (Need.RETURNED | Need.RETURNED_WIDE,) * len(compat.opened(traced).outvars)


def in_program(traced: Traced, of_results: Needs) -> dict[Atom, Need]:
    """The need of each variable that has one. Results past `of_results` have none."""
    jaxpr = compat.opened(traced)
    known = _known.setdefault(jaxpr, {})
    if of_results not in known:
        known[of_results] = _walk(jaxpr, of_results)
    return known[of_results]


def in_loop(eqn: Eqn, of_results: Needs) -> Needs:
    """The needs of the results of a loop's body, given that the next step reads the carry."""
    body, start, stop = primitives.loop_of(eqn)
    count = stop - start
    # A stack's last layer is no head, for it shares its program with the others.
    needs = (*(need & PRECISION for need in of_results[:count]), *of_results[count:])
    while True:
        carried = [need & PRECISION for need in _of_inputs(body, needs)[start:stop]]
        wider = (*map(operator.or_, needs, carried), *needs[count:])
        if wider == needs:
            return needs
        needs = wider


def union(needs: Iterable[Need]) -> Need:
    return functools.reduce(operator.or_, needs, Need.NONE)


def role_of(need: Need) -> Need:
    """HEAD or ROUTER if a product whose result has this need is one, or NONE."""
    if need & (Need.CHOICE | Need.GROUPS):
        return Need.ROUTER
    return Need.HEAD if Need.SOFTMAX in need else Need.NONE


def is_vocabulary(size: object) -> bool:
    """Whether so many classes are a vocabulary. An exported program's size can be symbolic."""
    return isinstance(size, int) and size > MOST_EXPERTS


def _walk(jaxpr: Jaxpr, of_results: Needs) -> dict[Atom, Need]:
    """Goes from the last equation to the first, and gives each operand its users' needs."""
    needs: dict[Atom, Need] = {}
    makers = Makers(jaxpr)

    def add(atoms: Sequence[Atom], more: Iterable[Need]) -> None:
        for atom, need in zip(atoms, more, strict=False):
            if need and not isinstance(atom, Literal):
                # Of a mask, it matters only whether it is counted.
                own = need if is_float(atom) else need & Need.SUMMED
                needs[atom] = needs.get(atom, Need.NONE) | own

    add(jaxpr.outvars, of_results)
    for eqn in reversed(jaxpr.eqns):
        name, own = eqn.primitive.name, tuple(needs.get(v, Need.NONE) for v in eqn.outvars)
        if own and Need.SUMMED_CHOICE in own[0] and _makes_groups(eqn):
            own = (own[0] | Need.GROUPS,)
            add(eqn.outvars, own)
        passed = _of_operands(eqn, own)
        if name == "add" and passed[0] & ~Need.MAGNIFIED:
            # What a block adds to the residual stream is no model's result, and holds no logits.
            for branch, stream in ((0, 1), (1, 0)):
                if makers.comes_from(eqn.invars[branch], eqn.invars[stream]):
                    passed[branch] &= Need.MAGNIFIED
        if name in primitives.COMPARISONS:
            passed = _of_compared(eqn, own[0], makers)
        elif name == "sub" and Need.TESTED in own[0]:
            passed = list(map(operator.or_, passed, _of_threshold(eqn)))
        elif name in primitives.CHOICES and _finds_nearest(eqn, makers):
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
        return [Need.NONE, *map(union, zip(*branches, strict=True))]
    if (body := compat.body_of(eqn)) is not None:
        return _of_inputs(body, of_results)
    if name in ("optimization_barrier", "device_put"):
        return list(of_results)
    need = union(of_results)
    if name == "select_n":  # A mask that selects terms is not counted.
        return [Need.NONE] + [need] * (len(eqn.invars) - 1)
    if name == "pow":
        return [_before(eqn, need), _before(eqn, need) | Need.MAGNIFIED]
    if name == "div" and (Need.TESTED | Need.MAGNIFIED) in need:  # It is a relative margin.
        return [_before(eqn, need) | Need.TESTED, _before(eqn, need)]
    if primitives.contracts(eqn):
        return [role_of(need)] * len(eqn.invars)
    is_opaque = name in primitives.KERNELS or primitives.is_ours(eqn)
    return [Need.NONE if is_opaque else _before(eqn, need)] * len(eqn.invars)


def _before(eqn: Eqn, need: Need) -> Need:
    """The need of a first-order operation's operands, given that of its results."""
    name = eqn.primitive.name
    if name == "convert_element_type":
        if not is_float(eqn.invars[0]):
            return need
        if not is_float(eqn.outvars[0]):
            is_integer = jnp.issubdtype(eqn.params["new_dtype"], jnp.integer)
            return Need.MAGNIFIED | Need.INTEGER if is_integer else Need.NONE
        return need & ~PRECISION if is_narrow(eqn.params["new_dtype"]) else need
    # One number for each token, such as its loss, is no expert's score, however it is grouped.
    if name in ("gather", "reduce_sum", "reduce_max"):
        need &= ~Need.GROUPS
    # A sum of squares is a norm, and a group norm's groups are merged again before any sum.
    if name == "reshape" or primitives.squares(eqn):
        need &= ~Need.SUMMED_CHOICE
    if name in primitives.SLICES or name == "gather":
        return need & ~ROLES
    if name in primitives.VIEWS or name in primitives.JOINS or name in primitives.SUMS_ACROSS:
        return need
    if name in ("exp", "exp2") and Need.SUMMED in need:
        need |= Need.SOFTMAX
    # Comparing scores with their largest, or their k-th largest, chooses as `top_k` does.
    is_threshold = Need.THRESHOLD in need and name in ("sort", "reduce_max", "reduce_min")
    need &= ~Need.SUMMED
    if name not in _INDEX_ARITHMETIC:
        need &= ~Need.INTEGER
    if name not in primitives.ARITHMETIC and name not in primitives.SUMS:
        need &= ~Need.THRESHOLD
    if name not in primitives.ARITHMETIC or sum(bool(x.aval.shape) for x in eqn.invars) > 1:
        need &= ~Need.TESTED
    if name == "reduce_sum" and Need.CHOICE in need:
        need |= Need.SUMMED_CHOICE
    if name in primitives.SUMS:
        return need & ~LOGITS | Need.SUMMED
    # Without indices, as for a median, a sort chooses nothing.
    if is_threshold or (name in primitives.CHOICES and (name, len(eqn.invars)) != ("sort", 1)):
        axes = [eqn.params[key] for key in _CHOICE_AXES if key in eqn.params] or [-1]
        return need & ~LOGITS | _of_choice(eqn.invars[0].aval.shape[i] for i in np.ravel(axes))
    if name == "sign" or (name == "max" and any(map(_is_zero, eqn.invars))):
        need |= Need.TESTED
    if name in _ANGLES:
        need |= Need.ANGLE
    return need | Need.MAGNIFIED if name in _MAGNIFYING else need


def _of_choice(sizes: Iterable[int]) -> Need:
    return Need.MAGNIFIED | (Need.SOFTMAX if any(map(is_vocabulary, sizes)) else Need.CHOICE)


def _of_compared(eqn: Eqn, of_result: Need, makers: Makers) -> list[Need]:
    first, second = eqn.invars
    if first is second:  # Rounding keeps a NaN.
        return []
    is_sign, is_counted = _is_zero(first) or _is_zero(second), Need.SUMMED in of_result
    need = Need.NONE if is_sign else Need.MAGNIFIED  # Rounding keeps a sign.
    is_equality = eqn.primitive.name in ("eq", "ne")
    if is_equality and any(_is_whole_numbers(makers.source(x), makers) for x in eqn.invars):
        need |= Need.INTEGER
    # The derivative of a maximum looks for the element that gave it, and counts the ties.
    counts_ties = is_equality and is_counted and makers.is_made_by(second, "reshape")
    if counts_ties or (eqn.primitive.name in ("eq", "gt") and makers.meet_in_extremum(eqn.invars)):
        return [need, need]
    if not (first.aval.shape and second.aval.shape) and (is_sign or not is_equality):
        need |= Need.TESTED
        # Differences of pairs that are not counted may be the input of a ReLU.
        difference = makers.maker(first if first.aval.shape else second)
        if is_counted and difference and difference.primitive.name == "sub":
            need |= _of_pairs(difference)
    return [need | _of_pairs(eqn) | own for own in _of_threshold(eqn)]


def _of_pairs(eqn: Eqn) -> Need:
    """A comparison of each element of a row with all the others ranks them, and so is a choice."""
    first, second = (atom.aval.shape for atom in eqn.invars)
    if first == second or Counter(first) != Counter(second):
        return Need.NONE
    return _of_choice(a for a, b in zip(first, second, strict=True) if a != b)


def _of_threshold(eqn: Eqn) -> list[Need]:
    """Of the operands of a comparison, the one that is the same along a row is its threshold."""
    whole = eqn.outvars[0].aval.shape
    shapes = (atom.aval.shape or (1,) for atom in eqn.invars)
    return [
        Need.THRESHOLD if len(own) == len(whole) and own != whole else Need.NONE for own in shapes
    ]


def _makes_groups(eqn: Eqn) -> bool:
    """Whether a reshape of the last axis, or a weight's two free axes, put few scores in groups."""
    if eqn.primitive.name == "reshape":
        groups = eqn.outvars[0].aval.shape[-2:]
        if eqn.invars[0].aval.shape[-1:] != (math.prod(groups),):
            return False
    elif eqn.primitive.name == "dot_general":
        (_, contracted), (_, batch) = eqn.params["dimension_numbers"]
        shape = eqn.invars[1].aval.shape
        groups = [size for axis, size in enumerate(shape) if axis not in (*contracted, *batch)]
    else:
        return False
    return len(groups) == 2 and 1 not in groups and not is_vocabulary(math.prod(groups))


def _is_whole_numbers(atom: Atom, makers: Makers) -> bool:
    if not atom.aval.ndim:  # It is a bound, as in the derivative of `clip`.
        return False
    return makers.is_made_by(atom, "iota") or jnp.issubdtype(atom.aval.dtype, jnp.integer)


def _finds_nearest(choice: Eqn, makers: Makers) -> bool:
    """Whether it takes the least of distances. However many they are, they are no logits."""
    is_negated = makers.is_made_by(makers.source(choice.invars[0]), "neg")
    return choice.primitive.name in (("argmax", "top_k") if is_negated else ("argmin",))


def _is_zero(atom: Atom) -> bool:
    return isinstance(atom, Literal) and not np.any(atom.val)
