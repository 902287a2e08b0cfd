"""Both passes of `moe` on one device, from its own kernels.

xla_ffi/kernels/experts/experts.h describes the rows that these pass to each other.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbf16._core.dtypes import BF16, E4M3, F32, DType
from jaxbf16._core.quantized import BLOCK, COLUMN, ROW, Quantized, blocking_code
from jaxbf16._layers.moe.operands import Backward, Forward, Inputs, Wanted
from jaxbf16._layers.recipe import X_BLOCKS, Recipe, in_fp8, quantizer, wgrad_quantizers
from jaxbf16._layers.weights import GemmWeight
from jaxbf16._ops.gemm.fused import CLUSTER_TILE, LONGEST_AXIS
from jaxbf16._ops.gemm.problem import layouts_of
from jaxbf16._ops.grouped.groups import most_pieces
from jaxbf16._ops.op import Result
from jaxbf16._ops.quantize import Quantize

MOST_EXPERTS, SORT_CTAS = 1024, 128  # As in experts.h.
# For dw, a large expert's rows are cut into pieces. All the rows would make about eight waves.
TILES_OF_PIECES, SHORTEST_PIECE = 512, 8 * BLOCK
WIDEST_FOR_FEW_TOKENS = 2**19  # Their grid has a CTA for every 16 columns, and under 2^16 of those.


def serves(recipe: Recipe, dtype: DType, operands: Forward | Backward) -> bool:
    """Whether the kernels can run a pass that has all its products in FP8."""
    weights = [w for w in jax.tree.leaves(operands, _is_weight) if _is_weight(w)]
    if dtype != BF16 or {recipe.forward_dtype, *(w.dtype for w in weights)} != {E4M3}:
        return False
    count, *sizes = weights[0].q.shape
    rows = _padded_rows(operands.experts.size, count)
    tiles = rows // BLOCK * max(sizes) // BLOCK
    fits = count <= MOST_EXPERTS and max(rows, tiles, *sizes) <= LONGEST_AXIS
    return fits and all(size % BLOCK == 0 for size in sizes)


class Sorted(NamedTuple):
    table: jax.Array
    row_of_choice: jax.Array
    choice_of_row: jax.Array
    token_of_row: jax.Array


class Sm90Experts:
    """It has the methods of `PlainExperts`, for the passes that it `serves`."""

    def __init__(self, recipe: Recipe, experts: jax.Array, count: int) -> None:
        self.recipe, self.experts, self.count = recipe, experts, count
        self.rows = _padded_rows(experts.size, count)

    def products(self, inputs: Inputs) -> jax.Array:
        return self._swiglu(inputs, keeps_products=True)[1][0]

    def mended(self, inputs: Inputs, products: jax.Array, is_valid: jax.Array) -> jax.Array:
        lacking = jnp.where(is_valid[:, None], -1, self.experts)
        return Sm90Experts(self.recipe, lacking, self.count)._swiglu(inputs, True, products)[1][0]

    def forward(self, operands: Forward, keeps_products: bool) -> list[jax.Array]:
        inputs, weights = operands.inputs, operands.weights
        is_few = not (isinstance(inputs.x, Quantized) or keeps_products)
        if is_few and max(inputs.w_gate.q.shape) <= WIDEST_FOR_FEW_TOKENS:
            return [self._few_tokens(operands)]
        h, products = self._swiglu(inputs, keeps_products)
        return [self._multiply_and_combine([h], [operands.w_down], weights), *products]

    def backward(self, operands: Backward, products: jax.Array, wanted: Wanted) -> list[jax.Array]:
        dots, (d_gate, of_gate, d_up, of_up, *h) = self._gradients(
            operands, products, 2 in wanted.dws
        )
        gradients = []
        if wanted.weights is not None:
            gradients.append(jnp.where(self._sorted.row_of_choice >= 0, dots.sum(2), 0))
        if wanted.x is not None:
            both: Any = operands.w_gate, operands.w_up
            gradients.append(self._multiply_and_combine([d_gate, d_up], both))
        x = functools.cache(lambda: self._requantize(operands.x, side=0))
        for i, dtype in wanted.dws.items():
            dy = (of_gate, of_up)[i] if i < 2 else self._requantize(operands.dy, side=1)
            gradients.append(self._dw((x() if i < 2 else h[0]).mT, dy.mT, dtype))
        return gradients

    @functools.cached_property
    def _sorted(self) -> Sorted:
        table, scratch = (self.count + 2, 3), (SORT_CTAS, self.count)
        shapes = [table, self.experts.shape, (self.rows,), (self.rows,), scratch]
        types = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
        return Sorted(*jax.ffi.ffi_call("jaxbf16_moe_sort", types)(self.experts)[:-1])

    @property
    def _gathering(self) -> list[jax.Array]:
        """The first operands of a GEMM that gathers its rows."""
        return [self._sorted.table, self._sorted.choice_of_row, self._sorted.token_of_row]

    def _for_rows(self, x: Quantized) -> Quantized:
        """The tokens as one matrix, with the scales of each row. The kernels gather the values."""
        tokens = self._sorted.token_of_row
        scales = x.scales.T.at[:, tokens].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        return Quantized(x.values[None], scales.T[None], ROW)

    def _swiglu(
        self, inputs: Inputs, keeps_products: bool, *old: jax.Array
    ) -> tuple[Quantized, list[jax.Array]]:
        """Gives h, and any products. Given `old` ones, it writes its valid choices over those."""
        x, gate, up = self._for_rows(in_fp8(inputs.x, self.recipe)), *map(_k_major, inputs[1:])
        hidden = gate.shape[1]
        products = Result((*self.experts.shape, 2, hidden), BF16)
        operands = [*self._gathering, x, gate, up, *old]
        [h], kept = self._call(
            "swiglu_gemm",
            operands,
            aliases={len(jax.tree.leaves(operands)) - 1: 2} if old else None,
            quantizers=[quantizer(self.recipe, E4M3, ROW)],
            columns=hidden,
            after=[products] * keeps_products,
            power_of_two=self.recipe.power_of_two,
        )
        return h, kept

    def _gradients(
        self, operands: Backward, products: jax.Array, needs_h: bool
    ) -> tuple[jax.Array, list[Quantized]]:
        """The terms of the weights' gradient, d_gate and d_up in both layouts, and h for its dw."""
        recipe, w, dy = self.recipe, operands.w_down, operands.dy
        assert isinstance(w, GemmWeight)
        assert dy
        down, block = _k_major(w), X_BLOCKS[recipe.wgrad] if needs_h else None
        both_ways = quantizer(recipe, recipe.gradient_dtype, ROW, COLUMN)
        quantized, [dots] = self._call(
            "gradient_gemm",
            [*self._gathering, self._for_rows(dy), down, products, operands.weights],
            before=[Result((*self.experts.shape, down.shape[1] // BLOCK), F32)],
            quantizers=[both_ways, both_ways, quantizer(recipe, E4M3, None, block)],
            columns=down.shape[1],
            product=blocking_code(block),
            power_of_two=recipe.power_of_two,
        )
        return dots, quantized

    def _requantize(self, x: Any, side: int) -> Quantized:
        op = wgrad_quantizers(self.recipe)[side]
        return self._call(
            "requantize",
            [self._for_rows(x), self._sorted.token_of_row],
            quantizers=[op],
            columns=x.shape[1],
            blocking=blocking_code(op.column_major),
            power_of_two=op.power_of_two,
        )[0][0]

    def _dw(self, x: Quantized, dy: Quantized, dtype: DType) -> jax.Array:
        shape = x.shape[1], dy.shape[1]
        tiles = math.prod(math.ceil(size / CLUSTER_TILE) for size in shape)
        pieces = min(TILES_OF_PIECES // tiles, self.rows // SHORTEST_PIECE)
        scratch = [Result((pieces, *shape), F32), Result((self.count + pieces, 4), jnp.int32)]
        return self._call(
            "wgrad_gemm",
            [self._sorted.table, x, dy],
            after=[Result((self.count, *shape), dtype), *scratch],
            a_blocking=blocking_code(x.block),
        )[1][0]

    def _multiply_and_combine(
        self, xs: Sequence[Quantized], ws: Sequence[GemmWeight], *weights: jax.Array
    ) -> jax.Array:
        terms = [q for x, w in zip(xs, ws, strict=True) for q in (x, _k_major(w))]
        columns = terms[1].shape[1]
        _, [rows] = self._call(
            "summed_gemm",
            [self._sorted.table, *terms],
            after=[Result((1, self.rows, columns), BF16)],
        )
        return _combine(rows, self._sorted.row_of_choice, *weights)

    def _few_tokens(self, operands: Forward) -> jax.Array:
        (x, *first_two), experts = operands.inputs, operands.experts
        matrices = list(map(_k_major, (*first_two, operands.w_down)))
        hidden = Result((*experts.shape, matrices[0].shape[1]), BF16)
        call = functools.partial(self._call, power_of_two=self.recipe.power_of_two)
        if not self.recipe.batch_invariant:
            arrays = [x, experts, operands.weights, *matrices]
            return call("few_tokens", arrays, after=[Result(x.shape, BF16), hidden])[1][0]
        # Those kernels add in an order of their own, and this one as the GEMMs do.
        after = [Result((1, experts.size, x.shape[1]), BF16), hidden]
        rows = call("few_tokens_invariant", [x, experts, *matrices], after=after)[1][0]
        choices = jnp.arange(experts.size, dtype=jnp.int32).reshape(experts.shape)
        is_valid = (experts >= 0) & (experts < self.count)
        return _combine(rows, jnp.where(is_valid, choices, -1), operands.weights)

    def _call(
        self,
        name: str,
        operands: Sequence[Any],
        *,
        before: Sequence[Result] = (),
        quantizers: Sequence[Quantize] = (),
        columns: int = 0,
        after: Sequence[Result] = (),
        aliases: dict[int, int] | None = None,
        **attributes: Any,
    ) -> tuple[list[Quantized], list[jax.Array]]:
        """Gives the results in FP8, which have so many `columns`, and those before and after."""
        like = jax.ShapeDtypeStruct((1, self.rows, columns), BF16)
        quantized = [result for op in quantizers for result in op.results(like)]
        layouts = [layout for op in quantizers for layout in op.layouts]
        results = jax.ffi.ffi_call(
            f"jaxbf16_moe_{name}",
            [jax.ShapeDtypeStruct(*result) for result in (*before, *quantized, *after)],
            input_layouts=[
                layout
                for x in operands
                for layout in (layouts_of(x) if isinstance(x, Quantized) else [None])
            ],
            output_layouts=[None] * len(before) + layouts + [None] * len(after),
            input_output_aliases=aliases,
        )(*jax.tree.leaves(operands), **attributes)
        own = results[len(before) :][: len(quantized)]
        blocks = [block for op in quantizers for block in op.blocks]
        others = [*results[: len(before)], *results[len(before) + len(quantized) :]]
        return list(map(Quantized, own[::2], own[1::2], blocks)), others


def _combine(rows: jax.Array, row_of_choice: jax.Array, *weights: jax.Array) -> jax.Array:
    out = jax.ShapeDtypeStruct((len(row_of_choice), rows.shape[2]), BF16)
    return jax.ffi.ffi_call("jaxbf16_moe_combine", out)(rows, row_of_choice, *weights)


def _padded_rows(choices: int, count: int) -> int:
    return most_pieces((1, count), choices, BLOCK) * BLOCK


def _is_weight(node: object) -> bool:
    return isinstance(node, GemmWeight)


def _k_major(w: GemmWeight) -> Quantized:
    q = Quantized(w.q.values.view(w.dtype), w.q.scales, w.q.block)
    return q.mT if w.swapped else q
