"""The product of tokens with an FP8 weight: the forward pass, and dx."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxbf16._ops import cuda_gemm
from jaxbf16._ops.checks import DType
from jaxbf16._ops.fp8_gemm import Fp8Gemm
from jaxbf16._ops.op import Output, Product, Result
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.quantized import ROW, TILE, Quantized
from jaxbf16._ops.sharding.plan import Signature, numbered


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
        tokens, w = numbered("token", range(self.token_ndim)), "kn" if self.swapped else "nk"
        x = [[*tokens, "k"]] * (1 if self.quantizer else 2)
        return Signature([*x, w, w], [[*tokens, "n"]], blocked="kn")

    def results(self, *operands: Any) -> list[Result]:
        x, w = operands[0], operands[-2]
        batch = jnp.broadcast_shapes(*(a.shape[: w.ndim - 2] for a in operands))
        n = w.shape[-1 if self.swapped else -2]
        return [Result((*batch, *x.shape[len(batch) : -1], n), self.output.dtype)]

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        return self._in_steps(*operands)

    def native(self, *operands: jax.Array) -> list[jax.Array]:
        x, w = operands[0], self._weight(operands)
        batch = w.shape[:-2]
        # Batch axes after w's last real one make more tokens.
        ndim = max((axis + 1 for axis, size in enumerate(batch) if size > 1), default=0)
        tokens = math.prod(x.shape[ndim:-1])
        one_x_for_each_w = x.shape[:ndim] == batch[:ndim] and w.scales.shape[:-2] == batch
        fusable = one_x_for_each_w and tokens <= cuda_gemm.FEW_ROWS and self.backend != "cublaslt"
        if not (self.quantizer and fusable):
            return self._in_steps(*operands)
        w = jax.tree.map(lambda a: a.reshape(-1, *a.shape[-2:]), w)
        stacked = x.reshape(-1, tokens, x.shape[-1])
        y = cuda_gemm.quantize_and_multiply(self.quantizer, stacked, w, self.output.dtype)
        return [y.reshape(*x.shape[:-1], -1)]

    def _in_steps(self, *operands: jax.Array) -> list[jax.Array]:
        """Through ops that follow the back end that was chosen."""
        rows = self.quantizer(operands[0]) if self.quantizer else operands[:2]
        w = [_over_tokens(a, self.token_ndim) for a in jax.tree.leaves(self._weight(operands))]
        return Fp8Gemm(self.backend, Output(self.output.dtype), (ROW, TILE))(*rows, *w)

    def _weight(self, operands: tuple[jax.Array, ...]) -> Quantized:
        """As `[*batch, N, K]`."""
        w = Quantized(operands[-2].view(self.w_dtype), operands[-1], TILE)
        return w.mT if self.swapped else w


def _over_tokens(w: jax.Array, token_ndim: int) -> jax.Array:
    """Gives a weight axes of size 1, to broadcast over all token axes but the last."""
    return jnp.expand_dims(w, range(w.ndim - 2, w.ndim - 3 + token_ndim))
