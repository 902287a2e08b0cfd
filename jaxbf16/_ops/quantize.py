"""`quantize`: an array to blockwise FP8, in one or both of the layouts that a GEMM reads."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike, DTypeLike

from jaxbf16._core.checks import check_array, check_bool, check_dtype
from jaxbf16._core.dtypes import E5M2, FLOATS, FP8S, DType, Shaped
from jaxbf16._core.quantized import (
    BLOCK,
    COLUMN,
    COLUMN_MAJOR,
    ROW,
    ROW_MAJOR,
    Block,
    Quantized,
    blocking_code,
    check_block,
    in_blocks,
    offer_transpose,
    scales_shape,
    spread,
)
from jaxbf16._ops.op import Op, Result
from jaxbf16._runtime import compat
from jaxbf16._runtime.backends import Backend, check_backend
from jaxbf16._sharding.cuts import Cuts
from jaxbf16._sharding.folds import Folds, fold, unfold
from jaxbf16._sharding.plan import Plan, Signature

SMALLEST_SCALE = np.float32(2.0**-126)
FP8_NAN = np.uint8(0x7F)


def quantize(
    x: ArrayLike,
    block: Block = ROW,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    *,
    power_of_two: bool = True,
    backend: Backend = "auto",
) -> Quantized:
    """Rounds `x` to FP8, with one float32 scale for each block. It is not differentiable.

    Each value is `x * (1 / scale)`, clipped to the format's largest number and rounded to the
    nearest even. Magnitudes under 2^-126 count as zero, though float16's subnormals are above that
    and are kept. A scale is at least 2^-126, and there is no other epsilon, so zeros decode to
    zeros. A block that holds inf or NaN gets NaN for its scale and its values, and other blocks
    are untouched. Every back end gives the same bytes.

    Args:
        x: `[..., R, C]`, in bfloat16, float16 or float32.
        block: `(1, 128)`, which is the default, `(128, 1)` or `(128, 128)`, over the last two axes.
            Blocks at the edges are partial.
        dtype: float8_e4m3fn, whose largest number `top` is 448, or float8_e5m2, where it is 57344.
        power_of_two: If true, a block's scale is the smallest power of two for which
            `amax / scale <= top`, where `amax` is its largest magnitude. If false, the scale is
            `amax * float32(1 / top)`.
        backend: `"auto"`, `"xla"` or `"cuda"`.

    Returns:
        A `Quantized` of x's shape, with scales `[..., ceil(R / block[0]), ceil(C / block[1])]`.

    Raises:
        TypeError: If x or `dtype` is of another type.
        ValueError: If x has fewer than two axes, or for another block or back end.

    Examples:
        >>> q = jaxbf16.quantize(jnp.full((2, 200), 7.0))
        >>> q.values.shape, q.scales.shape, float(q.values[0, 0]), float(q.scales[0, 0])
        ((2, 200), (2, 2), 448.0, 0.015625)
    """
    x = check_array("quantize: x", x, FLOATS, min_ndim=2)
    block = check_block("quantize: block", block)
    check_backend("quantize", backend, Quantize.native_backends)
    op = Quantize(
        backend,
        dtype=check_dtype("quantize: dtype", dtype, FP8S),
        power_of_two=check_bool("quantize: power_of_two", power_of_two),
        row_major=block,
    )
    [q] = op.apply(x)
    if block != ROW and isinstance(x, jax.core.Tracer):
        # A GEMM reads `q.mT`, and all else reads `q`. The kernel can write either without a
        # transpose, so trace both: the compiler drops the one that goes unused.
        other = dataclasses.replace(op, row_major=None, column_major=block)
        offer_transpose(q, other.apply(x)[0].mT)
    return q


@dataclasses.dataclass(frozen=True)
class QuantizingOp(Op):
    """Gives values and scales for `row_major`, then for `column_major`, reading x once.

    Those two are block shapes, and are named for how the kernel lays their values out in memory.
    """

    dtype: DType
    power_of_two: bool
    row_major: Block | None = None
    column_major: Block | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        compat.register_dce_rule(cls.primitive, _drop_unused_layout)

    @property
    def blocks(self) -> list[Block]:
        return [block for block in (self.row_major, self.column_major) if block]

    @property
    def further_results(self) -> int:
        """How many of its last results are not in those two layouts."""
        return 0

    @property
    def layouts(self) -> list[tuple[int, ...]]:
        """The layouts in which the kernel writes values and scales, and the GEMMs read them."""
        layouts: list[tuple[int, ...]] = []
        if self.row_major:
            layouts += [ROW_MAJOR, COLUMN_MAJOR if self.row_major == ROW else ROW_MAJOR]
        if self.column_major:
            layouts += [COLUMN_MAJOR, ROW_MAJOR if self.column_major == COLUMN else COLUMN_MAJOR]
        return layouts

    @property
    def attributes(self) -> dict[str, np.int32 | bool]:
        """The static arguments of the custom call."""
        return {
            "row_major": blocking_code(self.row_major),
            "column_major": blocking_code(self.column_major),
            "e5m2": self.dtype == E5M2,
            "power_of_two": self.power_of_two,
        }


def _drop_unused_layout(used: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Under `jax.checkpoint`, each pass needs one layout only."""
    op, needed = eqn.params["op"], [any(used)] * len(eqn.invars)
    if not any(used):
        return needed, None
    # For each array that is quantized, the values and scales of one layout precede the other's.
    count = len(used) - op.further_results
    layouts = [i // 2 % len(op.blocks) for i in range(count)]
    wanted = set(itertools.compress(layouts, used))
    if len(wanted) in (0, len(op.blocks)):
        return needed, eqn
    op = dataclasses.replace(op, **{"column_major" if 0 in wanted else "row_major": None})
    kept = [v for i, v in enumerate(eqn.outvars) if i >= count or layouts[i] in wanted]
    return needed, eqn.replace(params={**eqn.params, "op": op}, outvars=kept)


@dataclasses.dataclass(frozen=True)
class Quantize(QuantizingOp):
    """Takes `x[..., R, C]`. The values that it gives have that shape, whatever their layout.

    In memory, the last `row_ndim` axes before the columns count as rows, and no block may span two.
    Any `folds` count as part of the rows or the columns, which are "r" and "c".
    """

    name = "quantize"
    native_backends = ("cuda",)

    row_ndim: int = 1
    folds: Folds = dataclasses.field(default=(), kw_only=True)

    def apply(self, *operands: jax.Array) -> list[Quantized]:
        """Calls the op, and pairs each array of values with its scales."""
        return self.paired(self(*operands))

    def paired(self, results: Sequence[jax.Array]) -> list[Quantized]:
        blocks = (block for own in self.quantizers for block in own.blocks)
        return list(map(Quantized, results[::2], results[1::2], blocks))

    def plain(self) -> "Quantize":
        """The same settings, without what a subclass adds."""
        return Quantize(
            **{own.name: getattr(self, own.name) for own in dataclasses.fields(Quantize)}
        )

    @property
    def quantizers(self) -> list["Quantize"]:
        """The plain quantizer for each of its `sources`."""
        return [self.plain()]

    def sources(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """The arrays that it quantizes."""
        return operands

    def signature(self) -> Signature:
        sides = zip("rc", zip(*self.blocks, strict=True), strict=True)
        blocked = [label for label, lengths in sides if BLOCK in lengths]
        return Signature(["rc"], ["rc", "rc"] * len(self.blocks), blocked, may_cut=blocked)

    def results(self, x: Shaped) -> list[Result]:
        pairs = [
            (Result(x.shape, self.dtype), Result(scales_shape(x.shape, block), jnp.float32))
            for block in self.blocks
        ]
        return [result for pair in pairs for result in pair]

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        if not any(self.folds):
            return super().run(*operands)
        flat = dataclasses.replace(self, folds=()).run(
            *(fold(x, "rc", self.folds) for x in operands)
        )
        pairs = zip(flat, self.results(*operands), strict=True)
        return [unfold(y, like.shape, "rc", self.folds) for y, like in pairs]

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.across(plan.cuts_along("rc"), *operands) if plan.cuts else self.run(*operands)

    def across(self, cuts: Cuts, *operands: jax.Array) -> list[jax.Array]:
        """The op on shards. Devices that hold parts of one block share its maximum."""
        if not cuts:
            return self(*operands)
        results = []
        for own, x in zip(self.quantizers, self.sources(*operands), strict=True):
            for block in own.blocks:
                within = cuts.within(block)
                values, scales = own.encode(within.pad(x), block, within)
                results += [within.crop(values), scales]
        return results

    def xla(self, x: jax.Array) -> list[jax.Array]:
        return [y for block in self.blocks for y in self.encode(x, block, Cuts())]

    def encode(self, x: jax.Array, block: Block, cuts: Cuts) -> tuple[jax.Array, jax.Array]:
        """Gives values and scales, in plain JAX.

        With `cuts`, x is one device's window. The values are that window's, and the scales are the
        whole array's.
        """
        sign, magnitude = _sign_and_magnitude(x)
        scales = self._scales(cuts.maxima(_block_maxima(magnitude, block), x.dtype))
        invert = _reciprocal_of_power_of_two if self.power_of_two else _reciprocal
        scaled = magnitude * spread(invert(cuts.own(scales)), block, x.shape)
        # A cast to FP8 does not saturate.
        rounded = jnp.minimum(scaled, np.float32(jnp.finfo(self.dtype).max)).astype(self.dtype)
        bits = jnp.where(jnp.isnan(scaled), FP8_NAN, rounded.view(jnp.uint8) | sign)
        return bits.view(self.dtype), scales

    def _scales(self, amax: jax.Array) -> jax.Array:
        info = jnp.finfo(self.dtype)
        if self.power_of_two:
            # `top` is 1.75 * 2^(maxexp - 1). The sum carries just when a significand is over 1.75.
            exponent = ((amax.view(jnp.int32) + 0x1FFFFF) >> 23) - (info.maxexp - 1)
            scales = (jnp.maximum(exponent, 1) << 23).view(jnp.float32)
        else:
            scales = jnp.maximum(amax * np.float32(1 / float(info.max)), SMALLEST_SCALE)
        return jnp.where(jnp.isfinite(amax), scales, jnp.nan)

    def cuda(self, x: jax.Array) -> list[jax.Array]:
        return self._custom_call("jaxbf16_quantize", x)

    def _custom_call(self, target: str, *operands: jax.Array, **more: Any) -> list[jax.Array]:
        # Rows that share no scale form one matrix, which is what a GEMM over all of them reads.
        shape = operands[0].shape
        only_rows = all(own.blocks == [ROW] for own in self.quantizers)
        matrices = 1 if only_rows else math.prod(shape[: -1 - self.row_ndim])
        stacked = [x.reshape(matrices, -1, shape[-1]) for x in operands]
        types = [jax.ShapeDtypeStruct(*result) for result in self.results(*stacked)]
        layouts = [layout for own in self.quantizers for layout in own.layouts]
        call = jax.ffi.ffi_call(target, types, output_layouts=layouts)
        outputs = call(*stacked, **self.attributes, **more)
        return [
            y.reshape(like.shape) for y, like in zip(outputs, self.results(*operands), strict=True)
        ]


def _reciprocal(x: jax.Array) -> jax.Array:
    """`1 / x`, rounded as the kernel rounds it. XLA's own division is not exact on a GPU."""
    bits = x.view(jnp.int32)
    significand = bits & 0x7FFFFF | 0x800000
    guess = (2.0**47 / significand.astype(jnp.float32)).astype(jnp.int32)
    remainder = -significand * guess  # 2^47 - significand * guess is small, so wrapping keeps it.
    quotient = guess + (2 * remainder + significand) // (2 * significand)
    inverse = ((252 - (bits >> 23)) << 23) + quotient
    return jnp.where(jnp.isnan(x), x, inverse.view(jnp.float32))


def _reciprocal_of_power_of_two(x: jax.Array) -> jax.Array:
    """Negates the exponent. With no division, XLA has three fusions fewer to compile."""
    inverse = (254 << 23) - x.view(jnp.int32)
    return jnp.where(jnp.isnan(x), x, inverse.view(jnp.float32))


def _sign_and_magnitude(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """FP8's sign bit, and |x| in float32 with subnormals as zero."""
    # Going through the bits also keeps XLA from skipping the rounding that produced x.
    width = 8 * x.dtype.itemsize
    bits = x.view(f"uint{width}")
    sign = (bits >> (width - 1)).astype(jnp.uint8) << 7
    magnitude = (bits << 1 >> 1).view(x.dtype).astype(jnp.float32)
    return sign, jnp.where(magnitude < SMALLEST_SCALE, 0, magnitude)


def _block_maxima(magnitude: jax.Array, block: Block) -> jax.Array:
    # A float maximum drops NaN on CPUs. As integers, the bits keep their order with NaN on top.
    blocks = in_blocks(magnitude.view(jnp.uint32), block)
    return lax.bitcast_convert_type(blocks.max(axis=(-3, -1)), jnp.float32)
