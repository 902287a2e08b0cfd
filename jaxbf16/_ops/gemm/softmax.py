"""A head's product, with what a softmax needs of each block of its logits from the epilogue."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._core.dtypes import BF16, E4M3, F32, Shaped
from jaxbf16._core.quantized import BLOCK, COLUMN_MAJOR, ROW, ROW_MAJOR, scales_shape
from jaxbf16._ops.gemm.fused import FusedGemm
from jaxbf16._ops.op import Result
from jaxbf16._sharding.latency import gemm_call
from jaxbf16._sharding.plan import Signature


def capped(logits: jax.Array, softcap: float | None) -> jax.Array:
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


def slope_of_cap(capped_logits: jax.Array, softcap: float | None) -> jax.Array | float:
    return 1.0 if softcap is None else jnp.maximum(1 - (capped_logits / softcap) ** 2, 0)


def at_labels(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Each row's element in its label's column, or zero where the label is negative."""
    found = jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")[:, 0]
    return jnp.where(labels < 0, 0, found)


@dataclasses.dataclass(frozen=True)
class SoftmaxGemm(FusedGemm):
    """Takes the values and scales of `x[T, K]` and of `w[V, K]`, and `labels[T]`, on one device.

    For each 1x128 block of logits, it gives their maximum, and the sum of the terms
    `exp(logit - maximum)`. Then come `at_labels` of the logits and, if it `keeps_terms`, the terms
    times `slope_of_cap`, in bf16.

    Attributes:
        classes: V is this, padded to a multiple of 16. A label is under it, or negative.
    """

    name = "softmax_gemm"

    classes: int
    softcap: float | None
    keeps_terms: bool

    def positions(self, part: int) -> Sequence[int]:
        return range(4)

    def signature(self) -> Signature:
        results = ["tv", "tv", "t", *["tv"] * self.keeps_terms]
        return Signature(["tk", "tk", "vk", "vk", "t"], results, blocked="kv")

    def results(self, *operands: Shaped) -> list[Result]:
        shape = operands[0].shape[0], operands[2].shape[0]
        of_blocks, terms = Result(scales_shape(shape, ROW), F32), Result(shape, BF16)
        return [of_blocks, of_blocks, Result(shape[:1], F32), *[terms] * self.keeps_terms]

    def expand(self, *operands: jax.Array) -> list[jax.Array]:
        [product] = self.parts[0](*operands[:4])
        logits, (tokens, columns) = capped(product[:, : self.classes], self.softcap), product.shape
        padded = jnp.pad(logits, [(0, 0), (0, -self.classes % BLOCK)], constant_values=-np.inf)
        blocks = padded.reshape(tokens, -1, BLOCK)
        maxima = blocks.max(-1)
        terms = jnp.exp(blocks - maxima[..., None])
        kept = lax.collapse(terms * slope_of_cap(blocks, self.softcap), 1)[:, :columns]
        reduced = [maxima, terms.sum(-1), at_labels(logits, operands[4])]
        return reduced + [kept.astype(BF16)] * self.keeps_terms

    def fuses(self, *operands: Shaped) -> bool:
        return operands[0].dtype == E4M3 and super().fuses(*operands)

    def pays(self, *operands: Shaped) -> bool:
        return True  # The other way passes over float32 logits several times.

    def kernel(self, *operands: jax.Array) -> list[jax.Array]:
        results, (arrays, layouts) = self.results(*operands), self.matrices(operands)
        outputs = gemm_call(
            "jaxbf16_softmax_gemm",
            [jax.ShapeDtypeStruct((1, *s) if s[1:] else s, dtype) for s, dtype in results],
            self.flops_of_parts(*operands),
            input_layouts=layouts,
            output_layouts=[COLUMN_MAJOR, COLUMN_MAJOR, (0,), *[ROW_MAJOR] * self.keeps_terms],
        )(*arrays, classes=np.int64(self.classes), softcap=np.float32(self.softcap or 0))
        return [y.reshape(like.shape) for y, like in zip(outputs, results, strict=True)]
