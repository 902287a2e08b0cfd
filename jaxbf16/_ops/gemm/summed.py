"""The sum of several products: the dx of an input that they share, or a dw over chunks."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxbf16._core.dtypes import F32, Shaped
from jaxbf16._core.quantized import blocking_code
from jaxbf16._ops.gemm.fused import FusedGemm
from jaxbf16._ops.op import Output, Result
from jaxbf16._sharding.latency import gemm_call
from jaxbf16._sharding.plan import Signature

MOST_TERMS = 4  # `kMaxTerms` in xla_ffi/kernels/sm90_gemm/problem.h.


@dataclasses.dataclass(frozen=True)
class SummedGemm(FusedGemm):
    """Takes the operands of each part in turn, and adds the products in float32.

    The contracted axes are sharded alike, so on a mesh they should have one size.
    """

    name = "summed_gemm"

    def positions(self, part: int) -> Sequence[int]:
        return range(4 * part, 4 * part + 4)

    def signature(self) -> Signature:
        operands = [labels for part in self.parts for labels in part.signature().operands]
        return self.parts[0].signature()._replace(operands=operands)

    def results(self, *operands: Shaped) -> list[Result]:
        shapes = (part.results(*own)[0].shape for part, own in self.with_operands(operands))
        return [Result(jnp.broadcast_shapes(*shapes), self.output.dtype)]

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        terms = (
            dataclasses.replace(part, output=Output(F32))(*own)[0]
            for part, own in self.with_operands(operands)
        )
        return [functools.reduce(jnp.add, terms).astype(self.output.dtype)]

    def kernel(self, *operands: jax.Array) -> list[jax.Array]:
        [(shape, dtype)], (arrays, layouts) = self.results(*operands), self.matrices(operands)
        out = jax.ShapeDtypeStruct((1, math.prod(shape[:-1]), shape[-1]), dtype)
        flops = self.flops_of_parts(*operands)
        call = gemm_call("jaxbf16_summed_gemm", out, flops, input_layouts=layouts)
        block = jax.eval_shape(self.parts[0].problem, *operands[:4]).b.block
        return [call(*arrays, w_blocking=blocking_code(block)).reshape(shape)]
