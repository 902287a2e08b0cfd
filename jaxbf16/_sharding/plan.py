"""Decides which mesh axes divide which axes of an op."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxbf16._core.dtypes import DType, Shaped, is_narrow
from jaxbf16._core.quantized import BLOCK
from jaxbf16._sharding.cuts import Cut, Cuts
from jaxbf16._sharding.specs import MeshAxes, Spec, shard_count, where_it_divides

Labels = Sequence[str | None]

SILENT_PADDING = 1.125  # A product whose shards grow by more than this factor gets a warning.


def numbered(prefix: str, numbers: Iterable[int]) -> tuple[str, ...]:
    return tuple(f"{prefix}{number}" for number in numbers)


class Signature(NamedTuple):
    """Labels the trailing axes of an op's arrays, as `einsum` does. The rest are batch axes.

    Values and their scales share labels. An axis labelled None is never sharded, and a label that
    no result has is contracted.

    Attributes:
        blocked: Labels along which a shard must hold whole blocks.
        may_cut: Those of them along which it need not, for the op follows the plan's `cuts`.
        widens: The results are larger than the operands, so it is the operands that should travel.
        addends: How many of the last operands are added after the sum, and so sharded like it.
        indices: How many of the last operands are small, and have no say in the sharding.
        sums_itself: The op does its own sums across devices, so any label may be sharded. Where
            two operands claim one mesh axis, the smaller travels.
        stationary: With `sums_itself`, a label whose shards never travel, whatever their size. The
            plan then says how each result is summed.
        terms: The contracted labels of each term of a sum. Different terms may share mesh axes.
        batch_invariant: No bit may depend on the plan. So no block is cut, and of the labels that
            the first result lacks, only the `stationary` one is sharded.
    """

    operands: Sequence[Labels]
    results: Sequence[Labels]
    blocked: Sequence[str] = ()
    widens: bool = False
    addends: int = 0
    indices: int = 0
    sums_itself: bool = False
    stationary: str | None = None
    may_cut: Sequence[str] = ()
    terms: Sequence[Sequence[str]] = ()
    batch_invariant: bool = False


class Tensor(NamedTuple):
    """An operand or a result. `labels` are the `declared` ones, with None on axes of size 1."""

    declared: Labels
    labels: Labels
    shape: tuple[int, ...]
    dtype: DType

    @classmethod
    def of(cls, trailing: Labels, aval: Shaped) -> "Tensor":
        declared = [*numbered("batch", range(aval.ndim - len(trailing))), *trailing]
        # An axis of size 1 broadcasts, or holds a lone block's scale.
        labels = [
            label if size > 1 else None for label, size in zip(declared, aval.shape, strict=True)
        ]
        return cls(declared, labels, aval.shape, aval.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Proposal = tuple[Tensor, Spec]  # An array, and the sharding that XLA proposes for it.


class Refusal(NamedTuple):
    """An array's axis that the op cannot take as those mesh `axes` shard it.

    Attributes:
        unit: What each shard would have to be a multiple of, or None if no size would do.
        padded: The size that each shard is padded to, or None if the axis is gathered.
    """

    shape: tuple[int, ...]
    axis: int
    axes: MeshAxes
    unit: int | None
    padded: int | None = None


class Plan(NamedTuple):
    """The shardings at which each device runs the op, and how the devices' parts are added.

    Attributes:
        reduced: The mesh axes that the results are summed over.
        scattered: The part of `reduced` that each axis of the result is scattered over.
        sums: If the signature has `stationary`, a plan with those two for each result.
        cuts: The labels whose shards cut blocks.
        refusals: The axes that are gathered or much padded, for which the user gets a warning.
    """

    operands: list[Spec]
    results: list[Spec]
    reduced: MeshAxes = ()
    scattered: Spec = ()
    sums: "Sequence[Plan]" = ()
    cuts: Mapping[str | None, Cut] = MappingProxyType({})
    refusals: Sequence[Refusal] = ()

    def windows(self, signature: Signature, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """The operands in whole blocks, with the scales of those blocks alone."""

        def window(x: jax.Array, labels: Labels, spec: Spec) -> jax.Array:
            cuts = self.cuts_along(labels).items()
            of_values = Cuts((axis, cut) for axis, cut in cuts if spec[axis])
            return of_values.pad(Cuts(cuts - of_values.items()).own(x))

        return list(map(window, operands, signature.operands, self.operands))

    def cropped(self, labels: Labels, window: jax.Array) -> jax.Array:
        """A result that was made from `windows`, as a shard."""
        return self.cuts_along(labels).crop(window)

    def cuts_along(self, labels: Labels) -> Cuts:
        axes = enumerate(labels, -len(labels))
        return Cuts((axis, self.cuts[label]) for axis, label in axes if label in self.cuts)


class Planner:
    """Gives each mesh axis to at most one label of a term, in the order in which it is asked."""

    def __init__(
        self,
        signature: Signature,
        operands: Sequence[Shaped],
        results: Sequence[Shaped],
        mesh: AbstractMesh,
    ) -> None:
        self.signature, self.mesh = signature, mesh
        self.operands = list(map(Tensor.of, signature.operands, operands))
        self.results = list(map(Tensor.of, signature.results, results))
        self.sizes: dict[str, int] = {}
        for tensor in self.operands + self.results:
            for label, size in zip(tensor.labels, tensor.shape, strict=True):
                if label:
                    self.sizes[label] = max(size, self.sizes.get(label, 0))
        kept = {label for tensor in self.results for label in tensor.labels}
        self.contracted = [label for label in self.sizes if label not in kept]
        summed = self.sizes.keys() - {*self.results[0].labels, signature.stationary}
        self._whole = summed if signature.batch_invariant else set()
        self._leading = len(self.operands) - signature.indices
        self.chosen: dict[str | None, MeshAxes] = {}
        self._refused: set[tuple[str, Hashable]] = set()

    def result_types(self, operands: Sequence[Spec], result: Spec | None) -> list[Spec]:
        """The results' specs under explicit axes. They place arrays, and need not fit blocks.

        `result` is the spec that was asked for the first result. The others follow its labels.
        """
        for tensor, spec in zip(self.operands[: self._leading], operands, strict=False):
            for label, axes in zip(tensor.labels, spec, strict=True):
                if label and label not in self.contracted and not self.chosen.get(label):
                    taken = self._used().union(*result or ())
                    self.chosen[label] = tuple(axis for axis in axes if axis not in taken)
        if result is not None:  # It lacks the leading axes that `vmap` added.
            self.chosen.update(zip(self.results[0].declared[::-1], result[::-1], strict=False))
        specs = [self._spec(tensor) for tensor in self.results]
        if result is not None:
            specs[0] = specs[0][: len(specs[0]) - len(result)] + result
        pairs = zip(self.results, specs, strict=True)
        return [where_it_divides(spec, tensor.shape, self.mesh) for tensor, spec in pairs]

    def plan(self, operands: Sequence[Spec], results: Sequence[Spec], always_scatter: bool) -> Plan:
        """Settles the shardings that XLA proposes, which can conflict with each other.

        With `always_scatter`, a sum ends scattered even where XLA then gathers it.
        """
        proposed = list(zip(self.operands + self.results, [*operands, *results], strict=True))
        of_operands, of_results = proposed[: self._leading], proposed[len(operands) :]
        plan = self._settled(of_operands, of_results, always_scatter)
        cuts = {
            label: cut for label, axes in self.chosen.items() if (cut := self._cut(label, axes))
        }
        return plan._replace(cuts=cuts, refusals=list(self._refusals(of_operands + of_results)))

    def _settled(
        self, of_operands: list[Proposal], of_results: list[Proposal], always_scatter: bool
    ) -> Plan:
        """Gives out the mesh axes. A GEMM serves its contraction first, and then its result."""
        results = [spec for _, spec in of_results]
        if self.signature.sums_itself:
            plan = self._largest_first(of_operands, of_results)
            return (
                self._sum_each(plan, results, always_scatter) if self.signature.stationary else plan
            )
        proposed = of_operands + of_results
        if self.contracted or self.signature.widens:
            for contracted in self.contracted:
                self._take(contracted, self._agreed(contracted, of_operands))
            # Where the result does not ask for an operand's axis, the smaller of the two travels.
            of_operands = [pair for pair in of_operands if pair[0].nbytes >= self.results[0].nbytes]
            proposed = of_results + of_operands
        for tensor, spec in proposed:
            for label, axes in zip(tensor.labels, spec, strict=True):
                if label not in self.contracted or tensor.nbytes >= 2 * self.results[0].nbytes:
                    self._take(label, axes)

        plan = Plan(list(map(self._spec, self.operands)), list(map(self._spec, self.results)))
        of_each = (self.chosen.get(label, ()) for label in self.contracted)
        reduced = tuple(dict.fromkeys(itertools.chain(*of_each)))
        if not reduced or len(self.results) > 1:  # Several results are each summed whole.
            return plan._replace(reduced=reduced)
        return self._scatter(plan, reduced, results[0], always_scatter)

    def _refusals(self, proposed: Sequence[Proposal]) -> Iterator[Refusal]:
        """The proposed shardings that the plan gathers or pads much.

        An axis without a label is listed only if devices then repeat each other's work.
        """
        for tensor, spec in proposed:
            for axis, (label, axes) in enumerate(zip(tensor.labels, spec, strict=True)):
                if self._is_scales(tensor) or tensor.shape[axis] == 1:
                    continue
                if label and any((label, own) in self._refused for own in axes):
                    unit = None if label in self._whole else self._unit(label)
                    yield Refusal(tensor.shape, axis, axes, unit)
                elif not label and shard_count(self.mesh, set(axes) - self._used()) > 1:
                    yield Refusal(tensor.shape, axis, axes, None)
                cut = self._cut(label, self.chosen.get(label, ()))
                if cut and self.contracted and cut.width > SILENT_PADDING * cut.length:
                    yield Refusal(tensor.shape, axis, cut.axes, BLOCK, cut.width)

    def _largest_first(self, operands: Sequence[Proposal], results: Sequence[Proposal]) -> Plan:
        """Gives mesh axes to the `stationary` label first, and then to the largest operands."""
        proposed = [*sorted(operands, key=lambda p: -math.prod(p[0].shape)), *results]
        claims = [pair for t, spec in proposed for pair in zip(t.labels, spec, strict=True)]
        for label, axes in sorted(claims, key=lambda claim: claim[0] != self.signature.stationary):
            self._take(label, axes)
        return Plan(list(map(self._spec, self.operands)), list(map(self._spec, self.results)))

    def _sum_each(self, plan: Plan, wanted: Sequence[Spec], always_scatter: bool) -> Plan:
        """Sums each result over the mesh axes of the labels that it lacks."""
        sums = []
        for result, spec in zip(self.results, wanted, strict=True):
            lacking = [axes for label, axes in self.chosen.items() if label not in result.labels]
            always = always_scatter and is_narrow(result.dtype)
            sums.append(self._sum(result, sum(lacking, ()), spec, always))
        return plan._replace(results=[own.results[0] for own in sums], sums=sums)

    def _scatter(self, plan: Plan, reduced: MeshAxes, wanted: Spec, always: bool) -> Plan:
        """Adds the sum of the only result to `plan`, and shards the addends like that sum."""
        [result] = self.results
        total = self._sum(result, reduced, wanted, always)
        by_label = dict(zip(result.labels, total.results[0], strict=True)) | {None: ()}
        factors = len(self.operands) - self.signature.addends
        addends = [tuple(by_label[label] for label in t.labels) for t in self.operands[factors:]]
        return total._replace(operands=plan.operands[:factors] + addends)

    def _sum(self, result: Tensor, reduced: MeshAxes, wanted: Spec, always: bool) -> Plan:
        """The plan of one result alone, which is scattered as `wanted` where that divides it."""
        local = self._spec(result)
        scattered = [tuple(axis for axis in axes if axis in reduced) for axes in wanted]

        def divides(i: int, axes: MeshAxes) -> bool:
            return result.shape[i] % shard_count(self.mesh, local[i] + axes) == 0

        scattered = [axes if divides(i, axes) else () for i, axes in enumerate(scattered)]
        rest = tuple(axis for axis in reduced if not any(axis in axes for axes in scattered))
        if always:
            for i, axes in enumerate(scattered):
                if divides(i, axes + rest):
                    scattered[i] += rest
                    break
        spec = tuple(own + axes for own, axes in zip(local, scattered, strict=True))
        return Plan([], [spec], reduced, tuple(scattered))

    def _agreed(self, label: str, operands: Sequence[Proposal]) -> MeshAxes:
        """The mesh axes that every operand's values have on `label`."""
        proposals = [
            axes
            for tensor, spec in operands
            for own, axes in zip(tensor.labels, spec, strict=True)
            if own == label and not self._is_scales(tensor)
        ]
        return tuple(axis for axis in proposals[0] if all(axis in axes for axes in proposals))

    def _is_scales(self, tensor: Tensor) -> bool:
        return any(
            label in self.sizes and label in self.signature.blocked and size < self.sizes[label]
            for label, size in zip(tensor.declared, tensor.shape, strict=True)
        )

    def _fits(self, label: str, axes: MeshAxes) -> bool:
        count = shard_count(self.mesh, axes)
        length = math.gcd(*self._lengths(label))
        divides = length % (self._unit(label) * count) == 0
        return count == 1 or (divides and label not in self._whole)

    def _lengths(self, label: str) -> set[int]:
        """The lengths of the values along a label, which differ between the terms of a sum."""
        in_fp8 = [tensor for tensor in self.operands if tensor.dtype.itemsize == 1]
        pairs = (pair for t in in_fp8 for pair in zip(t.labels, t.shape, strict=True))
        return {self.sizes[label], *(size for own, size in pairs if own == label)}

    def _unit(self, label: str) -> int:
        """What the length of a shard along that label must be a multiple of."""
        may_cut = label in self.signature.may_cut and len(self._lengths(label)) == 1
        may_cut &= not self.signature.batch_invariant
        return BLOCK if label in self.signature.blocked and not may_cut else 1

    def _cut(self, label: str | None, axes: MeshAxes) -> Cut | None:
        count = shard_count(self.mesh, axes)
        if not label or label not in self.signature.blocked or count == 1:
            return None
        size = self.sizes[label]
        return Cut(axes, count, size // count) if size % (BLOCK * count) else None

    def _take(self, label: str | None, axes: MeshAxes) -> None:
        """Shards the label over each of those mesh axes that is still free, and that fits it."""
        if not label:
            return
        for axis in axes:
            extended = (*self.chosen.get(label, ()), axis)
            if axis in self._used(beside=label):
                continue
            if self._fits(label, extended):
                self.chosen[label] = extended
            else:
                self._refused.add((label, axis))

    def _used(self, beside: str | None = None) -> set[Hashable]:
        """The mesh axes that are taken, as far as that label is concerned."""
        terms = self.signature.terms
        others = [own for term in terms if beside not in term for own in term]
        apart = others if any(beside in term for term in terms) else []
        return {axis for own, axes in self.chosen.items() if own not in apart for axis in axes}

    def _spec(self, tensor: Tensor) -> Spec:
        def of_axis(label: str | None, size: int) -> MeshAxes:
            axes = self.chosen.get(label, ())
            is_whole = not label or (size < self.sizes[label] and self._cut(label, axes))
            return () if is_whole else axes

        return tuple(map(of_axis, tensor.labels, tensor.shape))
