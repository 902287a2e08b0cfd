"""Both passes of `moe` on one device, from plain JAX and the grouped ops of `ragged_dot`.

This defines the arithmetic. It serves every recipe, shape and back end.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.dtypes import BF16, F32, DType
from jaxbf16._core.quantized import ROW, Quantized
from jaxbf16._layers.moe.operands import Backward, Forward, Inputs, Wanted
from jaxbf16._layers.recipe import Recipe, in_fp8, quantizer, wgrad_quantizers
from jaxbf16._layers.weights import GemmWeight
from jaxbf16._ops.dequantize import decode
from jaxbf16._ops.grouped.gemm import GroupedBf16Gemm, GroupedGemm
from jaxbf16._ops.grouped.quantize import GroupedQuantize
from jaxbf16._ops.grouped.wgrad import GroupedBf16Wgrad, GroupedWgradGemm
from jaxbf16._ops.op import Output
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.quantize_swiglu import swiglu_terms
from jaxbf16._ops.totals import Totals
from jaxbf16._sharding.cuts import Cuts

Rows = Quantized | jax.Array  # It is in FP8, unless the recipe has its product in bf16.

# For each weight, the names of the arrays that the backward pass quantizes for its dx and its dw.
DX_OPERANDS = [("d_gate",), ("d_up",), ()]
DW_OPERANDS = [("x", "d_gate columns"), ("x", "d_up columns"), ("h columns", "dy")]


class PlainExperts:
    """Gives each choice a row. Those are sorted by expert, and the invalid ones come last.

    Attributes:
        dtype: That of x, to which each product and the SwiGLU are rounded.
        cuts: If shards of H cut blocks, every array is a window along it.
        measures: For each array that a pass has quantized, a function that gives its totals.
    """

    def __init__(
        self, recipe: Recipe, dtype: DType, experts: jax.Array, count: int, cuts: Cuts
    ) -> None:
        self.recipe, self.dtype, self.experts, self.cuts = recipe, dtype, experts, cuts
        self.valid = (experts >= 0) & (experts < count)
        self.measures: dict[str, Callable[[], list[Totals]]] = {}
        self.numbers = jnp.arange(experts.size, dtype=jnp.int32)
        keys = jnp.where(self.valid, experts, count).ravel()
        keys, self.choice_of_row = lax.sort((keys, self.numbers), num_keys=1)
        self.row_of_choice = jnp.zeros_like(keys).at[self.choice_of_row].set(self.numbers)
        starts = jnp.searchsorted(keys, jnp.arange(count + 1, dtype=jnp.int32))
        self.sizes = jnp.diff(starts).astype(jnp.int32)

    def products(self, inputs: Inputs) -> jax.Array:
        return self._by_choice(jnp.stack(self._gate_and_up(inputs), 1))

    def mended(self, inputs: Inputs, products: jax.Array, is_valid: jax.Array) -> jax.Array:
        """Makes the products of the tokens that lack them."""
        if self.recipe.backend == "xla":
            return lax.cond(is_valid.all(), lambda: products, lambda: self.products(inputs))
        # A branch would wait for the host, but our GEMM skips invalid choices by itself.
        lacking = jnp.where(is_valid[:, None], -1, self.experts)
        others = PlainExperts(self.recipe, self.dtype, lacking, len(self.sizes), self.cuts)
        return jnp.where(is_valid[:, None, None, None], products, others.products(inputs))

    def forward(self, operands: Forward, keeps_products: bool) -> list[jax.Array]:
        products = self._gate_and_up(operands.inputs)
        to_rows = quantizer(self.recipe, self.recipe.forward_dtype, ROW)
        h = self._quantize("h", to_rows, swiglu_terms(*products)[0])
        y = self._combine(self._project(h, operands.w_down), operands.weights)
        return [y, *([self._by_choice(jnp.stack(products, 1))] if keeps_products else [])]

    def backward(self, operands: Backward, products: jax.Array, wanted: Wanted) -> list[jax.Array]:
        recipe = self.recipe
        dy = operands.wide_dy if recipe.dgrad == "bf16" else operands.dy
        # XLA could skip the rounding of these, though the kernel does not.
        dh, products = lax.optimization_barrier(
            (self._multiply(self._of_tokens(dy), operands.w_down, self.dtype), products)
        )
        gate, up = jnp.unstack(self._by_row(products), axis=1)
        weights, [h] = self._by_row(operands.weights)[:, None], swiglu_terms(gate.astype(F32), up)
        d_gate, d_up = swiglu_terms(gate, up, weights * dh.astype(F32))

        gradients = []
        if wanted.weights is not None:
            dots = self._by_choice((dh.astype(F32) * h).sum(1))
            gradients.append(jnp.where(self.valid, dots, 0))
        if wanted.x is not None:
            of_gate = self._multiply(self._for_dx("d_gate", d_gate), operands.w_gate, F32)
            of_up = self._multiply(self._for_dx("d_up", d_up), operands.w_up, F32)
            gradients.append(self._combine((of_gate + of_up).astype(self.dtype)))

        makers: dict[str, Callable[[], jax.Array]] = {
            "x": lambda: self._widened(operands.x),
            "dy": lambda: self._widened(
                operands.wide_dy if recipe.wgrad == "bf16" else operands.dy
            ),
            "h columns": lambda: (weights * h).astype(self.dtype),
            "d_gate columns": lambda: d_gate,
            "d_up columns": lambda: d_up,
        }
        for_dw = functools.cache(lambda name, side: self._for_dw(name, side, makers[name]()))
        return gradients + [
            self._dw(for_dw(DW_OPERANDS[i][0], 0), for_dw(DW_OPERANDS[i][1], 1), dtype)
            for i, dtype in wanted.dws.items()
        ]

    def _gate_and_up(self, inputs: Inputs) -> list[jax.Array]:
        rows = self._of_tokens(in_fp8(inputs.x, self.recipe))
        return lax.optimization_barrier([self._project(rows, w) for w in inputs[1:]])

    def _of_tokens(self, x: Rows | None) -> Rows:
        tokens = self.choice_of_row // self.valid.shape[1]
        return jax.tree.map(lambda array: array[tokens], x)

    def _widened(self, x: Rows | None) -> jax.Array:
        rows = self._of_tokens(x)
        return decode(rows, BF16) if isinstance(rows, Quantized) else rows

    def _by_row(self, of_choices: jax.Array) -> jax.Array:
        return lax.collapse(of_choices, 0, 2)[self.choice_of_row]

    def _by_choice(self, rows: jax.Array) -> jax.Array:
        return rows[self.row_of_choice.reshape(self.valid.shape)]

    def _combine(self, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        terms = self._by_choice(lax.optimization_barrier(rows)).astype(F32)
        terms = terms if weights is None else terms * weights[..., None]
        terms = jnp.where(self.valid[..., None], terms, 0)
        if not self.recipe.batch_invariant:
            return terms.sum(1).astype(self.dtype)
        # Without a loop, the shape decides which of the products are fused with their additions.
        zeros = jnp.zeros(terms.shape[::2], F32)
        total, _ = lax.scan(lambda total, term: (total + term, None), zeros, terms.swapaxes(0, 1))
        return total.astype(self.dtype)

    def _quantize(self, name: str, like: Quantize, x: jax.Array) -> Quantized:
        if self.cuts and like.row_major:
            values, scales = like.encode(x, ROW, self.cuts)
            return Quantized(values, self.cuts.own(scales), ROW)
        op = GroupedQuantize.like(like, example_ndim=0)
        self.measures[name] = functools.partial(op.measure, x, self.sizes, self.numbers)
        return op.apply(self.sizes, len(x), x)[0]

    def _for_dx(self, name: str, x: jax.Array) -> Rows:
        if self.recipe.dgrad == "bf16":
            return x.astype(BF16)
        return self._quantize(name, quantizer(self.recipe, self.recipe.gradient_dtype, ROW), x)

    def _for_dw(self, name: str, side: int, x: jax.Array) -> Rows:
        if self.recipe.wgrad == "bf16":
            return x
        return self._quantize(name, wgrad_quantizers(self.recipe)[side], x)

    def _project(self, x: Rows, w: GemmWeight) -> jax.Array:
        """A product of the forward pass."""
        return self._multiply(x, w, self.dtype, batch_invariant=self.recipe.batch_invariant)

    def _multiply(
        self, x: Rows, w: GemmWeight | jax.Array | None, dtype: DType, batch_invariant: bool = False
    ) -> jax.Array:
        op: GroupedGemm | GroupedBf16Gemm = GroupedBf16Gemm("xla", Output(dtype), example_ndim=0)
        if isinstance(w, GemmWeight):
            op = GroupedGemm(
                self.recipe.backend, op.output, w.dtype, w.swapped, batch_invariant, example_ndim=0
            )
        return op(*jax.tree.leaves((x, w)), self.sizes, self.numbers)[0]

    def _dw(self, x: Rows, dy: Rows, dtype: DType) -> jax.Array:
        op: GroupedWgradGemm | GroupedBf16Wgrad
        op = GroupedBf16Wgrad("xla", Output(dtype), example_ndim=0)
        if isinstance(x, Quantized):
            op = GroupedWgradGemm(self.recipe.backend, op.output, x.block, example_ndim=0)
        return op(*jax.tree.leaves((x, dy)), self.sizes, self.numbers)[0]
