"""Folds the batch axes of a blockwise FP8 product into the one that the custom calls take."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf16._ops.epilogue import Epilogue
from jaxbf16._ops.quantized import BLOCK, Quantized, in_row_blocks

# For `a[G, M, K]` and `b[G, N, K]`, with any bias as `[N]` and any accumulator as `[G, M, N]`.
StackedGemm = Callable[[Quantized, Quantized, Epilogue], jax.Array]


def stacked_product(gemm: StackedGemm, a: Quantized, b: Quantized, epilogue: Epilogue) -> jax.Array:
    """`epilogue(a @ b.mT)`, for operands of one rank whose batch axes broadcast."""
    a, b = _with_one_batch_shape(a), _with_one_batch_shape(b)
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, n = a.shape[-2], b.shape[-2]

    # A batch axis that only one operand has adds to its rows, so that it costs no further GEMM.
    only_a = [i for i, size in enumerate(batch) if b.shape[i] != size]
    only_b = [i for i, size in enumerate(batch) if a.shape[i] != size]
    shared = [i for i in range(len(batch)) if i not in only_a + only_b]
    a, b = _stack(a, shared, only_a), _stack(b, shared, only_b)
    shape = (*batch, m, n)
    order = [*shared, *only_a, len(batch), *only_b, len(batch) + 1]

    def product(fused: Epilogue) -> jax.Array:
        stacked = gemm(a, b, fused)
        return stacked.reshape([shape[i] for i in order]).transpose(np.argsort(order))

    if not _can_fuse(epilogue, shape):
        return epilogue(product(Epilogue(jnp.dtype(jnp.float32))))
    bias, accumulate = epilogue.bias, epilogue.accumulate
    if bias is not None:
        bias = jnp.tile(bias.reshape(n), b.shape[1] // n)
    if accumulate is not None:
        accumulate = accumulate.transpose(order).reshape(*a.shape[:2], b.shape[1])
    return product(epilogue._replace(bias=bias, accumulate=accumulate))


def _can_fuse(epilogue: Epilogue, shape: tuple[int, ...]) -> bool:
    """`vmap` can give each matrix a bias of its own, or one accumulator to several."""
    bias, accumulate = epilogue.bias, epilogue.accumulate
    one_bias = bias is None or bias.size == shape[-1]
    return one_bias and (accumulate is None or accumulate.shape == shape)


def _with_one_batch_shape(q: Quantized) -> Quantized:
    """`vmap` can map the values without the scales, or the reverse."""
    batch = jnp.broadcast_shapes(q.values.shape[:-2], q.scales.shape[:-2])
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, *x.shape[-2:])), q)


def _stack(q: Quantized, shared: Sequence[int], own: Sequence[int]) -> Quantized:
    """Gives `[matrices, rows, K]`, with the `own` batch axes among the rows."""
    if own and q.shape[-2] % BLOCK:
        q = in_row_blocks(q)  # A tile must not span two matrices.
    matrices = math.prod(q.shape[i] for i in shared)
    in_front = range(len(shared))
    return jax.tree.map(
        lambda x: jnp.moveaxis(x, shared, in_front).reshape(matrices, -1, x.shape[-1]), q
    )
