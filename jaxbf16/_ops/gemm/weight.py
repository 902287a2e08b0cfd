"""The GEMM of tokens with an FP8 weight: a layer's forward product, and its dx."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxbf16._core.dtypes import DType, Shaped
from jaxbf16._core.quantized import ROW, TILE, Quantized
from jaxbf16._core.symbolic import is_at_most
from jaxbf16._ops.gemm import sm90
from jaxbf16._ops.gemm.fp8 import FEW_ROWS, BlockwiseGemm
from jaxbf16._ops.gemm.problem import Epilogue, Problem
from jaxbf16._ops.measure import measure, stored_factor
from jaxbf16._ops.op import Factor, Result
from jaxbf16._ops.quantize import Quantize
from jaxbf16._runtime.backends import Backend
from jaxbf16._sharding.plan import Plan, Signature, numbered


@dataclasses.dataclass(frozen=True)
class WeightGemm(BlockwiseGemm):
    """Takes `x[*batch, *tokens, K]`, then the values and scales of `w[*batch, N, K]`.

    XLA gathers an array once for two products only if both take that very array. So w can come as
    its bits, and `swapped`, as `[*batch, K, N]`.

    Attributes:
        quantizer: With one, x comes unquantized. Otherwise it comes as values and scales.
        batch_invariant: Whether a token's bits must not depend on the other tokens.
    """

    name = "weight_gemm"

    token_ndim: int
    w_dtype: DType
    swapped: bool
    quantizer: Quantize | None
    batch_invariant: bool = False

    def signature(self) -> Signature:
        tokens, w = numbered("token", range(self.token_ndim)), "kn" if self.swapped else "nk"
        x = [[*tokens, "k"]] * (1 if self.quantizer else 2)
        return Signature(
            [*x, w, w],
            [[*tokens, "n"]],
            blocked="kn",
            may_cut="kn",
            batch_invariant=self.batch_invariant,
        )

    def results(self, *operands: Shaped) -> list[Result]:
        x, w = operands[0], operands[-2]
        batch = jnp.broadcast_shapes(*(a.shape[: w.ndim - 2] for a in operands))
        n = w.shape[-1 if self.swapped else -2]
        return [Result((*batch, *x.shape[len(batch) : -1], n), self.output.dtype)]

    def factors(self, *operands: jax.Array) -> list[Factor]:
        x = operands[0]
        w = stored_factor("w", len(operands) - 1, self.backend, lambda: self._weight(operands))
        if quantizer := self.quantizer:
            return [Factor("x", 0, lambda: measure(quantizer, x)[0]), w]
        return [stored_factor("x", 1, self.backend, lambda: Quantized(x, operands[1], ROW)), w]

    def problem(self, *operands: jax.Array) -> Problem:
        values, scales = self.quantizer(operands[0]) if self.quantizer else operands[:2]
        w = self._weight(operands)
        # The weight broadcasts over all token axes but the last.
        batch_ndim = len(w.shape) - 2
        tokens = range(batch_ndim, batch_ndim + self.token_ndim - 1)
        w = jax.tree.map(lambda a: jnp.expand_dims(a, tokens), w)
        return Problem(
            Quantized(values, scales, ROW),
            w,
            Epilogue(self.output.dtype),
            batch_invariant=self.batch_invariant,
        )

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        if not (self.quantizer and "k" in plan.cuts):
            return super().run_on_shards(plan, *operands)
        x, of_x = self.quantizer.across(plan.cuts_along("k"), operands[0]), plan.operands[0]
        plan = plan._replace(operands=[of_x, (*of_x[:-1], ()), *plan.operands[1:]])
        return dataclasses.replace(self, quantizer=None).run_on_shards(plan, *x, *operands[1:])

    def cuda(self, *operands: jax.Array) -> list[jax.Array]:
        if not (self.quantizer and (tokens := self._few_tokens(operands))):
            return super().cuda(*operands)
        x = operands[0]
        w = jax.tree.map(lambda a: a.reshape(-1, *a.shape[-2:]), self._weight(operands))
        stacked = x.reshape(-1, tokens, x.shape[-1])
        y = sm90.quantize_and_multiply(
            self.quantizer, stacked, w, self.output.dtype, self.batch_invariant
        )
        return [y.reshape(*x.shape[:-1], -1)]

    def fastest(self, *operands: Shaped) -> Backend:
        is_one_call = self.quantizer and self._few_tokens(operands)
        return "cuda" if is_one_call or self.batch_invariant else super().fastest(*operands)

    def _few_tokens(self, operands: Sequence[Shaped]) -> int | None:
        """How many tokens meet each matrix of w, if the GEMM's own call can quantize them."""
        x, values, scales = operands
        batch = values.shape[:-2]
        # Batch axes after w's last real one make more tokens.
        ndim = max((axis + 1 for axis, size in enumerate(batch) if size != 1), default=0)
        tokens = math.prod(x.shape[ndim:-1])
        one_x_for_each_w = x.shape[:ndim] == batch[:ndim] and scales.shape[:-2] == batch
        return tokens if one_x_for_each_w and is_at_most(tokens, FEW_ROWS) else None

    def _weight(self, operands: Sequence[jax.Array]) -> Quantized:
        """w as `[*batch, N, K]`."""
        w = Quantized(operands[-2].view(self.w_dtype), operands[-1], TILE)
        return w.mT if self.swapped else w
