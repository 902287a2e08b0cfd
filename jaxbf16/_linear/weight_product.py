"""The product of tokens with an FP8 weight: the forward pass, and dx."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxbf16._ops.checks import DType
from jaxbf16._ops.fp8_gemm import Fp8Gemm
from jaxbf16._ops.op import Output, Product, Result
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.quantized import ROW, TILE
from jaxbf16._ops.sharding.plan import Signature


@dataclasses.dataclass(frozen=True)
class WeightProduct(Product):
    """Takes `x[*batch, *tokens, K]`, then the values and scales of `w[*batch, N, K]`.

    XLA gathers an array once for two products only if both take that very array. So w can come as
    its bits, and `swapped`, as `[*batch, K, N]`. And x can come unquantized, with a `quantizer`;
    otherwise it comes as values and scales.
    """

    name = "weight_product"
    native_backends = Fp8Gemm.native_backends

    token_ndim: int
    w_dtype: DType
    swapped: bool
    quantizer: Quantize | None

    def signature(self) -> Signature:
        tokens, w = token_labels(self.token_ndim), "kn" if self.swapped else "nk"
        x = [[*tokens, "k"]] * (1 if self.quantizer else 2)
        return Signature([*x, w, w], [[*tokens, "n"]], blocked="kn")

    def results(self, *operands: Any) -> list[Result]:
        x, w = operands[0], operands[-2]
        batch = jnp.broadcast_shapes(*(a.shape[: w.ndim - 2] for a in operands))
        n = w.shape[-1 if self.swapped else -2]
        return [Result((*batch, *x.shape[len(batch) : -1], n), self.output.dtype)]

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        rows = self.quantizer(operands[0]) if self.quantizer else operands[:2]
        w = [operands[-2].view(self.w_dtype), operands[-1]]
        w = [_over_tokens(a.mT if self.swapped else a, self.token_ndim) for a in w]
        return Fp8Gemm(self.backend, Output(self.output.dtype), (ROW, TILE))(*rows, *w)

    native = xla  # `Fp8Gemm` follows the back end that was chosen.


def token_labels(token_ndim: int) -> list[str]:
    return [f"token{i}" for i in range(token_ndim)]


def _over_tokens(w: jax.Array, token_ndim: int) -> jax.Array:
    """Gives a weight axes of size 1, to broadcast over all token axes but the last."""
    return jnp.expand_dims(w, range(w.ndim - 2, w.ndim - 3 + token_ndim))
