"""Decides the precision of each matmul and convolution, and gives the reason for `explain`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxbf16._autocast import fp8, needs
from jaxbf16._autocast.findings import Finding, Kind
from jaxbf16._autocast.needs import Need
from jaxbf16._autocast.notes import Note
from jaxbf16._autocast.rules import Options, Rule
from jaxbf16._autocast.values import Leaf, Value
from jaxbf16._core.dtypes import F32, FLOATS, NARROW, DType
from jaxbf16._core.quantized import BLOCK
from jaxbf16._core.weight_names import may_be_router
from jaxbf16._layers.recipe import Recipe
from jaxbf16._layers.weights import Prequantized
from jaxbf16._runtime.compat import Eqn

ALTERED = "arithmetic was done on the weight"


class Choice(NamedTuple):
    """How a product runs.

    Attributes:
        dtype: That of its operands, or of the activation before it is quantized.
        remark: Why it is not in FP8.
        exact: Whether float32 operands are kept from the device's TF32 too.
    """

    dtype: DType
    recipe: Recipe | None = None
    remark: str = ""
    exact: bool = False


class Decision(NamedTuple):
    """All that is settled about a product.

    Attributes:
        choice: None if it runs as it is written.
        side: Which operand is the weight.
    """

    choice: Choice | None
    side: int | None
    out_dtype: DType
    note: Note


def decide(
    eqn: Eqn, values: Sequence[Value], need: Need, options: Options, found: set[Finding]
) -> Decision:
    """Follows the weight's rule, or else the defaults. It adds what it met to `found`."""
    side = fp8.weight_side(eqn, values)
    leaf = None if side is None else values[side].leaf
    rule = leaf and _rule_for(leaf, options, found)
    note = note_on(leaf, options)
    if why := why_left_alone(eqn):
        found.add(Finding(Kind.NOT_FP8, why))
        return Decision(None, side, eqn.outvars[0].aval.dtype, note._replace(remark=why))

    choice = _by_rule(eqn, rule) if rule else _by_default(eqn, values, side, need, options)
    out_dtype = F32 if _has_wide_result(eqn, values, need, choice) else choice.dtype
    found.add(Finding(Kind.FP8) if choice.recipe else Finding(Kind.NOT_FP8, choice.remark))
    if choice.remark == ALTERED:
        text = (
            f"{note.path or 'a weight'} stays out of FP8, because {ALTERED}. Give it a rule, with "
            "a Recipe or a dtype, or pass the result to jaxbf16.matmul."
        )
        found.add(Finding(Kind.WARNING, text))
    if side is not None and isinstance(values[side].stored, Prequantized) and not choice.recipe:
        text = (
            f"{note.path or 'a weight'} is kept out of FP8 ({choice.remark}), but it is a "
            "Prequantized, and so still has FP8's error. Pass that weight as an array."
        )
        found.add(Finding(Kind.WARNING, text))
    return Decision(choice, side, out_dtype, note._replace(remark=choice.remark))


def note_on(leaf: Leaf | None, options: Options) -> Note:
    """Names the weight, with its layers of a scan if a rule tells those apart."""
    if leaf is None:
        return Note("")
    runs = leaf.layers if any(rule.reads_layers for rule in options.rules) else ()
    return Note(leaf.path, "".join(map(_as_index, runs)))


def _as_index(layers: range) -> str:
    run = layers if layers.step > 0 else layers[::-1]
    if len(run) < 2:
        return f"[{run.start}]"
    return f"[{run[0]}:{run[-1] + 1}{f':{run.step}' * (run.step > 1)}]"


def why_left_alone(eqn: Eqn) -> str:
    """Why a product runs as it is written, whatever `autocast` was asked for, or nothing."""
    if any(atom.aval.dtype not in FLOATS for atom in (*eqn.invars[:2], *eqn.outvars)):
        return "its dtypes are not bfloat16, float16 or float32"
    precision = eqn.params["precision"]
    if isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm):
        if lax.Precision.HIGHEST in precision:
            return "it asks for the highest precision"
    elif precision not in (None, lax.DotAlgorithmPreset.DEFAULT):
        return "it names its algorithm"
    # An outer product, as of positions and rotary frequencies, has no sum to speed up.
    return "it has nothing to sum" if _sums_fewer_than(2, eqn) else ""


def _sums_fewer_than(terms: int, eqn: Eqn) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    (contracted, _), _ = eqn.params["dimension_numbers"]
    size = math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    return isinstance(size, int) and size < terms  # An exported program's size can be symbolic.


def _rule_for(leaf: Leaf, options: Options, found: set[Finding]) -> Rule | None:
    rules = options.rules_for(leaf)
    matched = [rule for rule in options.rules if rule in rules]
    found.update(Finding(Kind.RULE, rule.pattern.pattern) for rule in matched)
    if len({rule and rule[1:] for rule in rules}) > 1:
        text = (
            f"{leaf.path} are joined into one weight, so all follow the rule "
            f"{matched[0].pattern.pattern!r}. Keep them apart, or stack them outside fn."
        )
        found.add(Finding(Kind.WARNING, text))
    return matched[0] if matched else None


def _by_rule(eqn: Eqn, rule: Rule) -> Choice:
    if rule.recipe is None:
        return Choice(rule.dtype, remark=f"the rule {rule.pattern.pattern} says so", exact=True)
    why = fp8.obstacle(eqn)
    return Choice(rule.dtype, None if why else rule.recipe, why)


def _by_default(
    eqn: Eqn, values: Sequence[Value], side: int | None, need: Need, options: Options
) -> Choice:
    leaf = None if side is None else values[side].leaf
    role = needs.role_of(need) | (leaf.role if leaf else Need.NONE)
    why = _why_not_fp8(eqn, side, leaf, need & Need.RETURNED | role, options)
    role = role if why else Need.NONE  # The user's own `skip` can put a router or a head in FP8.
    if as_written := _why_operands_stay(eqn, values, side, need, role, options.dtype):
        declared = {atom.aval.dtype for atom in eqn.invars[:2]}
        return Choice(declared.pop() if len(declared) == 1 else F32, remark=as_written)
    return Choice(options.dtype, None if why else options.fp8, why)


def _why_operands_stay(
    eqn: Eqn, values: Sequence[Value], side: int | None, need: Need, role: Need, dtype: DType
) -> str:
    """Why rounding an operand would change the result too much, or nothing."""
    if Need.INTEGER in need:
        return "it gives integers"
    if Need.ROUTER in role:
        return "it is a router"
    # Coordinates meet their frequencies in a short sum, where 16 bits would gain nothing.
    if Need.ANGLE in need and _sums_fewer_than(BLOCK, eqn):
        return "it gives angles"
    if Need.CANCELLED in need:
        return "it gives distances"
    # A loop that takes another weight at each step is a stack of layers.
    if Need.RECURRENT in need or (Need.CHAINED in need and side is None):
        return "it is a linear recurrence"
    if _is_lookup(eqn, values):
        return "it is a lookup"
    if Need.HEAD in role and _asks_for_wide_operands(values, side, dtype):
        return "it asks for float32 logits"
    return ""


def _is_lookup(eqn: Eqn, values: Sequence[Value]) -> bool:
    """Whether a mask, such as a one-hot, picks single numbers from the other operand."""
    if eqn.primitive.name != "dot_general":
        return False
    contracted, batch = eqn.params["dimension_numbers"]
    return any(
        values[1 - i].facts.cast_from == np.dtype(bool)
        and eqn.invars[i].aval.ndim == len(contracted[i]) + len(batch[i])
        for i in (0, 1)
    )


def _is_upcast(value: Value) -> bool:
    return value.facts.cast_from is not None and value.facts.cast_from in NARROW


def _asks_for_wide_operands(values: Sequence[Value], side: int | None, dtype: DType) -> bool:
    """Whether an activation was cast up, and `dtype` would round an operand."""
    is_exact = all(_is_upcast(value) and value.facts.cast_from == dtype for value in values[:2])
    # The cast of a weight alone may be mere promotion.
    return not is_exact and any(_is_upcast(values[i]) for i in (0, 1) if i != side)


def _why_not_fp8(
    eqn: Eqn, side: int | None, leaf: Leaf | None, need: Need, options: Options
) -> str:
    if options.fp8 is None:
        return "no rule matches it" if options.has_recipe else "autocast has no fp8 recipe"
    if why := fp8.obstacle(eqn):
        return why
    if side is None or leaf is None:
        return "no operand is a matrix from params"
    # Under this name, a product that goes on to another one is the gate of a SwiGLU.
    is_gate = options.default_skips and all(map(may_be_router, leaf.paths))
    if leaf.skipped and not (is_gate and Need.RETURNED not in need):
        return "the weight is skipped"
    if options.default_skips and not leaf.quantized:
        if need & needs.ROLES:
            return "it is a head"
        if min(fp8.matrix_shape(eqn, side, leaf)) < BLOCK:
            return f"the weight has an axis under {BLOCK}"
    return ALTERED if leaf.altered else ""


def asks_for_wide_result(eqn: Eqn) -> bool:
    narrow = all(atom.aval.dtype in NARROW for atom in eqn.invars[:2])
    return narrow and eqn.outvars[0].aval.dtype == F32


def _has_wide_result(eqn: Eqn, values: Sequence[Value], need: Need, choice: Choice) -> bool:
    declared = eqn.outvars[0].aval.dtype
    # Casting both operands to float32 is the other way to ask for a float32 result.
    if asks_for_wide_result(eqn) or all(map(_is_upcast, values[:2])):
        return True
    if Need.MAGNIFIED in need:
        # The logits of a whole vocabulary are a model's largest array, so they stay as declared.
        is_head = needs.role_of(need) is Need.HEAD and _is_over_vocabulary(eqn)
        return declared == F32 or not is_head
    # Beside the error of FP8, one more rounding counts only where it is magnified.
    return declared == F32 and not choice.recipe and Need.RETURNED_WIDE in need


def _is_over_vocabulary(eqn: Eqn) -> bool:
    if eqn.primitive.name != "dot_general" or eqn.params["dimension_numbers"][1][0]:
        return False
    return any(map(needs.is_vocabulary, eqn.outvars[0].aval.shape[-1:]))
