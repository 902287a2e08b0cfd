"""Runs a whole layer as one custom call, for the few tokens of decoding.

XLA puts each custom call in a CUDA graph of its own, so launches can overlap only within one.
"""

import math
from collections.abc import Sequence

import jax
from jax import lax

from jaxbf16._core.dtypes import BF16, E4M3, E5M2, Shaped
from jaxbf16._core.quantized import Quantized
from jaxbf16._core.symbolic import is_symbolic
from jaxbf16._layers.matmul import Matmul, Operand
from jaxbf16._layers.recipe import Recipe
from jaxbf16._layers.weights import Weight
from jaxbf16._ops.gemm.fused import LONGEST_AXIS
from jaxbf16._ops.gemm.problem import K_MULTIPLE
from jaxbf16._ops.gemm.summed import MOST_TERMS

MOST_TOKENS = 32  # `kMaxFewTokens` in xla_ffi/kernels/sm90_gemm/plan.h.


def serves(x: Shaped, parts: Sequence[Matmul], weights: Sequence[Weight]) -> bool:
    """Whether the kernel can run all those products, the first of which reads x."""

    def fits(part: Matmul, w: Weight) -> bool:
        sizes, k = w.shape, w.shape[-1 if part.transposed else -2]
        if len(sizes) > 2 or is_symbolic(*sizes) or part.output.dtype != BF16:
            return False
        in_e4m3 = all(leaf.dtype != E5M2 for leaf in jax.tree.leaves(w))
        return in_e4m3 and k % K_MULTIPLE == 0 and all(0 < n <= LONGEST_AXIS // 2 for n in sizes)

    if is_symbolic(*x.shape) or (x.dtype, parts[0].recipe.forward_dtype) != (BF16, E4M3):
        return False
    return 0 < math.prod(x.shape[:-1]) <= MOST_TOKENS and all(map(fits, parts, weights))


def side_by_side(parts: Sequence[Matmul], x: jax.Array, *weights: Weight) -> list[jax.Array]:
    stored, results = _in_fp8(parts, x, weights), []
    for first in range(0, len(stored), MOST_TERMS):
        own = stored[first : first + MOST_TERMS]
        results += _call("matmuls", parts[0].recipe, x, own, widths=[w.shape[0] for w in own])
    return results


def gated(parts: Sequence[Matmul], x: jax.Array, *weights: Weight) -> list[jax.Array]:
    gate, _, down = stored = _in_fp8(parts, x, weights)
    y, _hidden = _call("swiglu", parts[0].recipe, x, stored, widths=[down.shape[0], gate.shape[0]])
    return [y]


def _in_fp8(parts: Sequence[Matmul], x: jax.Array, weights: Sequence[Weight]) -> list[Quantized]:
    """Each weight as `[N, K]`."""
    pairs = zip(parts, weights, strict=True)
    return [part.prepare_w(Operand(x, None), w, for_dx=False)[0].q for part, w in pairs]


def _call(
    name: str, recipe: Recipe, x: jax.Array, weights: Sequence[Quantized], widths: Sequence[int]
) -> list[jax.Array]:
    tokens = x.reshape(1, -1, x.shape[-1])
    types = [jax.ShapeDtypeStruct((*tokens.shape[:2], n), BF16) for n in widths]
    results = jax.ffi.ffi_call(f"jaxbf16_few_tokens_{name}", types)(
        tokens,
        *(array[None] for array in jax.tree.leaves(weights)),
        power_of_two=recipe.power_of_two,
        batch_invariant=recipe.batch_invariant,
    )
    # As for any `Gemm`, the barrier keeps XLA from repeating the call in a scan.
    return [y.reshape(*x.shape[:-1], -1) for y in lax.optimization_barrier(results)]
