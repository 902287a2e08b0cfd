"""A GEMM whose K or N is made of several axes, any of which may be sharded."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jaxbf16._core.dtypes import F32, DType, Shaped
from jaxbf16._ops.op import Composite, Factor, Gemm, Output, Result
from jaxbf16._sharding.folds import Folds, fold, unfold
from jaxbf16._sharding.plan import Plan, Signature


def folded(gemm: Gemm, folds: Folds) -> Gemm:
    return FoldedGemm(gemm.backend, gemm.output, gemm, folds) if folds else gemm


@dataclasses.dataclass(frozen=True)
class FoldedGemm(Gemm, Composite):
    """Takes the operands of `gemm`, whose last batch axes are the `folds`.

    One that is folded into a contracted axis has size 1 in the result.
    """

    name = "folded_gemm"

    gemm: Gemm
    folds: Folds

    def signature(self) -> Signature:
        return self.gemm.signature()

    def results(self, *operands: Shaped) -> list[Result]:
        [(shape, dtype)] = self._giving(self.output.dtype).results(*operands)
        sizes = enumerate(shape, -len(shape))
        return [Result(tuple(1 if i in self._contracted else size for i, size in sizes), dtype)]

    def factors(self, *operands: jax.Array) -> list[Factor]:
        return self.gemm.factors(*operands)

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        signature, [result] = self.signature(), self.results(*operands)
        pairs = zip(operands, signature.operands, strict=True)
        [y] = self._giving(self.output.dtype)(*(fold(x, labels, self.folds) for x, labels in pairs))
        return [unfold(y, result.shape, signature.results[0], self.folds)]

    @property
    def can_add(self) -> bool:
        return self.gemm.can_add

    def add_to(self, stack: jax.Array, index: jax.Array, *operands: jax.Array) -> jax.Array:
        signature, [result] = self.signature(), self.results(*operands)
        of_stack = (None, *signature.results[0])
        pairs = zip(operands, signature.operands, strict=True)
        matrices = (fold(x, labels, self.folds) for x, labels in pairs)
        y = self.gemm.add_to(fold(stack, of_stack, self.folds), index, *matrices)
        batch = jnp.broadcast_shapes(result.shape[:-2], stack.shape[:-3])
        return unfold(y, (*batch, *stack.shape[-3:]), of_stack, self.folds)

    def on_platform(self, platform: str) -> Self:
        return dataclasses.replace(self, gemm=self.gemm.on_platform(platform))

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        if not plan.cuts:
            return super().run_on_shards(plan, *operands)
        # Windows may end in partial blocks, so here the folds stay a batch.
        dtype = self.output.dtype
        batched = self._giving(F32 if self._contracted else dtype)
        [terms] = batched.run_on_shards(plan._replace(reduced=()), *operands)
        return [self.summed(plan, terms.sum(self._contracted, keepdims=True).astype(dtype))]

    def _giving(self, dtype: DType) -> Gemm:
        """The GEMM that one device runs."""
        return dataclasses.replace(self.gemm, output=Output(dtype))

    @property
    def _contracted(self) -> list[int]:
        """The result's axes that stand for contracted folds, counted from the end."""
        [labels] = self.signature().results
        axes = enumerate(self.folds, -len(labels) - len(self.folds))
        return [axis for axis, label in axes if label not in labels]
