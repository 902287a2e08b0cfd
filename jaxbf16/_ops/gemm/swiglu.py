"""A SwiGLU's first two products, with the quantized `silu(gate) * up` from their epilogue."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxbf16._core.dtypes import BF16, E4M3, Shaped
from jaxbf16._core.quantized import ROW_MAJOR
from jaxbf16._ops.gemm.fused import FusedGemm
from jaxbf16._ops.op import Result
from jaxbf16._ops.quantize_swiglu import QuantizeSwiglu
from jaxbf16._runtime import compat
from jaxbf16._sharding.cuts import Cuts
from jaxbf16._sharding.latency import gemm_call
from jaxbf16._sharding.plan import Plan, Signature


@dataclasses.dataclass(frozen=True)
class SwigluGemm(FusedGemm):
    """Takes the values and scales of x, of the gate's weight and of up's.

    It gives the two products if it `keeps_products`, and then what `quantizer` makes of them, if it
    has one. That must be in 1x128 blocks alone.
    """

    name = "swiglu_gemm"

    quantizer: QuantizeSwiglu | None
    keeps_products: bool = True

    def positions(self, part: int) -> Sequence[int]:
        return 0, 1, 2 + 2 * part, 3 + 2 * part

    def signature(self) -> Signature:
        gate, up = (part.signature() for part in self.parts)
        count = 2 * (self.keeps_products + bool(self.quantizer))
        operands = [*gate.operands, *up.operands[2:]]
        return gate._replace(operands=operands, results=[*gate.results] * count)

    def results(self, *operands: Shaped) -> list[Result]:
        shapes = (part.results(*own)[0].shape for part, own in self.with_operands(operands))
        product = jax.ShapeDtypeStruct(jnp.broadcast_shapes(*shapes), self.output.dtype)
        hidden = self.quantizer.results(product) if self.quantizer else []
        return [Result(product.shape, product.dtype)] * 2 * self.keeps_products + hidden

    def products(self, *operands: jax.Array) -> list[jax.Array]:
        return [part(*own)[0] for part, own in self.with_operands(operands)]

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        return self._from_products(self.products(*operands), Cuts())

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        if not (plan.reduced or plan.cuts):
            return self.run(*operands)
        # The epilogue must wait for the other devices' sums, or for their maxima.
        return self._from_products(self.products_on_shards(plan, operands), plan.cuts_along("n"))

    def _from_products(self, products: Sequence[jax.Array], cuts: Cuts) -> list[jax.Array]:
        hidden = self.quantizer.across(cuts, *products) if self.quantizer else []
        return [*jnp.broadcast_arrays(*products)] * self.keeps_products + hidden

    def fuses(self, *operands: Shaped) -> bool:
        formats = operands[0].dtype, self.quantizer and self.quantizer.dtype, self.output.dtype
        return formats == (E4M3, E4M3, BF16) and super().fuses(*operands)

    def columns(self, n: int) -> int:
        return 2 * n

    def kernel(self, *operands: jax.Array) -> list[jax.Array]:
        assert self.quantizer
        results, (arrays, layouts) = self.results(*operands), self.matrices(operands)
        types = [jax.ShapeDtypeStruct((1, math.prod(s[:-1]), s[-1]), t) for s, t in results]
        values, scales, *products = gemm_call(
            "jaxbf16_swiglu_gemm",
            types[-2:] + types[:-2],
            self.flops_of_parts(*operands),
            input_layouts=layouts,
            output_layouts=self.quantizer.layouts + [ROW_MAJOR] * len(types[:-2]),
        )(*arrays, power_of_two=self.quantizer.power_of_two)
        pairs = zip([*products, values, scales], results, strict=True)
        return [y.reshape(like.shape) for y, like in pairs]


def _drop_unused_results(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """A forward pass may need no products, and one that `checkpoint` repeats needs only those."""
    needed = [any(used)] * len(eqn.invars)
    if not any(used):
        return needed, None
    if len(used) == 2 or (any(used[:2]) and any(used[2:])):
        return needed, eqn
    if any(used[:2]):
        op, kept = dataclasses.replace(eqn.params["op"], quantizer=None), eqn.outvars[:2]
    else:
        op, kept = dataclasses.replace(eqn.params["op"], keeps_products=False), eqn.outvars[2:]
    return needed, eqn.replace(params={**eqn.params, "op": op}, outvars=kept)


compat.register_dce_rule(SwigluGemm.primitive, _drop_unused_results)
