"""The GEMMs for a weight's gradient, which contract several token axes.

Flattening those axes would move an array that is sharded along any but the first. So these ops
keep them apart, and each device flattens its own tokens.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.dtypes import F32, Shaped
from jaxbf16._core.quantized import ROW, TILE, Block, Quantized, scales_shape
from jaxbf16._ops.gemm.fp8 import BlockwiseGemm
from jaxbf16._ops.gemm.into_stack import add_product
from jaxbf16._ops.gemm.problem import Epilogue, Problem
from jaxbf16._ops.measure import measure, stored_factor
from jaxbf16._ops.op import Composite, Factor, Gemm, Output, Result
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.totals import COUNT, Totals
from jaxbf16._sharding.plan import Plan, Signature, numbered

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class OverTokens(Gemm):
    """The base of those GEMMs. It gives `[*batch, K, N]`, or `[*batch, N, K]` if `transposed`."""

    gives_activation, can_add = False, True

    token_ndim: int
    transposed: bool

    @property
    def tokens(self) -> tuple[str, ...]:
        return numbered("token", range(self.token_ndim))

    def swapped(self) -> Self:
        """The GEMM whose result is the transpose of this one's."""
        spec = self.output.spec and (*self.output.spec[:-2], *self.output.spec[:-3:-1])
        output = dataclasses.replace(self.output, spec=spec)
        return dataclasses.replace(self, output=output, transposed=not self.transposed)

    def _in_order(self, of_x: T, of_dy: T) -> tuple[T, T]:
        return (of_dy, of_x) if self.transposed else (of_x, of_dy)

    def _results(self, operands: Sequence[Shaped], k: int, n: int) -> list[Result]:
        batch = jnp.broadcast_shapes(*(x.shape[: -self.token_ndim - 1] for x in operands))
        return [Result((*batch, *self._in_order(k, n)), self.output.dtype)]


@dataclasses.dataclass(frozen=True)
class WgradGemm(OverTokens, BlockwiseGemm):
    """Takes the values and scales of `x[*batch, K, *tokens]`, then of `dy[*batch, N, *tokens]`.

    Blocks run along the last token axis, which holds a whole number of them if there are others.

    Attributes:
        x_block: The blocks of x over (tokens, K): 128x1 or 128x128. Those of dy are 128x1.
    """

    name = "wgrad_gemm"

    x_block: Block

    def signature(self) -> Signature:
        x, dy = ["k", *self.tokens], ["n", *self.tokens]
        tiled = ["k"] if self.x_block == TILE else []
        result, blocked = self._in_order("k", "n"), [self.tokens[-1], *tiled]
        return Signature([x, x, dy, dy], [result], blocked, may_cut=tiled)

    def results(self, *operands: Shaped) -> list[Result]:
        k, _, n, _ = (x.shape[-self.token_ndim - 1] for x in operands)
        return self._results(operands, k, n)

    def factors(self, *operands: jax.Array) -> list[Factor]:
        return [
            stored_factor("x", 1, self.backend, lambda: self._flattened(operands)[0]),
            stored_factor("dy", 3, self.backend, lambda: self._flattened(operands)[1]),
        ]

    def problem(self, *operands: jax.Array) -> Problem:
        return Problem(*self._in_order(*self._flattened(operands)), Epilogue(self.output.dtype))

    def add_to(self, stack: jax.Array, index: jax.Array, *operands: jax.Array) -> jax.Array:
        return add_product(self.backend, stack, index, *self._in_order(*self._flattened(operands)))

    def _flattened(self, operands: Sequence[jax.Array]) -> tuple[Quantized, Quantized]:
        flat = [lax.collapse(x, -self.token_ndim) for x in operands]
        return Quantized(flat[0], flat[1], self.x_block[::-1]), Quantized(flat[2], flat[3], ROW)


@dataclasses.dataclass(frozen=True)
class QuantizingWgrad(OverTokens, Composite):
    """Takes `x[*batch, *tokens, K]` and `dy[*batch, *tokens, N]`. Blocks start anew at a shard.

    Attributes:
        quantizers: For x and for dy. Each writes one layout, the column-major one.
    """

    name = "quantizing_wgrad"

    quantizers: tuple[Quantize, Quantize]

    def signature(self) -> Signature:
        operands = [[*self.tokens, "k"], [*self.tokens, "n"]]
        blocked = ["k"] if self.quantizers[0].column_major == TILE else []
        return Signature(operands, [self._in_order("k", "n")], blocked)

    def results(self, x: Shaped, dy: Shaped) -> list[Result]:
        return self._results((x, dy), x.shape[-1], dy.shape[-1])

    def factors(self, *operands: jax.Array) -> list[Factor]:
        def totals(i: int) -> Totals:
            return Totals(
                *MeasureTokens(self.backend, self.quantizers[i], self.token_ndim)(operands[i])
            )

        return [Factor(name, i, functools.partial(totals, i)) for i, name in enumerate(("x", "dy"))]

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        gemm, quantized = self._quantized(operands)
        return gemm(*quantized)

    def add_to(self, stack: jax.Array, index: jax.Array, *operands: jax.Array) -> jax.Array:
        gemm, quantized = self._quantized(operands)
        return gemm.add_to(stack, index, *quantized)

    def _quantized(self, operands: Sequence[jax.Array]) -> tuple[WgradGemm, list[jax.Array]]:
        """The GEMM that one device runs, and its operands."""
        x, dy = (
            quantizer.apply(flatten_tokens(array, self.token_ndim))[0]
            for quantizer, array in zip(self.quantizers, operands, strict=True)
        )
        op = WgradGemm(self.backend, Output(self.output.dtype), 1, self.transposed, x.block)
        return op, jax.tree.leaves((x.mT, dy.mT))


@dataclasses.dataclass(frozen=True)
class MeasureTokens(Composite):
    """Takes an operand of `QuantizingWgrad`, and gives the `Totals` of each device's own blocks.

    Those have no shape across devices, so the totals are shared out among the 1x128 blocks.
    """

    name = "measure_tokens"

    quantizer: Quantize
    token_ndim: int

    def signature(self) -> Signature:
        labels = [*numbered("token", range(self.token_ndim)), "c"]
        may_cut = "" if self.quantizer.column_major == TILE else "c"
        return Signature([labels], [labels] * COUNT, blocked="c", may_cut=may_cut)

    def results(self, x: Shaped) -> list[Result]:
        return [Result(scales_shape(x.shape, ROW), F32)] * COUNT

    def expand(self, x: jax.Array) -> Totals:
        [totals] = measure(self.quantizer, flatten_tokens(x, self.token_ndim))
        return totals.shared_among(scales_shape(x.shape, ROW))

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Totals:
        totals = self.expand(*operands)
        if not (cut := plan.cuts.get("c")):
            return totals
        shape = *totals.amax.shape[:-1], cut.blocks
        return totals.merged().merged_across(cut.axes).shared_among(shape)


def flatten_tokens(x: jax.Array, token_ndim: int) -> jax.Array:
    """`x[*batch, *tokens, C]` with one token axis."""
    tokens = x.shape[-token_ndim - 1 : -1]
    return x.reshape(*x.shape[: -token_ndim - 1], math.prod(tokens), x.shape[-1])
