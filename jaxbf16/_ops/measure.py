"""Measures what quantizing does to each block of an array, for `monitor`."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.dtypes import E5M2, F32, Shaped
from jaxbf16._core.quantized import (
    ROW,
    Quantized,
    blocking_code,
    in_blocks,
    scales_shape,
    spread,
)
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.op import Factor, Op, Result
from jaxbf16._ops.quantize import SMALLEST_SCALE, Quantize
from jaxbf16._ops.totals import COUNT, Totals, squared_ratio
from jaxbf16._runtime.backends import Backend
from jaxbf16._sharding.cuts import Cuts
from jaxbf16._sharding.plan import Plan, Signature


def measure(quantizer: Quantize, x: jax.Array) -> list[Totals]:
    """For each of the quantizer's layouts, totals in the shape of its scales."""
    blocks = tuple(dict.fromkeys(quantizer.blocks))  # The layout does not change a block's numbers.
    second = blocks[1] if len(blocks) > 1 else None
    plain = Quantize(quantizer.backend, quantizer.dtype, quantizer.power_of_two, blocks[0], second)
    results = Measure(quantizer.backend, plain)(lax.stop_gradient(x))
    by_block = {block: Totals(*results[COUNT * i :][:COUNT]) for i, block in enumerate(blocks)}
    return [by_block[block] for block in quantizer.blocks]


def stored_factor(name: str, position: int, backend: Backend, q: Callable[[], Quantized]) -> Factor:
    """An operand that a GEMM gets in FP8. What quantizing did to it can no longer be seen."""

    def totals() -> Totals:
        own = q()
        quantizer = Quantize(
            "xla" if backend == "xla" else "auto", own.values.dtype, True, own.block
        )
        [whole] = measure(quantizer, dequantize(own))
        return whole._replace(error=0 * whole.error, underflow=0 * whole.underflow)

    return Factor(name, position, totals)


@dataclasses.dataclass(frozen=True)
class Measure(Op):
    """Takes `x[..., R, C]`, and gives the arrays of `Totals` for each of the quantizer's blocks."""

    name = "measure"
    native_backends = ("cuda",)

    quantizer: Quantize

    def signature(self) -> Signature:
        return self.quantizer.signature()._replace(
            results=["rc"] * COUNT * len(self.quantizer.blocks)
        )

    def results(self, x: Shaped) -> list[Result]:
        shapes = [scales_shape(x.shape, block) for block in self.quantizer.blocks]
        return [Result(shape, F32) for shape in shapes for _ in range(COUNT)]

    def xla(self, x: jax.Array) -> list[jax.Array]:
        return self._across(Cuts(), x)

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        return self._across(plan.cuts_along("rc"), *operands) if plan.cuts else self.run(*operands)

    def _across(self, cuts: Cuts, x: jax.Array) -> list[jax.Array]:
        results: list[jax.Array] = []
        for block in self.quantizer.blocks:
            within = cuts.within(block)
            values, scales = self.quantizer.encode(window := within.pad(x), block, within)
            # XLA could skip the rounding that made x, though `Quantize` does not.
            exact = lax.optimization_barrier(window).astype(F32)
            totals = Totals(*_compare(exact, Quantized(values, within.own(scales), block)))
            for axis, cut in within.items():
                parts = Totals(*(cut.gather(own, axis) for own in totals))
                merged = parts.merged_by(cut.gathered_blocks, cut.blocks)
                totals = Totals(*(jnp.moveaxis(own, 0, axis) for own in merged))
            results += totals
        return results

    def cuda(self, x: jax.Array) -> list[jax.Array]:
        blocks = self.quantizer.blocks
        stacked = x.reshape(1 if blocks == [ROW] else math.prod(x.shape[:-2]), -1, x.shape[-1])
        results = jax.ffi.ffi_call(
            "jaxbf16_measure",
            [jax.ShapeDtypeStruct((COUNT, *scales_shape(stacked.shape, b)), F32) for b in blocks],
            output_layouts=[(0, 1, 3, 2) if block == ROW else (0, 1, 2, 3) for block in blocks],
        )(
            stacked,
            first=blocking_code(blocks[0]),
            second=blocking_code(blocks[1] if blocks[1:] else None),
            e5m2=self.quantizer.dtype == E5M2,
            power_of_two=self.quantizer.power_of_two,
        )
        pairs = zip(results, blocks, strict=True)
        return [own.reshape(scales_shape(x.shape, b)) for totals, b in pairs for own in totals]


def _compare(x: jax.Array, q: Quantized) -> Sequence[jax.Array]:
    """The fields of `Totals` for each block of q, which was quantized from x."""
    is_nonzero, is_finite = ~(abs(x) < SMALLEST_SCALE), jnp.isfinite(x)
    exact, rounded = x * spread(1 / q.scales, q.block, x.shape), q.values.astype(F32)
    amax = in_blocks(jnp.where(is_finite & is_nonzero, abs(x), 0), q.block).max((-3, -1))
    terms = (exact - rounded) ** 2, exact**2, is_nonzero, is_nonzero & (rounded == 0), ~is_finite
    error, norm, *counts = (in_blocks(t.astype(F32), q.block).sum((-3, -1)) for t in terms)
    to_amax, is_sound = squared_ratio(q.scales, amax), jnp.isfinite(q.scales)
    return [amax, *(jnp.where(is_sound, own * to_amax, 0) for own in (error, norm)), *counts]
