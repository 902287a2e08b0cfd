"""An activation or a gradient, ready for both of the products that read it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxbf16._linear.weight_gradient import flatten_tokens
from jaxbf16._ops.quantize import Quantize
from jaxbf16._ops.quantized import BLOCK, Quantized

ByToken = tuple[jax.Array, jax.Array]  # Values and scales, as [*batch, features, *tokens].


class Operand(NamedTuple):
    """Where a field is an array, its product rounds or quantizes that itself."""

    for_weight: Quantized | jax.Array  # For the product with the weight: the forward one, or dx.
    for_dw: ByToken | jax.Array | None


def in_blocks(op: Quantize, arrays: Sequence[jax.Array], token_ndim: int) -> list[Operand]:
    """What `op` makes of `arrays` in one pass: 1x128 blocks, and those along flattened tokens."""
    shape = arrays[0].shape
    if token_ndim > 1 and shape[-2] % BLOCK:
        flat = in_blocks(op, [flatten_tokens(x, token_ndim) for x in arrays], 1)
        return [
            Operand(jax.tree.map(lambda a: a.reshape(*shape[:-1], a.shape[-1]), rows), by_token)
            for rows, by_token in flat
        ]

    def tokens_last(a: jax.Array) -> jax.Array:
        return jnp.moveaxis(a, -1, -token_ndim - 1)

    results = dataclasses.replace(op, row_ndim=token_ndim).apply(*arrays)
    return [
        Operand(rows, (tokens_last(columns.values), tokens_last(columns.scales)))
        for rows, columns in zip(results[::2], results[1::2], strict=True)
    ]
