"""The three products of a linear layer, and what the forward one keeps for the other two."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxbf16._linear.recipe import Recipe
from jaxbf16._ops.bf16_dot import bf16_dot
from jaxbf16._ops.checks import DType
from jaxbf16._ops.dequantize import dequantize
from jaxbf16._ops.fp8_gemm import fp8_gemm
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.quantized import COLUMN, ROW, TILE, Block, Quantized
from jaxbf16._runtime.backends import Backend

Operand = jax.Array | Quantized


class Saved(NamedTuple):
    """Operands of the backward products, with the contracted axis last. None where not needed."""

    x: Operand | None  # [*batch, K, tokens]
    w: Operand | None  # [*batch, K, N]


@dataclasses.dataclass(frozen=True)
class Linear:
    """`x[*batch, *tokens, K] @ w[*batch, K, N]`, or with `transposed`, `w[*batch, N, K].mT`."""

    recipe: Recipe
    transposed: bool
    out_dtype: DType

    def forward(
        self, x: jax.Array, w: Operand, *, for_dx: bool = False, for_dw: bool = False
    ) -> tuple[jax.Array, Saved]:
        recipe = self.recipe
        rows = _flatten_tokens(x, len(w.shape) - 2)
        by_token = {"vector": COLUMN, "tile": TILE, "bf16": None}[recipe.wgrad] if for_dw else None
        x_rows, x_columns = self._quantize(rows, recipe.forward_dtype, ROW, by_token)
        w_forward, w_backward = self._weight_operands(w, for_dx)
        y = self._product(x_rows or rows, w_forward, self.out_dtype)
        saved_x = x_columns or rows.astype(jnp.bfloat16).mT if for_dw else None
        return y.reshape(*x.shape[:-1], y.shape[-1]), Saved(saved_x, w_backward)

    def backward(
        self, saved: Saved, dy: jax.Array, batch_ndim: int, x_dtype: DType, w_dtype: DType
    ) -> tuple[jax.Array | None, jax.Array | None]:
        rows = _flatten_tokens(dy, batch_ndim)
        dy_rows, dy_columns = self._quantize(
            rows,
            self.recipe.gradient_dtype,
            ROW if isinstance(saved.w, Quantized) else None,
            COLUMN if isinstance(saved.x, Quantized) else None,
        )
        dx = dw = None
        if saved.w is not None:
            dx = self._product(dy_rows or rows, saved.w, x_dtype)
            dx = dx.reshape(*dy.shape[:-1], dx.shape[-1])
        if saved.x is not None:
            a, b = saved.x, dy_columns or rows.mT
            dw = self._product(b, a, w_dtype) if self.transposed else self._product(a, b, w_dtype)
        return dx, dw

    def _weight_operands(self, w: Operand, for_dx: bool) -> tuple[Any, Operand | None]:
        """The weight as `[N, K]` for the forward product, and as `[K, N]` for dx."""
        in_fp8 = for_dx and self.recipe.dgrad == "fp8"
        stored: Quantized | None
        swapped: Quantized | None
        if isinstance(w, Quantized):
            stored, swapped = w, w.mT
        else:
            wanted = (TILE, TILE if in_fp8 else None)
            blocks = wanted if self.transposed else wanted[::-1]
            stored, swapped = self._quantize(w, self.recipe.forward_dtype, *blocks)
        forward, backward = (stored, swapped) if self.transposed else (swapped, stored)
        if for_dx and not in_fp8:
            wide = dequantize(w, jnp.bfloat16) if isinstance(w, Quantized) else w
            return forward, (wide.mT if self.transposed else wide).astype(jnp.bfloat16)
        return forward, backward if for_dx else None

    def _quantize(
        self, x: jax.Array, dtype: DTypeLike, as_is: Block | None, swapped: Block | None
    ) -> tuple[Quantized | None, Quantized | None]:
        """x in `as_is` blocks, and the transpose of x in `swapped` blocks, from one pass."""
        if not (as_is or swapped):
            return None, None
        backend: Backend = self.recipe.backend if self.recipe.backend in ("auto", "xla") else "cuda"
        op = Quantize(backend, jnp.dtype(dtype), self.recipe.power_of_two, as_is, swapped)
        results = op.apply(x)
        return as_is and results[0], swapped and results[-1].mT

    def _product(self, a: Operand, b: Any, dtype: DType) -> jax.Array:
        if isinstance(a, Quantized):
            return fp8_gemm(a, b, out_dtype=dtype, backend=self.recipe.backend)
        return bf16_dot(a, b, dtype)


def _flatten_tokens(x: jax.Array, batch_ndim: int) -> jax.Array:
    return x.reshape(*x.shape[:batch_ndim], math.prod(x.shape[batch_ndim:-1]), x.shape[-1])
