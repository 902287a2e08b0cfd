"""The product that gives a SwiGLU's dh, with the quantized gradients of gate and up from it."""

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax import lax

from jaxbf16._core.dtypes import BF16, E4M3, Shaped
from jaxbf16._core.quantized import BLOCK, ROW_MAJOR, blocking_code
from jaxbf16._ops.gemm.fused import FusedGemm
from jaxbf16._ops.op import Result
from jaxbf16._ops.quantize_swiglu import QuantizeSwiglu
from jaxbf16._sharding.latency import gemm_call
from jaxbf16._sharding.plan import Plan, Signature


@dataclasses.dataclass(frozen=True)
class SwigluGradientGemm(FusedGemm):
    """Takes the values and scales of dy and of the last weight, and then gate and up.

    It gives what `quantizer` makes of gate, up and dh, which is the product. That must be both
    gradients in 1x128 and in 128x1 blocks, so the last token axis must have whole blocks.
    """

    name = "swiglu_gradient_gemm"

    quantizer: QuantizeSwiglu

    def positions(self, part: int) -> Sequence[int]:
        return range(4)

    def signature(self) -> Signature:
        own = self.parts[0].signature()
        [hidden], count = own.results, len(self.quantizer.signature().results)
        blocked = [*own.blocked, str(hidden[-2])]
        operands = [*own.operands, hidden, hidden]
        return own._replace(operands=operands, results=[hidden] * count, blocked=blocked)

    def results(self, *operands: Shaped) -> list[Result]:
        dh = jax.ShapeDtypeStruct(*self.parts[0].results(*operands[:4])[0])
        return self.quantizer.results(*operands[4:], dh)

    def hidden_arrays(self, *operands: jax.Array) -> list[jax.Array]:
        """The quantizer's operands."""
        # XLA could skip the rounding of dh, though the kernel does not.
        return [*operands[4:], *lax.optimization_barrier(self.parts[0](*operands[:4]))]

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        return self.quantizer(*self.hidden_arrays(*operands))

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        if not (plan.reduced or plan.cuts):
            return self.run(*operands)
        # The epilogue must wait for the other devices' sums, or for their maxima.
        [dh] = self.products_on_shards(plan, operands)
        return self.quantizer.across(plan.cuts_along("n"), *operands[4:], dh)

    def fuses(self, *operands: Shaped) -> bool:
        (dy, *_, gate, up), shape = operands, self.results(*operands)[0].shape
        formats = {dy.dtype, *(own.dtype for own in self.quantizer.quantizers)}
        one_matrix = math.prod(shape[: -1 - self.quantizer.row_ndim]) == 1
        whole_tiles = gate.shape == up.shape == shape and shape[-1] % BLOCK == 0
        has_types = formats == {E4M3} and gate.dtype == BF16
        return has_types and one_matrix and whole_tiles and super().fuses(*operands)

    def kernel(self, *operands: jax.Array) -> list[jax.Array]:
        quantizer, (arrays, layouts) = self.quantizer, self.matrices(operands)
        gate, up = (x.reshape(1, -1, x.shape[-1]) for x in operands[4:])
        product = quantizer.of_product.column_major if quantizer.of_product else None
        outputs = gemm_call(
            "jaxbf16_swiglu_gradient_gemm",
            [jax.ShapeDtypeStruct(*result) for result in quantizer.results(gate)],
            self.flops_of_parts(*operands),
            input_layouts=[*layouts[:4], ROW_MAJOR, ROW_MAJOR],
            output_layouts=[layout for own in quantizer.quantizers for layout in own.layouts],
        )(
            *arrays[:4],
            gate,
            up,
            product=blocking_code(product),
            power_of_two=quantizer.power_of_two,
        )
        pairs = zip(outputs, self.results(*operands), strict=True)
        return [y.reshape(like.shape) for y, like in pairs]
