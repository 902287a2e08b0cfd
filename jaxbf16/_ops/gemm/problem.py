"""A blockwise FP8 GEMM, and how it is brought to the form that the custom calls take."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._core.dtypes import F32, DType
from jaxbf16._core.quantized import (
    BLOCK,
    COLUMN_MAJOR,
    ROW,
    ROW_MAJOR,
    Quantized,
    blocking_code,
    in_row_blocks,
)
from jaxbf16._sharding.latency import gemm_call

K_MULTIPLE = 16  # TMA and cuBLASLt need rows of FP8 values to be aligned to so many bytes.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    """`gelu(product + bias + accumulate)` in float32, rounded once to `dtype`."""

    dtype: DType = dataclasses.field(metadata={"static": True})
    bias: jax.Array | None = None  # [..., N]
    accumulate: jax.Array | None = None  # [..., M, N]
    gelu: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, product: jax.Array) -> jax.Array:
        total = product.astype(jnp.float32)
        if self.bias is not None:
            total += lax.broadcast_to_rank(self.bias[..., None, :], total.ndim).astype(jnp.float32)
        if self.accumulate is not None:
            total += self.accumulate.astype(jnp.float32)
        return (jax.nn.gelu(total, approximate=True) if self.gelu else total).astype(self.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """`epilogue(a[..., M, K] @ b[..., N, K].mT)`, for operands of one rank that broadcast.

    Once it is stacked, the operands are `a[G, M, K]` and `b[G, N, K]`, any bias is `[N]`, and any
    accumulator is `[G, M, N]`. If it is `batch_invariant`, its epilogue only rounds.
    """

    a: Quantized
    b: Quantized
    epilogue: Epilogue
    sm_count: int | None = dataclasses.field(default=None, metadata={"static": True})
    batch_invariant: bool = dataclasses.field(default=False, metadata={"static": True})


def stack(problem: Problem) -> tuple[Problem, Callable[[jax.Array], jax.Array]]:
    """Folds the batch axes into one. Also gives the way back from the stacked result."""
    a, b = _with_one_batch_shape(problem.a), _with_one_batch_shape(problem.b)
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, n, epilogue = a.shape[-2], b.shape[-2], problem.epilogue

    # A batch axis that only one operand has adds to its rows, so that it costs no further GEMM.
    only_a = [i for i, size in enumerate(batch) if b.shape[i] != size]
    only_b = [i for i, size in enumerate(batch) if a.shape[i] != size]
    shared = [i for i in range(len(batch)) if i not in only_a + only_b]
    a, b = _stack_operand(a, shared, only_a), _stack_operand(b, shared, only_b)
    shape = (*batch, m, n)
    order = [*shared, *only_a, len(batch), *only_b, len(batch) + 1]

    def unstack(result: jax.Array) -> jax.Array:
        return result.reshape([shape[i] for i in order]).transpose(np.argsort(order))

    stacked = dataclasses.replace(problem, a=a, b=b, epilogue=Epilogue(F32))
    if not _can_fuse(epilogue, shape):
        return stacked, lambda y: epilogue(unstack(y))
    bias, accumulate = epilogue.bias, epilogue.accumulate
    if bias is not None:
        bias = jnp.tile(bias.reshape(n), b.shape[1] // n)
    if accumulate is not None:
        accumulate = accumulate.transpose(order).reshape(*a.shape[:2], b.shape[1])
    fused = dataclasses.replace(epilogue, bias=bias, accumulate=accumulate)
    return dataclasses.replace(stacked, epilogue=fused), unstack


def custom_call(
    target: str, stacked: Problem, workspace: Sequence[jax.ShapeDtypeStruct] = ()
) -> jax.Array:
    """Calls one of the two handlers of `fp8_gemm`, which take the same arguments."""
    a, b = padded(stacked.a, 1, K_MULTIPLE), padded(stacked.b, 1, K_MULTIPLE)
    epilogue = stacked.epilogue
    operands = [a.values, a.scales, b.values, b.scales]
    layouts = layouts_of(a, b)
    if epilogue.bias is not None:
        operands.append(epilogue.bias)
        layouts.append((0,))
    aliases = {}
    if epilogue.accumulate is not None:
        aliases[len(operands)] = 0
        operands.append(epilogue.accumulate)
        layouts.append(ROW_MAJOR)

    results = [jax.ShapeDtypeStruct((*a.shape[:2], b.shape[1]), epilogue.dtype), *workspace]
    flops = 2 * a.values.size * b.shape[1]
    return gemm_call(target, results, flops, input_layouts=layouts, input_output_aliases=aliases)(
        *operands,
        a_blocking=blocking_code(a.block),
        b_blocking=blocking_code(b.block),
        has_bias=epilogue.bias is not None,
        accumulates=epilogue.accumulate is not None,
        gelu=epilogue.gelu,
        sm_count=np.int64(stacked.sm_count or 0),
    )[0]


def layouts_of(*operands: Quantized) -> list[tuple[int, ...]]:
    """The layouts in which the handlers read the values and then the scales of each operand."""
    of_scales = (COLUMN_MAJOR if q.block == ROW else ROW_MAJOR for q in operands)
    return [layout for scales in of_scales for layout in (ROW_MAJOR, scales)]


def pad_to(x: jax.Array, *multiples: int) -> jax.Array:
    edges = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)]
    return jnp.pad(x, edges) if any(after for _, after in edges) else x


def padded(q: Quantized, rows: int, columns: int) -> Quantized:
    """Pads `q[G, R, C]` with zeros to multiples that divide 128, which adds no block."""
    scales = pad_to(q.scales, 1, rows if q.block == ROW else 1, 1)
    return Quantized(pad_to(q.values, 1, rows, columns), scales, q.block)


def _can_fuse(epilogue: Epilogue, shape: tuple[int, ...]) -> bool:
    """`vmap` can give each matrix a bias of its own, or one accumulator to several."""
    bias, accumulate = epilogue.bias, epilogue.accumulate
    one_bias = bias is None or bias.size == shape[-1]
    return one_bias and (accumulate is None or accumulate.shape == shape)


def _with_one_batch_shape(q: Quantized) -> Quantized:
    """`vmap` can map the values without the scales, or the reverse."""
    batch = jnp.broadcast_shapes(q.values.shape[:-2], q.scales.shape[:-2])
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, *x.shape[-2:])), q)


def _stack_operand(q: Quantized, shared: Sequence[int], own: Sequence[int]) -> Quantized:
    """Gives `[matrices, rows, K]`, with the `own` batch axes among the rows."""
    if own and q.shape[-2] % BLOCK:
        q = in_row_blocks(q)  # A tile must not span two matrices.
    matrices = math.prod(q.shape[i] for i in shared)
    in_front = range(len(shared))
    return jax.tree.map(
        lambda x: jnp.moveaxis(x, shared, in_front).reshape(matrices, -1, x.shape[-1]), q
    )
