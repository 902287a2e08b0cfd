"""Evaluates a traced program as it is, and records the operands of its FP8 products.

An operand is measured where it is quantized, for only there is the wide array at hand. Its totals
then follow its scales to each GEMM that reads them.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jaxbf16._autocast.notes import Note
from jaxbf16._core.quantized import BLOCK
from jaxbf16._core.symbolic import with_stand_in
from jaxbf16._layers.layer import Layer, evaluate
from jaxbf16._monitor import control_flow
from jaxbf16._monitor.origins import CONSTANT, Origin, Place, Step
from jaxbf16._monitor.tagged import Label, Outcome, Record, Tagged, Tags
from jaxbf16._ops.gemm.swiglu import SwigluGemm
from jaxbf16._ops.gemm.swiglu_gradient import SwigluGradientGemm
from jaxbf16._ops.grouped.quantize import GroupedQuantize
from jaxbf16._ops.measure import measure
from jaxbf16._ops.op import Gemm, layer_among
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.totals import COUNT, Totals
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Atom, Eqn, Traced
from jaxbf16._runtime.warn import warn_once
from jaxbf16._sharding.linear_maps import LinearMap, Vary
from jaxbf16._sharding.specs import as_axes, mapped_count, varying_axes
from jaxbf16._tracing import primitives, rebinding

ONE_FOR_ONE = {"optimization_barrier", "device_put", "pvary"}
EQUALIZING = {"all_gather", "all_gather_invariant", "psum", "psum_invariant", "pmax", "pmin"}
RECOMPUTED = "rematted_computation"  # JAX's name for what `checkpoint` runs a second time.


@dataclasses.dataclass(frozen=True)
class Watcher:
    """Runs a program and records its FP8 products. The fields say where in the program it is.

    Attributes:
        steps: One for each enclosing scan.
        manual: The axes of the enclosing `shard_map`s.
        unchecked: Those of them whose variance the arrays' types do not show.
        scopes: The names of the enclosing equations' scopes.
        shadows: Whether this run is only for measuring, beside one that gives the results.
    """

    place: Place = ()
    steps: tuple[Step, ...] = ()
    manual: frozenset[Hashable] = frozenset()
    unchecked: frozenset[Hashable] = frozenset()
    scopes: tuple[str, ...] = ()
    shadows: bool = False

    def at(self, number: int, **changes: Any) -> "Watcher":
        return dataclasses.replace(self, place=(*self.place, number), **changes)

    def variance(self, array: Any) -> frozenset[Hashable]:
        """The mesh axes along which `array` may vary, as far as its type shows."""
        is_array = isinstance(jax.typeof(array), jax.core.ShapedArray)
        return self.unchecked.union(varying_axes(array) if is_array else ())

    def run(self, traced: Traced, values: Sequence[Tagged]) -> Outcome:
        jaxpr, records = compat.opened(traced), []
        constants = [
            Tagged(x, tags=Tags((Origin((*self.place, CONSTANT, i)),)))
            for i, x in enumerate(getattr(traced, "consts", ()))
        ]
        scope = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *values], strict=True))

        def read(atom: Atom) -> Tagged:
            return Tagged(atom.val) if isinstance(atom, Literal) else scope[atom]

        anchors = primitives.anchors(jaxpr.eqns)
        last_use = primitives.last_uses(jaxpr.eqns, jaxpr.outvars)
        for number, eqn in enumerate(jaxpr.eqns):
            if self.shadows and not eqn.outvars:  # Its effect must not be had twice.
                continue
            here = self.at(number, scopes=self.scopes + primitives.scopes_of(eqn))
            operands = list(map(read, eqn.invars))
            with rebinding.in_place_of(eqn):
                if isinstance(eqn.params.get("op"), Gemm) and RECOMPUTED not in here.scopes:
                    own = [read(anchors[dw]) for dw in eqn.outvars if dw in anchors]
                    records += here._records(eqn, operands, own)
                if primitives.is_anchoring(eqn):
                    results, more = operands, list[Record]()
                else:
                    results, more = here._apply(eqn, operands)
            scope.update(zip(eqn.outvars, results, strict=True))
            records += more
            for atom in primitives.variables(eqn.invars):
                if last_use[atom] == number:
                    scope.pop(atom, None)
        return list(map(read, jaxpr.outvars)), records

    def _apply(self, eqn: Eqn, values: list[Tagged]) -> Outcome:
        if rule := control_flow.RULES.get(compat.kind_of(eqn)):
            return rebinding.compiled_once(rule, self, eqn, values)
        arrays = [value.array for value in values]
        results = rebinding.bind(eqn, arrays)
        if (body := _hidden_program(eqn, values)) is not None:
            # The equation stays, so that a gradient that is taken outside still finds its rule.
            fixed = [Tagged(lax.stop_gradient(v.array), v.totals, v.tags) for v in values]
            shadows, records = self.at(0, shadows=True).run(body, fixed)
            return [
                Tagged(y, s.totals, s.tags) for y, s in zip(results, shadows, strict=True)
            ], records
        if eqn.primitive.name in ONE_FOR_ONE:
            pairs = zip(results, values, strict=True)
            return [Tagged(y, value.totals, value.tags) for y, value in pairs], []
        totals, varies = _totals_of(eqn, values, results), self._varies(eqn, values)
        return [
            self._inheriting(eqn, values, i, Tagged(y, own)).tagged(varies=varies)
            for i, (y, own) in enumerate(zip(results, totals, strict=True))
        ], []

    def _inheriting(self, eqn: Eqn, values: list[Tagged], i: int, result: Tagged) -> Tagged:
        """The result, with the origin of the largest operand that has one."""
        if eqn.primitive.name in primitives.PRODUCTS or primitives.is_ours(eqn):
            return result.tagged(origins=(Origin((*self.place, i), layers=self.steps),))

        def rank(value: Tagged) -> tuple[int, bool]:
            shape = getattr(jax.typeof(value.array), "shape", ())
            return math.prod(with_stand_in(shape, BLOCK)), bool(value.origin and value.origin.path)

        source = max((v for v in values if any(v.tags.origins)), key=rank, default=None)
        if source is None:
            return result
        result = result.tagged(origins=source.tags.origins)
        is_move = source is values[0] and eqn.primitive.name in primitives.MOVES
        return result.with_each_origin(lambda own: own.after(eqn, i)) if is_move else result

    def _varies(self, eqn: Eqn, values: list[Tagged]) -> frozenset[Hashable]:
        varies = frozenset[Hashable]().union(*(value.tags.varies for value in values))
        if isinstance(op := eqn.params.get("op"), LinearMap) and not isinstance(op, Vary):
            return varies - set(op.axes) if op.equalizes else varies | set(op.axes)
        axes = self.manual & set(as_axes(eqn.params.get("axis_name", eqn.params.get("axes"))))
        return varies - axes if eqn.primitive.name in EQUALIZING else varies | axes

    def _records(self, eqn: Eqn, values: list[Tagged], anchors: list[Tagged]) -> list[Record]:
        """A record for each operand of each product that a GEMM computes."""
        op, notes, records = eqn.params["op"], Note.among(self.scopes), []
        factors = op.factors(*(value.array for value in values))
        of_dws = iter(anchors if op.weight_position() is None else [values[op.weight_position()]])
        for i, pair in enumerate(zip(factors[::2], factors[1::2], strict=True)):
            product, names = self._product_of([factor.name for factor in pair])
            known = next(of_dws, None) if product == "wgrad" else values[pair[1].position]
            weight = (known and known.origin) or Origin(self.place, layers=self.steps)
            if notes and (path := notes[(pair[0].product or i) % len(notes)].path):
                weight = weight._replace(path=path)
            for name, factor in zip(names, pair, strict=True):
                value = values[factor.position]
                totals = (value.totals or factor.measure()).merged()
                copies = mapped_count(tuple(self.manual - value.tags.varies))
                totals = totals._replace(nonfinite=totals.nonfinite / copies)
                records.append(Record(totals, Label(weight, product, name)))
        return records

    def _product_of(self, names: list[str]) -> tuple[str, list[str]]:
        """Which product has factors of those names, and what they are called in it."""
        if names == ["x", "w"] and not layer_among(self.scopes)[1]:
            return "forward", names
        if names[1] == "w":
            return "dgrad", ["dy", "w"]
        return "wgrad" if "dy" in names else "gemm", names


def _totals_of(eqn: Eqn, values: list[Tagged], results: list[Any]) -> list[Totals | None]:
    """The measurements for each result that holds scales, and None for the others."""
    op, name = eqn.params.get("op"), eqn.primitive.name
    totals: list[Totals | None] = [None] * len(results)
    arrays = [value.array for value in values]
    if isinstance(op, Quantize):
        totals[1::2] = _measured(op, arrays)
    elif isinstance(op, SwigluGradientGemm):
        totals[1::2] = _measured(op.quantizer, op.hidden_arrays(*arrays))
    elif isinstance(op, SwigluGemm) and op.quantizer:
        products = results[:2] if op.keeps_products else op.products(*arrays)
        totals[-1:] = _measured(op.quantizer, products)
    elif isinstance(op, GroupedQuantize):
        # Adding zeros gives them the sharding and the variance of the scales.
        pairs = zip(op.measure(*arrays), results[1::2], strict=True)
        totals[1::2] = [Totals(*(jnp.zeros_like(y) + x for x in own)) for own, y in pairs]
    elif any(value.totals for value in values) and (
        name in primitives.MOVING_ELEMENTS or (isinstance(op, LinearMap) and not op.adds)
    ):
        # Indices stay as they are. Scales that were never measured add nothing.
        def moved(field: int) -> list[Any]:
            def operand(value: Tagged) -> Any:
                if value.totals:
                    return value.totals[field]
                is_data = jax.typeof(value.array).dtype == results[0].dtype
                return jnp.zeros_like(value.array) if is_data else value.array

            return rebinding.bind(eqn, list(map(operand, values)))

        totals = [Totals(*own) for own in zip(*map(moved, range(COUNT)), strict=True)]
    return totals


def _measured(op: Quantize, operands: Sequence[jax.Array]) -> list[Totals]:
    sources = zip(op.quantizers, op.sources(*operands), strict=True)
    return [own for quantizer, x in sources for own in measure(quantizer, x)]


def _hidden_program(eqn: Eqn, values: list[Tagged]) -> Traced | None:
    """What a layer or a function with a custom rule computes, if there is anything to see in it."""
    if isinstance(eqn.params.get("layer"), Layer):
        return jax.make_jaxpr(functools.partial(evaluate, **eqn.params))(*(v.array for v in values))
    body, programs = compat.body_of(eqn), primitives.programs_in(eqn)
    has_ours = any(map(primitives.holds_ours, programs))
    # A second run can leave out an effect only if nothing reads what that gives.
    if body is None or any(map(compat.reads_an_effect, primitives.equations_in(eqn))):
        if has_ours:
            warn_once(f"monitor does not see the FP8 products inside {compat.kind_of(eqn)}.")
        return None
    matters = has_ours or len(eqn.outvars) > 1 or any(value.totals for value in values)
    return body if matters else None
