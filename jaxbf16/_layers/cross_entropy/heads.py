"""A head's three products for one chunk of tokens on one device, in bf16 or in FP8."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._core.dtypes import BF16, F32, DType
from jaxbf16._core.quantized import COLUMN, ROW, Quantized
from jaxbf16._layers.recipe import X_BLOCKS, Recipe, quantizer
from jaxbf16._layers.weights import GemmWeight, Weight, for_gemms
from jaxbf16._ops.gemm.bf16 import Bf16Gemm
from jaxbf16._ops.gemm.fp8 import fp8_gemm
from jaxbf16._ops.gemm.problem import K_MULTIPLE, pad_to
from jaxbf16._ops.gemm.softmax import SoftmaxGemm, at_labels, capped, slope_of_cap
from jaxbf16._ops.gemm.weight import WeightGemm
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantize_softmax import QuantizeSoftmax, logit_gradient, replaced_at_labels

SPAN = 4096  # XLA reduces spans of this many logits well, and a CPU adds them up accurately.


class Logits(NamedTuple):
    """What a head's forward product leaves.

    Attributes:
        maxima: `[T, blocks]`, each of some adjacent logits.
        sums: Of `exp(logit - maximum)`, over the same.
        at_labels: `[T]`. It is zero where the label is on another device.
        kept: What the same head needs for the gradients.
    """

    maxima: jax.Array
    sums: jax.Array
    at_labels: jax.Array
    kept: Sequence[jax.Array | Quantized]


class LogitGradient(NamedTuple):
    """The gradient of a logit is `scale * exp(logit - maximum)`, but for the label's own."""

    scale: jax.Array
    maximum: jax.Array
    labels: jax.Array
    at_labels: jax.Array

    def at(self, logits: jax.Array) -> jax.Array:
        return self.scale[:, None] * jnp.exp(logits - self.maximum[:, None])


class Needed(NamedTuple):
    """The dtype of each gradient, or None if it is not needed."""

    dx: DType | None = None
    dw: DType | None = None

    @property
    def any(self) -> bool:
        return self.dx is not None or self.dw is not None


class Head(Protocol):
    def logits(self, x: jax.Array, labels: jax.Array) -> Logits: ...

    def gradients(
        self, x: jax.Array, logits: Logits, gradient: LogitGradient, dw: jax.Array | None
    ) -> tuple[jax.Array | None, jax.Array | None]:
        """dx, and dw in float32, added to that of the chunks before. It may have padding."""


@dataclasses.dataclass(frozen=True)
class Bf16Head:
    """w is `[K, V]` in bf16, or if `transposed`, `[V, K]`."""

    w: jax.Array
    transposed: bool
    softcap: float | None
    needed: Needed

    def logits(self, x: jax.Array, labels: jax.Array) -> Logits:
        product = _einsum(F32, "tk", _axes_of_w(self.transposed), "tv", x.astype(BF16), self.w)
        logits = capped(product, self.softcap)
        return Logits(*_maxima_and_sums(logits), at_labels(logits, labels), [logits])

    def gradients(
        self, x: jax.Array, logits: Logits, gradient: LogitGradient, dw: jax.Array | None
    ) -> tuple[jax.Array | None, jax.Array | None]:
        [kept] = logits.kept
        assert isinstance(kept, jax.Array)
        dense = gradient.at(kept) * slope_of_cap(kept, self.softcap)
        dy = replaced_at_labels(dense, gradient.labels, gradient.at_labels)
        dx = (
            None
            if self.needed.dx is None
            else _bf16_dx(dy, self.w, self.transposed, self.needed.dx)
        )
        return dx, None if self.needed.dw is None else _bf16_dw(x, dy, self.transposed, dw)


class Fp8Head:
    """Quantizes w once, for all chunks. The vocabulary is padded as the GEMMs need it."""

    def __init__(
        self, w: Weight, transposed: bool, softcap: float | None, needed: Needed, recipe: Recipe
    ) -> None:
        self.transposed, self.softcap, self.needed, self.recipe = (
            transposed,
            softcap,
            needed,
            recipe,
        )
        self.classes = w.shape[0 if transposed else 1]
        forward, backward = for_gemms(
            w, recipe, transposed=transposed, may_be_gathered=False, for_dx=needed.dx is not None
        )
        self.forward = dataclasses.replace(
            forward.q, values=pad_to(forward.q.values, K_MULTIPLE, 1)
        )
        self.backward: Quantized | jax.Array | None
        if isinstance(backward, GemmWeight):
            values = pad_to(backward.q.values, 1, K_MULTIPLE)
            self.backward = dataclasses.replace(backward.q, values=values)
        else:
            self.backward = backward
        self.to_dy = dy_quantizer(recipe, needed)

    def logits(self, x: jax.Array, labels: jax.Array) -> Logits:
        recipe, output = self.recipe, Output(F32)
        columns = X_BLOCKS[recipe.wgrad] if self.to_dy.column_major else None
        rows, *for_dw = quantizer(recipe, recipe.forward_dtype, ROW, columns).apply(x)
        product = WeightGemm(recipe.backend, output, 1, self.forward.values.dtype, False, None)
        op = SoftmaxGemm(
            recipe.backend, output, (product,), self.classes, self.softcap, self.needed.any
        )
        maxima, sums, of_labels, *terms = op(*jax.tree.leaves((rows, self.forward)), labels)
        return Logits(maxima, sums, of_labels, [*terms, *for_dw])

    def dy_operands(self, logits: Logits, gradient: LogitGradient) -> list[jax.Array]:
        """The arguments of `logit_gradient`."""
        terms = logits.kept[0]
        assert isinstance(terms, jax.Array)
        return [terms, gradient.at(logits.maxima), gradient.labels, gradient.at_labels]

    def gradients(
        self, x: jax.Array, logits: Logits, gradient: LogitGradient, dw: jax.Array | None
    ) -> tuple[jax.Array | None, jax.Array | None]:
        operands, backend, dx = self.dy_operands(logits, gradient), self.recipe.backend, None
        in_fp8 = self.to_dy.apply(*operands) if self.to_dy.blocks else []

        def in_bf16() -> jax.Array:
            return logit_gradient(*operands)[:, : self.classes]

        if self.needed.dx is not None and isinstance(self.backward, Quantized):
            dx = fp8_gemm(in_fp8[0], self.backward, out_dtype=self.needed.dx, backend=backend)
        elif self.needed.dx is not None and isinstance(self.backward, jax.Array):
            dx = _bf16_dx(in_bf16(), self.backward, self.transposed, self.needed.dx)
        if self.to_dy.column_major:
            a, b = logits.kept[1].mT, in_fp8[-1].mT
            assert isinstance(a, Quantized)
            a, b = (b, a) if self.transposed else (a, b)
            return dx, fp8_gemm(a, b, out_dtype=F32, accumulate=dw, backend=backend)
        return dx, None if self.needed.dw is None else _bf16_dw(x, in_bf16(), self.transposed, dw)


def dy_quantizer(recipe: Recipe, needed: Needed) -> QuantizeSoftmax:
    """It has a layout for each gradient that is needed in FP8, and so perhaps none.

    The label's entry is the largest of its block, and nearly the same for every token. A scale
    that is a power of two would round all of those in one direction, by up to 6%.
    """
    rows = ROW if needed.dx is not None and recipe.dgrad == "fp8" else None
    columns = COLUMN if needed.dw is not None and recipe.wgrad != "bf16" else None
    settings = vars(quantizer(recipe, recipe.gradient_dtype, rows, columns))
    return QuantizeSoftmax(**settings | {"power_of_two": False})


def _axes_of_w(transposed: bool) -> str:
    return "vk" if transposed else "kv"


def _einsum(dtype: DType, a: str, b: str, out: str, *operands: jax.Array) -> jax.Array:
    return Bf16Gemm("xla", Output(dtype), tuple(a), tuple(b), tuple(out))(*operands)[0]


def _bf16_dx(dy: jax.Array, w: jax.Array, transposed: bool, dtype: DType) -> jax.Array:
    return _einsum(dtype, "tv", _axes_of_w(transposed), "tk", dy, w)


def _bf16_dw(x: jax.Array, dy: jax.Array, transposed: bool, before: jax.Array | None) -> jax.Array:
    dw = _einsum(F32, "tk", "tv", _axes_of_w(transposed), x.astype(BF16), dy)
    return dw if before is None else dw + before


def _maxima_and_sums(logits: jax.Array) -> Sequence[jax.Array]:
    """Those of `Logits`, in one pass."""
    lowest, span = np.finfo(np.float32).min, min(logits.shape[1], SPAN)
    edges = [(0, 0), (0, -logits.shape[1] % span)]
    spans = jnp.pad(logits, edges, constant_values=lowest).reshape(len(logits), -1, span)

    def merged(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        ratio = jnp.exp(-abs(a[0] - b[0]))
        total = jnp.where(a[0] < b[0], a[1] * ratio + b[1], b[1] * ratio + a[1])
        return jnp.maximum(a[0], b[0]), total

    return lax.reduce((spans, jnp.ones_like(spans)), (lowest, np.float32(0)), merged, [2])
