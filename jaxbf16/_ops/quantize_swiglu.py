"""Quantizes a SwiGLU's product, or its gradients, without storing them wide."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxbf16._core.dtypes import BF16, E5M2, F32, Shaped
from jaxbf16._core.quantized import blocking_code
from jaxbf16._ops.op import Result
from jaxbf16._ops.quantize import Quantize
from jaxbf16._sharding.plan import Signature


def swiglu_terms(gate: jax.Array, up: jax.Array, *dh: jax.Array) -> list[jax.Array]:
    """`h = silu(gate) * up`, or given dh, the gradients of gate and up. Each is rounded once."""
    g, u, *d = (x.astype(F32) for x in (gate, up, *dh))
    s = jax.nn.sigmoid(g)
    terms = [d[0] * u * (s * (1 + g * (1 - s))), d[0] * (g * s)] if d else [g * s * u]
    return [term.astype(gate.dtype) for term in terms]


@dataclasses.dataclass(frozen=True)
class QuantizeSwiglu(Quantize):
    """Takes the arguments of `swiglu_terms`, and gives what `Quantize` would for each term.

    Attributes:
        of_product: With the two gradients, this can quantize `silu(gate) * up` too, column-major.
    """

    name = "quantize_swiglu"

    terms: int = 1
    of_product: Quantize | None = None

    @classmethod
    def like(cls, op: Quantize, **own: Any) -> "QuantizeSwiglu":
        return cls(**vars(op), **own)

    @property
    def quantizers(self) -> list[Quantize]:
        return [self.plain()] * self.terms + ([self.of_product] if self.of_product else [])

    @property
    def further_results(self) -> int:
        return 2 if self.of_product else 0

    def signature(self) -> Signature:
        of_each = [own.signature() for own in self.quantizers]
        blocked = sorted({label for own in of_each for label in own.blocked})
        results = [labels for own in of_each for labels in own.results]
        return Signature(["rc"] * (self.terms + 1), results, blocked, may_cut=blocked)

    def results(self, *operands: Shaped) -> list[Result]:
        term = jax.ShapeDtypeStruct(jnp.broadcast_shapes(*(x.shape for x in operands)), BF16)
        return [result for own in self.quantizers for result in own.results(term)]

    def sources(self, *operands: jax.Array) -> list[jax.Array]:
        arrays = jnp.broadcast_arrays(*operands)
        return swiglu_terms(*arrays) + (swiglu_terms(*arrays[:2]) if self.of_product else [])

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        pairs = zip(self.quantizers, self.sources(*operands), strict=True)
        return [part for own, term in pairs for part in own.xla(term)]

    def cuda(self, *operands: jax.Array) -> list[jax.Array]:
        if operands[0].dtype != BF16:
            pairs = zip(self.quantizers, self.sources(*operands), strict=True)
            return [
                part
                for own, term in pairs
                for part in dataclasses.replace(own, row_ndim=self.row_ndim).cuda(term)
            ]
        return self._custom_call(
            "jaxbf16_quantize_swiglu",
            *jnp.broadcast_arrays(*operands),
            product=blocking_code(self.of_product.column_major if self.of_product else None),
            product_in_e5m2=bool(self.of_product and self.of_product.dtype == E5M2),
        )
