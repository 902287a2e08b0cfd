"""A head's dw, from the operands that each chunk of tokens leaves.

A few chunks are held and go through one GEMM. More are added to a float32 dw, one at a time.
"""

import dataclasses
from typing import Any, Protocol

import jax
from jax import lax

from jaxbf16._core.dtypes import BF16, E4M3, F32, DType
from jaxbf16._core.quantized import Quantized
from jaxbf16._layers.recipe import Recipe
from jaxbf16._ops.gemm.bf16 import Bf16Gemm
from jaxbf16._ops.gemm.fp8 import Fp8Gemm, fp8_gemm
from jaxbf16._ops.gemm.summed import MOST_TERMS, SummedGemm
from jaxbf16._ops.op import Output


class WeightGradient(Protocol):
    """Computes dw from each chunk's `(x[T, K], dy[T, V])`. dw may have the padding of dy."""

    def can_hold(self, count: int, length: int, width: int) -> bool:
        """Whether one GEMM can take so many chunks, whose dy is no larger than a float32 dw."""

    def hold(self, held: Any, operands: Any, index: int, count: int) -> Any:
        """Adds a chunk's operands to those that are held, which are None at first."""

    def product(self, held: Any, dtype: DType, before: jax.Array | None = None) -> jax.Array:
        """dw. With `before`, one chunk is held, and its dw is added to that."""


@dataclasses.dataclass(frozen=True)
class InBf16:
    transposed: bool

    def can_hold(self, count: int, length: int, width: int) -> bool:
        return count * length * BF16.itemsize <= width * F32.itemsize

    def hold(self, held: Any, operands: Any, index: int, count: int) -> Any:
        arrays = [x.astype(BF16) for x in operands]
        if count == 1:
            return [x[None] for x in arrays]
        stacks = held or [lax.empty((count, *x.shape), BF16) for x in arrays]
        return [stack.at[index].set(x) for stack, x in zip(stacks, arrays, strict=True)]

    def product(self, held: Any, dtype: DType, before: jax.Array | None = None) -> jax.Array:
        labels = map(tuple, ("ctk", "ctv", "vk" if self.transposed else "kv"))
        [dw] = Bf16Gemm("xla", Output(dtype), *labels)(*held)
        return dw if before is None else dw + before


@dataclasses.dataclass(frozen=True)
class InFp8:
    transposed: bool
    recipe: Recipe

    def can_hold(self, count: int, length: int, width: int) -> bool:
        recipe = self.recipe
        in_e4m3 = recipe.forward_dtype == recipe.gradient_dtype == E4M3
        has_kernel = in_e4m3 and (self.transposed or recipe.wgrad == "vector")
        is_small = count <= MOST_TERMS and count * length <= width * F32.itemsize
        return has_kernel and recipe.backend != "cublaslt" and is_small

    def hold(self, held: Any, operands: Any, index: int, count: int) -> Any:
        x, dy = (q.mT for q in operands)
        return [*(held or ()), (dy, x) if self.transposed else (x, dy)]

    def product(self, held: Any, dtype: DType, before: jax.Array | None = None) -> jax.Array:
        first: tuple[Quantized, Quantized] = held[0]
        backend = self.recipe.backend
        if len(held) == 1:
            return fp8_gemm(*first, out_dtype=dtype, accumulate=before, backend=backend)
        part = Fp8Gemm(backend, Output(F32), (first[0].block, first[1].block))
        return SummedGemm(backend, Output(dtype), (part,) * len(held))(*jax.tree.leaves(held))[0]
