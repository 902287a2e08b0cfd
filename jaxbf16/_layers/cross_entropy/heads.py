"""A head's logits and their gradients for one chunk of tokens on one device, in bf16 or in FP8."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._core.dtypes import BF16, F32, DType
from jaxbf16._core.quantized import COLUMN, ROW, Quantized
from jaxbf16._layers.cross_entropy.weight_gradient import InBf16, InFp8, WeightGradient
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
    kept: Sequence[Any]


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


class Operands(NamedTuple):
    """The logits' gradient as dx takes it, and x with that gradient as dw takes them."""

    for_dx: jax.Array | Quantized
    for_dw: tuple[jax.Array | Quantized, jax.Array | Quantized]


class Head(Protocol):
    @property
    def dw(self) -> WeightGradient: ...

    def logits(self, x: jax.Array, labels: jax.Array) -> Logits: ...

    def operands(self, x: jax.Array, logits: Logits, gradient: LogitGradient) -> Operands: ...

    def dx(self, dy: Any, dtype: DType) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Bf16Head:
    """w is `[K, V]` in bf16, or if `transposed`, `[V, K]`."""

    w: jax.Array
    transposed: bool
    softcap: float | None

    def logits(self, x: jax.Array, labels: jax.Array) -> Logits:
        product = _einsum(F32, "tk", _axes_of_w(self.transposed), "tv", x.astype(BF16), self.w)
        logits = capped(product, self.softcap)
        maxima, sums = _maxima_and_sums(logits)
        return Logits(maxima, sums, at_labels(logits, labels), [logits])

    @property
    def dw(self) -> WeightGradient:
        return InBf16(self.transposed)

    def operands(self, x: jax.Array, logits: Logits, gradient: LogitGradient) -> Operands:
        [kept] = logits.kept
        dense = gradient.at(kept) * slope_of_cap(kept, self.softcap)
        dy = replaced_at_labels(dense, gradient.labels, gradient.at_labels)
        return Operands(dy, (x, dy))

    def dx(self, dy: jax.Array, dtype: DType) -> jax.Array:
        return _einsum(dtype, "tv", _axes_of_w(self.transposed), "tk", dy, self.w)


class Fp8Head:
    """Quantizes w once, for all chunks. The vocabulary is padded as the GEMMs need it."""

    def __init__(
        self, w: Weight, transposed: bool, softcap: float | None, needed: Needed, recipe: Recipe
    ) -> None:
        self.transposed, self.softcap = transposed, softcap
        self.needed, self.recipe = needed, recipe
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
        self.dw: WeightGradient = (
            InBf16(transposed) if recipe.wgrad == "bf16" else InFp8(transposed, recipe)
        )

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
        return [logits.kept[0], gradient.at(logits.maxima), gradient.labels, gradient.at_labels]

    def operands(self, x: jax.Array, logits: Logits, gradient: LogitGradient) -> Operands:
        to_dy, arguments = self.to_dy, self.dy_operands(logits, gradient)
        in_fp8 = to_dy.apply(*arguments) if to_dy.blocks else []
        in_bf16 = logit_gradient(*arguments)[:, : self.classes]  # XLA drops it if nothing reads it.
        for_dw = (logits.kept[1], in_fp8[-1]) if to_dy.column_major else (x, in_bf16)
        return Operands(in_fp8[0] if to_dy.row_major else in_bf16, for_dw)

    def dx(self, dy: Any, dtype: DType) -> jax.Array:
        if isinstance(self.backward, Quantized):
            return fp8_gemm(dy, self.backward, out_dtype=dtype, backend=self.recipe.backend)
        assert self.backward is not None
        return Bf16Head(self.backward, self.transposed, self.softcap).dx(dy, dtype)


def dy_quantizer(recipe: Recipe, needed: Needed) -> QuantizeSoftmax:
    """The op that quantizes the logits' gradient, with a layout for each FP8 product, if any.

    The label's entry is the largest of its block, and nearly the same for every token. A scale
    that is a power of two would round all of those in one direction, by up to 6%.
    """
    rows = ROW if needed.dx is not None and recipe.dgrad == "fp8" else None
    columns = COLUMN if needed.dw is not None and recipe.wgrad != "bf16" else None
    plain = quantizer(recipe, recipe.gradient_dtype, rows, columns)
    return QuantizeSoftmax(plain.backend, plain.dtype, False, rows, columns)


def _axes_of_w(transposed: bool) -> str:
    return "vk" if transposed else "kv"


def _einsum(dtype: DType, a: str, b: str, out: str, *operands: jax.Array) -> jax.Array:
    return Bf16Gemm("xla", Output(dtype), tuple(a), tuple(b), tuple(out))(*operands)[0]


def _maxima_and_sums(logits: jax.Array) -> Sequence[jax.Array]:
    """The first two fields of `Logits`, from one pass over the logits."""
    lowest, span = np.finfo(np.float32).min, min(logits.shape[1], SPAN)
    edges = [(0, 0), (0, -logits.shape[1] % span)]
    spans = jnp.pad(logits, edges, constant_values=lowest).reshape(len(logits), -1, span)

    def merged(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        ratio = jnp.exp(-abs(a[0] - b[0]))
        total = jnp.where(a[0] < b[0], a[1] * ratio + b[1], b[1] * ratio + a[1])
        return jnp.maximum(a[0], b[0]), total

    return lax.reduce((spans, jnp.ones_like(spans)), (lowest, np.float32(0)), merged, [2])
