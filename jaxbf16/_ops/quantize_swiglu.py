"""Quantizes a SwiGLU's product, or its gradients, without storing them wide."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxbf16._core.dtypes import BF16, F32, Shaped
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
    """Takes the arguments of `swiglu_terms`, and gives what `Quantize` would for each term."""

    name = "quantize_swiglu"

    terms: int = 1

    def signature(self) -> Signature:
        one = super().signature()
        return one._replace(operands=["rc"] * (self.terms + 1), results=[*one.results] * self.terms)

    def results(self, *operands: Shaped) -> list[Result]:
        shape = jnp.broadcast_shapes(*(x.shape for x in operands))
        return super().results(jax.ShapeDtypeStruct(shape, BF16)) * self.terms

    def sources(self, *operands: jax.Array) -> list[jax.Array]:
        return swiglu_terms(*jnp.broadcast_arrays(*operands))

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        return [part for term in self.sources(*operands) for part in self._plain().xla(term)]

    def cuda(self, *operands: jax.Array) -> list[jax.Array]:
        arrays = jnp.broadcast_arrays(*operands)
        if arrays[0].dtype == BF16:
            return self._custom_call("jaxbf16_quantize_swiglu", *arrays)
        return [part for term in swiglu_terms(*arrays) for part in self._plain().cuda(term)]

    @classmethod
    def like(cls, op: Quantize, terms: int = 1) -> "QuantizeSwiglu":
        return cls(**vars(op), terms=terms)

    def _plain(self) -> Quantize:
        return Quantize(**{name: value for name, value in vars(self).items() if name != "terms"})
