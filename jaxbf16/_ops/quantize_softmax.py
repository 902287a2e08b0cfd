"""Quantizes the gradient of a cross-entropy's logits, without storing it wide."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.dtypes import BF16, F32, Shaped
from jaxbf16._core.quantized import COLUMN_MAJOR, ROW, ROW_MAJOR, spread
from jaxbf16._ops.op import Result
from jaxbf16._ops.quantize import Quantize
from jaxbf16._sharding.plan import Signature


def replaced_at_labels(x: jax.Array, labels: jax.Array, values: jax.Array) -> jax.Array:
    """`x[T, V]` with each row's value in its label's column, in bf16."""
    is_label = lax.broadcasted_iota(labels.dtype, x.shape, 1) == labels[:, None]
    return jnp.where(is_label, values[:, None], x).astype(BF16)


def logit_gradient(
    terms: jax.Array, factors: jax.Array, labels: jax.Array, at_labels: jax.Array
) -> jax.Array:
    """The terms from `SoftmaxGemm`, scaled by 1x128 blocks, with `at_labels` put in."""
    scaled = terms.astype(F32) * spread(factors, ROW, terms.shape)
    return replaced_at_labels(scaled, labels, at_labels)


@dataclasses.dataclass(frozen=True)
class QuantizeSoftmax(Quantize):
    """Takes the arguments of `logit_gradient` on one device, and quantizes what that gives."""

    name = "quantize_softmax"

    def signature(self) -> Signature:
        return super().signature()._replace(operands=["rc", "rc", "r", "r"])

    def results(self, *operands: Shaped) -> list[Result]:
        return self.plain().results(operands[0])

    def sources(self, *operands: jax.Array) -> list[jax.Array]:
        return [logit_gradient(*operands)]

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        return self.plain().xla(logit_gradient(*operands))

    def cuda(self, *operands: jax.Array) -> list[jax.Array]:
        terms, factors, *of_labels = operands
        results = jax.ffi.ffi_call(
            "jaxbf16_quantize_softmax",
            [jax.ShapeDtypeStruct(*result) for result in self.results(terms[None])],
            input_layouts=[ROW_MAJOR, COLUMN_MAJOR, (0,), (0,)],
            output_layouts=self.layouts,
        )(terms[None], factors[None], *of_labels, **self.attributes)
        return [y[0] for y in results]
