"""`matmul`: the three products of a linear layer, and what the forward one keeps for the others."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters.ad import zeros_like_aval
from jax.typing import ArrayLike, DTypeLike

from jaxbf16._core.checks import check_array
from jaxbf16._core.dtypes import BF16, F32, FLOATS
from jaxbf16._core.quantized import BLOCK, COLUMN, ROW, Block, Quantized
from jaxbf16._core.symbolic import is_at_most, is_symbolic
from jaxbf16._layers.layer import Layer
from jaxbf16._layers.recipe import (
    DEFAULT_RECIPE,
    X_BLOCKS,
    Recipe,
    check_recipe,
    quantizer,
    wgrad_quantizers,
)
from jaxbf16._layers.weights import GemmWeight, Weight, WeightLike, check_weight, for_gemms
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.gemm.bf16 import Bf16Gemm
from jaxbf16._ops.gemm.folded import folded
from jaxbf16._ops.gemm.fp8 import FEW_ROWS
from jaxbf16._ops.gemm.weight import WeightGemm
from jaxbf16._ops.gemm.wgrad import QuantizingWgrad, WgradGemm, flatten_tokens
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantize import Quantize
from jaxbf16._sharding.folds import Folds
from jaxbf16._sharding.plan import Labels, numbered
from jaxbf16._sharding.specs import is_partitioned, mesh_of, reshape, shard_count, spec_of

# Automatic axes are taken to shard a sequence no finer than this, or else in whole blocks. So a
# sequence of 2048 is kept in FP8 on a mesh of any size.
MOST_SEQUENCE_SHARDS = 16


def matmul(x: ArrayLike, w: WeightLike, *, recipe: Recipe = DEFAULT_RECIPE) -> jax.Array:
    """Computes `x @ w` in blockwise FP8, in the forward pass and in both backward products.

    The operands are rounded to FP8, and their products are added in float32. On Gaussian data, the
    result and each gradient differ from the exact ones by about 4% in norm.

    It has first derivatives only, and each gradient has its operand's dtype. Forward mode
    multiplies the FP8 operands by the tangents in bf16. A `vmap` over x alone only adds tokens, so
    it is still one GEMM, with one gradient for w.

    The weight takes one of three forms, here and in every other layer:

    | Form | Use it for | Its gradient |
    |---|---|---|
    | An array | Ordinary training. It is quantized at each call. | dw |
    | A `Prequantized` | Many calls with one weight, or `all_gather` | dw, for its source array |
    | A `Quantized` in `(128, 128)` blocks | Inference, and frozen weights | Zeros |

    Keep a `Quantized` weight out of the optimizer. Store it as `[N, K]`, and pass `w.mT` inside
    `jit`: the forward pass then copies nothing, and the gradient of x costs one FP8 transpose.

    Args:
        x: The activation, `[..., K]`, in bfloat16, float16 or float32. Its leading axes count
            the tokens.
        w: The weight, `[K, N]`. An array has one of those dtypes.
        recipe: How to quantize. The default is `Recipe()`.

    Returns:
        `[..., N]`, in x's dtype.

    Raises:
        TypeError: If an operand has another dtype, or if a second derivative is taken.
        ValueError: If the shapes do not fit, or if a `Quantized` has other blocks.

    Examples:
        >>> x, w = jnp.ones((1, 256), jnp.bfloat16), jnp.ones((256, 2))
        >>> jaxbf16.matmul(x, w)
        Array([[256, 256]], dtype=bfloat16)
        >>> stored = jaxbf16.quantize(w.T, (128, 128))
        >>> jaxbf16.matmul(x, stored.mT)
        Array([[256, 256]], dtype=bfloat16)
    """
    x = check_array("matmul: x", x, FLOATS, min_ndim=1)
    w = check_matrix("matmul: w", w, x)
    check_recipe("matmul", recipe)
    [y] = Matmul(recipe, Output(x.dtype))(x.reshape(1, len(x)) if x.ndim == 1 else x, w)
    return y.reshape(w.shape[1]) if x.ndim == 1 else y


def check_matrix(what: str, given: WeightLike, x: jax.Array) -> Weight:
    """Checks a weight, in any form, for `x @ w`."""
    w = check_weight(what, given)
    if len(w.shape) != 2 or w.shape[0] != x.shape[-1]:
        raise ValueError(
            f"{what} must have shape ({x.shape[-1]}, N) for x of shape {x.shape}, got "
            f"{w.shape}. Pass w.mT for a weight stored [N, K], and use einsum for a batch of them."
        )
    return w


class TokenBlocks(NamedTuple):
    """FP8 in blocks that run along the tokens, as `[*batch, features, *tokens]`."""

    values: jax.Array
    scales: jax.Array


class Operand(NamedTuple):
    """An activation or a gradient, ready for both of the products that read it.

    Where a field is an array, its product rounds or quantizes that itself.
    """

    for_weight: Quantized | jax.Array  # For the product with the weight: the forward one, or dx.
    for_dw: TokenBlocks | jax.Array | None


class Residuals(NamedTuple):
    """The operands of the backward products. Each is None if its product is not needed."""

    x: TokenBlocks | jax.Array | None
    w: GemmWeight | jax.Array | None


@dataclasses.dataclass(frozen=True)
class Matmul(Layer):
    """`x[*batch, *tokens, K] @ w[*batch, K, N]`, or with `transposed`, `w[*batch, N, K].mT`.

    There is at least one token axis. Each pass first prepares an `Operand` and then multiplies it,
    so that another layer can share the first step, or fuse it with its own work.

    Attributes:
        folds: For each of the last batch axes, "k" or "n" if it is a part of that axis.
    """

    name = "matmul"
    weight_positions = (1,)

    transposed: bool = False
    folds: Folds = ()

    def forward(
        self, perturbed: Sequence[bool], x: jax.Array, w: Weight
    ) -> tuple[list[jax.Array], Residuals]:
        for_dx, for_dw = perturbed
        y, residuals = self.multiply(self.prepare_x(x, w, for_dw), w, for_dx)
        return [y], residuals

    def backward(
        self, residuals: Residuals, cotangents: Sequence[jax.Array], types: Sequence[ShapedArray]
    ) -> tuple[jax.Array | None, jax.Array | None]:
        (x, w), (x_type, w_type) = residuals, types
        token_ndim = x_type.ndim - w_type.ndim + 1
        dy = self.prepare_dy(cotangents[0], isinstance(x, TokenBlocks), token_ndim)
        dw = None if x is None else self.dw(x, dy, x_type, w_type)
        return None if w is None else self.dx(dy, w, x_type, w_type), dw

    def jvp(
        self,
        residuals: Residuals,
        tangents: Sequence[jax.Array | None],
        types: Sequence[ShapedArray],
    ) -> list[jax.Array]:
        """`dx @ w + x @ dw` in bf16 products, on the x and w that the forward pass kept."""
        (x, w), (dx, dw), (x_type, w_type) = residuals, tangents, types
        pairs = []
        if dx is not None and w is not None:
            pairs.append((dx, self._decoded_w(w)))
        if dw is not None and x is not None:
            pairs.append((self._decoded_x(x, x_type, w_type), dw))
        if not pairs:  # In a layer of several weights, only the others may move.
            pairs.append((zeros_like_aval(x_type), zeros_like_aval(w_type)))
        output = dataclasses.replace(self.output, dtype=F32)
        labels = self._labels(x_type, w_type)
        first, *rest = (_in_bf16(output, *labels, a, b) for a, b in pairs)
        return [sum(rest, first).astype(self.output.dtype)]

    def prepare_x(self, x: jax.Array, w: Weight, for_dw: bool) -> Operand:
        """x for the forward product, and if `for_dw`, in the form that is kept for dw."""
        recipe, token_ndim = self.recipe, x.ndim - len(w.shape) + 1
        if for_dw and self.keeps_blocks(x, w):
            op = self.quantizer(recipe.forward_dtype, token_ndim, X_BLOCKS[recipe.wgrad])
            return quantize_both_ways(op, [x], token_ndim)[0]
        if for_dw:  # For FP8, each device blocks its own tokens in the backward pass.
            return Operand(x, x.astype(BF16) if recipe.wgrad == "bf16" else x)
        if has_few_tokens(x, w):
            return Operand(x, None)
        return Operand(self.quantizer(recipe.forward_dtype, token_ndim).apply(x)[0], None)

    def quantizer(
        self, dtype: DTypeLike, token_ndim: int, column_major: Block | None = None
    ) -> Quantize:
        """The op that quantizes x or dy. Each of those has size 1 along the other's folds."""
        folds = self.folds and ("c",) * len(self.folds) + (None,) * (token_ndim - 1)
        return dataclasses.replace(quantizer(self.recipe, dtype, ROW, column_major), folds=folds)

    def prepare_w(
        self, x: Operand, w: Weight, for_dx: bool
    ) -> tuple[GemmWeight, GemmWeight | jax.Array | None]:
        on_mesh = is_partitioned(mesh_of(x, w))
        folds = tuple("r" if (label == "n") == self.transposed else "c" for label in self.folds)
        return for_gemms(
            w,
            self.recipe,
            transposed=self.transposed,
            may_be_gathered=on_mesh,
            for_dx=for_dx,
            folds=folds,
        )

    def multiply(self, x: Operand, w: Weight, for_dx: bool) -> tuple[jax.Array, Residuals]:
        forward, backward = self.prepare_w(x, w, for_dx)
        gemm = self.forward_gemm(x.for_weight, forward)
        y = self._run(gemm, x.for_weight, self.recipe.forward_dtype, forward, self.folds)
        return y, Residuals(x.for_dw, backward)

    def prepare_dy(self, dy: jax.Array, x_in_blocks: bool, token_ndim: int) -> Operand:
        """dy in the forms that match the x which dw will take."""
        if not x_in_blocks:
            return Operand(dy, dy)
        op = self.quantizer(self.recipe.gradient_dtype, token_ndim, COLUMN)
        [blocked] = quantize_both_ways(op, [dy], token_ndim)
        return blocked._replace(for_weight=dy) if self.recipe.dgrad == "bf16" else blocked

    def keeps_blocks(self, x: jax.Array, w: Weight) -> bool:
        """Whether x is kept for dw in FP8. It is not if shards may cut its blocks of tokens.

        Automatic shardings are not known yet, so this takes the worst that they could be.
        """
        if self.recipe.wgrad == "bf16":
            return False
        mesh = mesh_of(x, w)
        if not (is_partitioned(mesh) or mesh.explicit_axes):
            return True
        if is_symbolic(length := x.shape[-2]):
            return False
        automatic = math.gcd(length, shard_count(mesh, mesh.auto_axes))
        if x.ndim > len(w.shape):
            automatic = min(automatic, MOST_SEQUENCE_SHARDS)
        explicit = {*spec_of(jax.typeof(x))[-2], *(self.output.spec or [(), ()])[-2]}
        return length % (BLOCK * automatic * shard_count(mesh, explicit)) == 0

    def dw(
        self, x: TokenBlocks | jax.Array, dy: Operand, x_type: ShapedArray, w_type: ShapedArray
    ) -> jax.Array:
        recipe, output = self.recipe, self.output.of_gradient(w_type)
        if isinstance(x, TokenBlocks):
            assert isinstance(dy.for_dw, TokenBlocks)
            token_ndim, x_block = x.values.ndim - w_type.ndim + 1, X_BLOCKS[recipe.wgrad]
            gemm = WgradGemm(recipe.backend, output, token_ndim, self.transposed, x_block)
            return folded(gemm, self.folds)(*x, *dy.for_dw)[0]
        assert isinstance(dy.for_dw, jax.Array)
        if recipe.wgrad == "bf16":
            x_axes, w_axes, y_axes = self._labels(x_type, w_type)
            return _in_bf16(output, x_axes, y_axes, w_axes, x, dy.for_dw)
        token_ndim, quantizers = x.ndim - w_type.ndim + 1, wgrad_quantizers(recipe)
        op = QuantizingWgrad(recipe.backend, output, token_ndim, self.transposed, quantizers)
        return folded(op, self.folds)(x, dy.for_dw)[0]

    def dx(
        self, dy: Operand, w: GemmWeight | jax.Array, x_type: ShapedArray, w_type: ShapedArray
    ) -> jax.Array:
        output = self.output.of_gradient(x_type)
        if isinstance(w, GemmWeight):
            gemm = self.weight_gemm(dy.for_weight, w, output)
            return self._run(gemm, dy.for_weight, self.recipe.gradient_dtype, w, self.folds_of_dx)
        assert isinstance(dy.for_weight, jax.Array)
        x_axes, w_axes, y_axes = self._labels(x_type, w_type)
        return _in_bf16(output, y_axes, w_axes, x_axes, dy.for_weight, w)

    @property
    def folds_of_dx(self) -> Folds:
        """The folds as dx's GEMM sees them: it contracts the layer's N, and keeps its K."""
        return tuple("k" if label == "n" else "n" for label in self.folds)

    def _decoded_w(self, w: GemmWeight | jax.Array) -> jax.Array:
        if not isinstance(w, GemmWeight):
            return w
        decoded = dequantize(Quantized(w.q.values.view(w.dtype), w.q.scales, w.q.block), BF16)
        return decoded if w.swapped == self.transposed else decoded.mT

    def _decoded_x(
        self, x: TokenBlocks | jax.Array, x_type: ShapedArray, w_type: ShapedArray
    ) -> jax.Array:
        if not isinstance(x, TokenBlocks):
            return x
        values, scales = (lax.collapse(array, w_type.ndim - 1).mT for array in x)
        decoded = dequantize(Quantized(values, scales, X_BLOCKS[self.recipe.wgrad]), BF16)
        return reshape(decoded, x_type.shape, spec_of(x_type))

    def _labels(self, x_type: ShapedArray, w_type: ShapedArray) -> tuple[Labels, Labels, Labels]:
        """Labels for the axes of x, w and y. The folds that one lacks have None."""
        leading = numbered("axis", range(x_type.ndim - 1))
        matrix = "nk" if self.transposed else "kn"
        batch = leading[: w_type.ndim - 2]
        folded_into = dict(zip(batch[::-1], self.folds[::-1], strict=False))
        x, y = (
            (*(axis if folded_into.get(axis, last) == last else None for axis in leading), last)
            for last in "kn"
        )
        return x, (*batch, *matrix), y

    def weight_gemm(self, x: Quantized | jax.Array, w: GemmWeight, output: Output) -> WeightGemm:
        token_ndim = len(x.shape) - len(w.q.shape) + 1
        return WeightGemm(self.recipe.backend, output, token_ndim, w.dtype, w.swapped, None)

    def forward_gemm(self, x: Quantized | jax.Array, w: GemmWeight) -> WeightGemm:
        gemm = self.weight_gemm(x, w, self.output)
        return dataclasses.replace(gemm, batch_invariant=self.recipe.batch_invariant)

    def _run(
        self,
        gemm: WeightGemm,
        x: Quantized | jax.Array,
        dtype: DTypeLike,
        w: GemmWeight,
        folds: Folds,
    ) -> jax.Array:
        to_rows = None if isinstance(x, Quantized) else quantizer(self.recipe, dtype, ROW)
        op = dataclasses.replace(gemm, quantizer=to_rows)
        return folded(op, folds)(*jax.tree.leaves((x, w)))[0]


def _in_bf16(
    output: Output, of_a: Labels, of_b: Labels, of_out: Labels, a: jax.Array, b: jax.Array
) -> jax.Array:
    """`Bf16Gemm`, where None labels an axis of size 1."""

    def units(labels: Labels) -> list[int]:
        return [axis for axis, label in enumerate(labels) if label is None]

    spec = output.spec and tuple(itertools.compress(output.spec, of_out))
    labels = (tuple(filter(None, own)) for own in (of_a, of_b, of_out))
    gemm = Bf16Gemm("xla", dataclasses.replace(output, spec=spec), *labels)
    [y] = gemm(*(lax.squeeze(x.astype(BF16), units(own)) for x, own in ((a, of_a), (b, of_b))))
    return lax.expand_dims(y, units(of_out))


def has_few_tokens(x: jax.Array, w: Weight) -> bool:
    """Whether x has so few tokens that its GEMM quantizes them as it goes."""
    return is_at_most(math.prod(x.shape[len(w.shape) - 2 : -1]), FEW_ROWS)


def quantize_both_ways(op: Quantize, arrays: Sequence[jax.Array], token_ndim: int) -> list[Operand]:
    """What `op` makes of `arrays` in one pass: 1x128 blocks, and those along flattened tokens."""
    results = quantize_tokens(op, arrays, token_ndim)
    return list(map(Operand, results[::2], results[1::2]))


def quantize_tokens(op: Quantize, arrays: Sequence[jax.Array], token_ndim: int) -> list[Any]:
    """The results of `op`: each a `Quantized` in 1x128 blocks, or else `TokenBlocks`."""
    shape = arrays[0].shape
    if token_ndim > 1 and shape[-2] % BLOCK:
        arrays, token_ndim = [flatten_tokens(x, token_ndim) for x in arrays], 1
        op = dataclasses.replace(op, folds=tuple(filter(None, op.folds)))
    op = dataclasses.replace(op, row_ndim=token_ndim)
    return for_token_gemms(op.apply(*arrays), shape, token_ndim)


def for_token_gemms(
    results: Sequence[Quantized], shape: Sequence[int], token_ndim: int
) -> list[Any]:
    """Gives 1x128 blocks the token axes of `shape`, and makes the others `TokenBlocks`."""

    def for_gemm(q: Quantized) -> Quantized | TokenBlocks:
        if q.block == ROW:
            return jax.tree.map(lambda a: a.reshape(*shape[:-1], a.shape[-1]), q)
        return TokenBlocks(*(jnp.moveaxis(a, -1, -token_ndim - 1) for a in (q.values, q.scales)))

    return list(map(for_gemm, results))
