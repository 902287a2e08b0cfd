"""A sum of products that may be sharded in different ways, and still crosses the devices once."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.dtypes import F32, Shaped
from jaxbf16._ops.op import Composite, Factor, Gemm, Output, Result
from jaxbf16._sharding.folds import Folds
from jaxbf16._sharding.plan import Labels, Plan, Signature


@dataclasses.dataclass(frozen=True)
class SummedOnce(Gemm, Composite):
    """Takes the operands of each term in turn. Each contracts "k", and any `folds` into that."""

    name = "summed_once"

    terms: tuple[Gemm, ...]
    folds: Folds

    def signature(self) -> Signature:
        of_each = [term.signature() for term in self.terms]
        operands = [
            self._labels(i, labels) for i, own in enumerate(of_each) for labels in own.operands
        ]
        contracted = [
            [label for label in self._labels(i, "k") if label.startswith("k")]
            for i in range(len(of_each))
        ]
        blocked = ["n", *(own[-1] for own in contracted)]
        results = [self._labels(0, of_each[0].results[0])]
        return Signature(operands, results, blocked, may_cut=blocked, terms=contracted)

    def results(self, *operands: Shaped) -> list[Result]:
        pairs = zip(self._local_terms, self._divided(operands), strict=True)
        shapes = (term.results(*own)[0].shape for term, own in pairs)
        return [Result(jnp.broadcast_shapes(*shapes), self.output.dtype)]

    def factors(self, *operands: jax.Array) -> list[Factor]:
        return [
            factor._replace(position=positions[factor.position])
            for term, positions in zip(self.terms, self._divided(range(len(operands))), strict=True)
            for factor in term.factors(*(operands[at] for at in positions))
        ]

    def on_platform(self, platform: str) -> Self:
        return dataclasses.replace(self, terms=tuple(t.on_platform(platform) for t in self.terms))

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        pairs = zip(self._local_terms, self._divided(operands), strict=True)
        return [self._added(term(*own)[0] for term, own in pairs)]

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        def part(i: int, term: Gemm) -> jax.Array:
            specs = self._divided(plan.operands)[i]
            cuts = {label: plan.cuts.get(self._labels(i, label)[-1]) for label in "kn"}
            local = Plan(specs, plan.results, cuts={k: cut for k, cut in cuts.items() if cut})
            [y] = term.run_on_shards(local, *self._divided(operands)[i])
            # Along a mesh axis that does not shard this term, every device has made all of it.
            sharded = set(itertools.chain(*itertools.chain(*specs)))
            copied = tuple(axis for axis in plan.reduced if axis not in sharded)
            return jnp.where(lax.axis_index(copied) == 0, y, 0) if copied else y

        return [
            self.summed(plan, self._added(itertools.starmap(part, enumerate(self._local_terms))))
        ]

    def _labels(self, term: int, labels: Labels) -> list[Any]:
        """Puts the folds before `labels`, and gives the term its own contracted labels."""
        folds = [f"{label}_fold{i}" for i, label in enumerate(self.folds)]
        names = map(str, (*folds, *labels))
        return [f"{name}_term{term}" if name.startswith("k") else name for name in names]

    def _divided(self, of_operands: Iterable[Any]) -> list[list[Any]]:
        """Divides something that is given for each operand into one list for each term."""
        rest = iter(of_operands)
        return [[next(rest) for _ in term.signature().operands] for term in self.terms]

    def _added(self, terms: Iterable[jax.Array]) -> jax.Array:
        return functools.reduce(jnp.add, (y.astype(F32) for y in terms)).astype(self.output.dtype)

    @property
    def _local_terms(self) -> list[Gemm]:
        return [dataclasses.replace(term, output=Output(self.output.dtype)) for term in self.terms]
