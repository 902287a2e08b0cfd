"""The base of the ops that our kernel runs as one GEMM, in place of several simpler ops."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
from jax import lax

from jaxbf16._core.dtypes import E4M3, Shaped
from jaxbf16._core.quantized import BLOCK, ROW, TILE, Quantized
from jaxbf16._ops.gemm import sm90
from jaxbf16._ops.gemm.fp8 import BlockwiseGemm
from jaxbf16._ops.gemm.problem import K_MULTIPLE, layouts_of, padded
from jaxbf16._ops.op import Composite, Factor, Gemm, Op
from jaxbf16._runtime.backends import multiprocessor_count
from jaxbf16._sharding.plan import Plan

CLUSTER_TILE = 2 * BLOCK  # Two CTAs, each with 128 rows, share a tile of this many columns.
# The share of its waves that the kernel's tiles must fill. Below it, separate GEMMs gain more from
# their choice of tiles than fusing saves.
LEAST_FILL = 0.75
LONGEST_AXIS = sm90.LONGEST_AXIS // 4


@dataclasses.dataclass(frozen=True)
class FusedGemm(Gemm, Composite):
    """`expand` gives the simpler ops, which run wherever the kernel cannot or would not pay.

    Attributes:
        parts: Its products, each of which takes the values and scales of two operands.
        may_fuse: If false, it always runs as the simpler ops.
    """

    native_backends = ("cuda",)

    parts: tuple[BlockwiseGemm, ...]
    may_fuse: bool = dataclasses.field(default=True, kw_only=True)

    @abc.abstractmethod
    def positions(self, part: int) -> Sequence[int]:
        """Where that part's four operands are among the op's."""

    @abc.abstractmethod
    def kernel(self, *operands: Any) -> list[jax.Array]:
        """The op as one custom call."""

    def fuses(self, *operands: Shaped) -> bool:
        """Whether the kernel can serve one device's operands."""
        for part, own in self.with_operands(operands):
            (x, x_scales, w, w_scales), types = own, jax.eval_shape(part.problem, *own)
            one_weight = math.prod(w.shape[:-2] + w_scales.shape[:-2]) == 1
            same_tokens = x.shape[:-1] == x_scales.shape[:-1] == operands[0].shape[:-1]
            sizes = math.prod(x.shape[:-1]), *types.b.shape[-2:]
            fits = min(sizes) > 0 and max(sizes) <= LONGEST_AXIS and sizes[1] % K_MULTIPLE == 0
            if not (one_weight and same_tokens and fits and _has_kernel(types.a, types.b)):
                return False
        return True

    def columns(self, n: int) -> int:
        """How many columns the kernel's tiles cover, if each weight has n."""
        return n

    def pays(self, *operands: Shaped) -> bool:
        """Whether the kernel's one tile shape fills the GPU."""
        part, own = self.with_operands(operands)[0]
        *tokens, n = part.results(*own)[0].shape
        tiles = math.prod(tokens) / CLUSTER_TILE, self.columns(n) / CLUSTER_TILE
        clusters = multiprocessor_count() // 2
        waves = math.ceil(math.prod(map(math.ceil, tiles)) / clusters)
        return math.prod(tiles) >= LEAST_FILL * waves * clusters

    def with_operands(self, operands: Sequence[Any]) -> list[tuple[BlockwiseGemm, list[Any]]]:
        return [(p, [operands[at] for at in self.positions(i)]) for i, p in enumerate(self.parts)]

    def products_on_shards(self, plan: Plan, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Each part's own result, summed across devices."""
        signature = self.signature()
        pairs = self.with_operands(plan.windows(signature, operands))
        shards = (plan.cropped(signature.results[0], part(*own)[0]) for part, own in pairs)
        # XLA could skip the rounding of these, though the kernel does not.
        return [self.summed(plan, lax.optimization_barrier(shard)) for shard in shards]

    def flops_of_parts(self, *operands: Shaped) -> int:
        return sum(part.flops(*own) for part, own in self.with_operands(operands))

    def factors(self, *operands: jax.Array) -> list[Factor]:
        return [
            factor._replace(position=self.positions(i)[factor.position])
            for i, (part, own) in enumerate(self.with_operands(operands))
            for factor in part.factors(*own)
        ]

    def on_platform(self, platform: str) -> Self:
        return Op.on_platform(self, platform)

    def for_export(self) -> Self:
        # A list of custom calls that was written for an earlier release lacks the fused ones.
        return dataclasses.replace(self, may_fuse=False)

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        if not (self.may_fuse and self.backend in ("auto", "cuda") and self.fuses(*operands)):
            return self.expand(*operands)
        is_fused = self.backend == "cuda" or self.pays(*operands)
        return self.kernel(*operands) if is_fused else self.expand(*operands)

    def matrices(
        self, operands: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[tuple[int, ...]]]:
        """The parts' operands as the handlers take them, and their layouts."""

        def as_matrix(q: Quantized) -> Quantized:
            return padded(jax.tree.map(lambda a: a.reshape(1, -1, a.shape[-1]), q), 1, K_MULTIPLE)

        arrays = list(operands)
        layouts: list[tuple[int, ...]] = [(0,)] * len(operands)
        for i, (part, own) in enumerate(self.with_operands(operands)):
            problem = part.problem(*own)
            pair = as_matrix(problem.a), as_matrix(problem.b)
            found = zip(self.positions(i), jax.tree.leaves(pair), layouts_of(*pair), strict=True)
            for at, array, layout in found:
                arrays[at], layouts[at] = array, layout
        return arrays, layouts


def _has_kernel(a: Quantized, b: Quantized) -> bool:
    return a.block == ROW and b.values.dtype == E4M3 and (b.block == TILE or a.values.dtype == E4M3)
