"""What `monitor` sees of `moe`: the two FP8 operands of each product in a pass."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxbf16._core.dtypes import F32, Shaped
from jaxbf16._core.quantized import ROW, TILE, Quantized
from jaxbf16._layers.moe.plain import DW_OPERANDS, DX_OPERANDS
from jaxbf16._layers.recipe import quantizer
from jaxbf16._layers.weights import GemmWeight
from jaxbf16._ops.measure import measure, stored_factor
from jaxbf16._ops.op import Composite, Factor, Result
from jaxbf16._ops.totals import COUNT, Totals
from jaxbf16._sharding.cuts import Cuts
from jaxbf16._sharding.plan import Plan, Signature

if TYPE_CHECKING:
    from jaxbf16._layers.moe.passes import BackwardPass, Pass


def forward_factors(op: "Pass", leaves: Sequence[jax.Array]) -> list[Factor]:
    at = op.positions
    gate, up, down = (_stored(op, leaves, "w", w) for w in (*at.inputs[1:], at.w_down))
    if isinstance(at.inputs.x, Quantized):
        x = _stored(op, leaves, "x", at.inputs.x)
    else:
        to_rows = quantizer(op.recipe, op.recipe.forward_dtype, ROW)
        x = Factor("x", at.inputs.x, lambda: measure(to_rows, leaves[at.inputs.x])[0])
    return [x, gate, x, up, _inside(op, leaves, ["h"])("x", "h"), down]


def backward_factors(op: "BackwardPass", leaves: Sequence[jax.Array]) -> list[Factor]:
    at = op.positions
    in_fp8 = {"dgrad": op.recipe.dgrad == "fp8", "wgrad": op.recipe.wgrad != "bf16"}
    products = [(n, kind, i) for n, (kind, i) in enumerate(op.products) if in_fp8.get(kind)]
    arrays = [
        a for _, kind, i in products for a in (DX_OPERANDS if kind == "dgrad" else DW_OPERANDS)[i]
    ]
    inside, found = _inside(op, leaves, list(dict.fromkeys(arrays))), []
    for number, kind, i in products:
        if kind == "wgrad":
            first, second = map(inside, ("x", "dy"), DW_OPERANDS[i])
        else:
            first = _stored(op, leaves, "dy", at.dy) if i == 2 else inside("dy", *DX_OPERANDS[i])
            second = _stored(op, leaves, "w", (at.w_gate, at.w_up, at.w_down)[i])
        found += [first._replace(product=number), second]
    return found


def _stored(op: "Pass", leaves: Sequence[jax.Array], name: str, positions: Any) -> Factor:
    """`positions` stands for a `Quantized` or a `GemmWeight` among the operands."""
    values, scales = jax.tree.leaves(positions)

    def quantized() -> Quantized:
        if isinstance(positions, GemmWeight):
            return Quantized(leaves[values].view(positions.dtype), leaves[scales], TILE)
        return Quantized(leaves[values], leaves[scales], ROW)

    return stored_factor(name, scales, op.backend, quantized)


def _inside(
    op: "Pass", leaves: Sequence[jax.Array], arrays: Sequence[str]
) -> Callable[[str, str], Factor]:
    """Gives a function from an operand's name, and one of those `arrays`, to its factor."""
    totals = functools.cache(lambda: MeasureInside(op.backend, op, tuple(arrays))(*leaves))

    def factor(name: str, array: str) -> Factor:
        first = COUNT * arrays.index(array)
        return Factor(name, op.positions.experts, lambda: Totals(*totals()[first:][:COUNT]))

    return factor


@dataclasses.dataclass(frozen=True)
class MeasureInside(Composite):
    """Takes the operands of a pass, and gives `Totals` for those `arrays` that it quantizes."""

    name = "measure_inside_moe"

    of: "Pass"
    arrays: tuple[str, ...]

    def signature(self) -> Signature:
        return self.of.signature()._replace(results=[[]] * COUNT * len(self.arrays), may_cut="")

    def results(self, *operands: Shaped) -> list[Result]:
        return [Result(self.of.shapes(operands)[0], F32)] * COUNT * len(self.arrays)

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        return self._measure(operands, is_parallel=False)

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> list[jax.Array]:
        found, at = self._measure(operands, self.of.is_parallel(plan)), self.of.positions
        of_tokens = sum(plan.operands[at.experts][-1 - self.of.token_ndim :], ())
        of_rows, of_all = of_tokens + plan.operands[at.numbers][-1], plan.sums[0].reduced
        merged: list[jax.Array] = []
        for i, array in enumerate(self.arrays):
            axes = of_rows if array in ("x", "dy") else of_all  # Each shard of H has all of those.
            totals = Totals(*found[COUNT * i :][:COUNT])
            merged += totals.merged_across(axes) if axes else totals
        return merged

    def _measure(self, leaves: Sequence[jax.Array], is_parallel: bool) -> list[jax.Array]:
        def one(operands: Any) -> list[jax.Array]:
            experts = self.of.plain(operands, Cuts())
            self.of.compute(experts, operands, is_parallel)
            return [x for array in self.arrays for x in experts.measures[array]()[0].merged()]

        return self.of.layer_by_layer(one, leaves, self.results(*leaves), is_parallel)
