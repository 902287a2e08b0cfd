"""A `Quantized` parameter, which a model takes for an array, on its way to a product.

Each move of the array is repeated on the values and their scales, where that keeps blocks whole.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.quantized import BLOCK, Quantized, scales_shape
from jaxbf16._runtime.compat import Eqn
from jaxbf16._sharding.specs import Spec, mesh_of, shard_count, spec_of, with_spec

UNCHANGED = {"copy", "stop_gradient", "name", "sharding_constraint"}


def moved(eqn: Eqn, q: Quantized, indices: Sequence[Any]) -> list[Quantized] | None:
    """The results of `eqn` on q, or None if they have no form in FP8."""
    name, params = eqn.primitive.name, eqn.params
    shapes = [v.aval.shape for v in eqn.outvars]
    ndim, keeps_matrices = len(q.shape), shapes[0][-2:] == q.shape[-2:]

    def each(move: Any) -> list[Quantized]:
        return [jax.tree.map(move, q)]

    if name in UNCHANGED:
        return [q]
    if name == "reshard":
        return [_placed(q, spec_of(eqn.outvars[0].aval))]
    if name == "transpose" and set(params["permutation"][-2:]) == {ndim - 2, ndim - 1}:
        return each(lambda x: x.transpose(params["permutation"]))
    if name in ("squeeze", "broadcast_in_dim") or (name == "reshape" and not params["dimensions"]):
        same_size = math.prod(shapes[0]) == math.prod(q.shape)
        if keeps_matrices and same_size:
            return each(lambda x: x.reshape(*shapes[0][:-2], *x.shape[-2:]))
    if name == "unstack" and params["axis"] < ndim - 2:
        parts = (jnp.unstack(x, axis=params["axis"]) for x in (q.values, q.scales))
        return [Quantized(values, scales, q.block) for values, scales in zip(*parts, strict=True)]
    if name == "dynamic_slice" and keeps_matrices:
        return each(lambda x: lax.dynamic_slice(x, indices, (*shapes[0][:-2], *x.shape[-2:])))
    if name == "gather" and keeps_matrices and takes_whole_matrices(eqn):
        leading = params["slice_sizes"][:-2]
        return each(
            lambda x: lax.gather(
                x,
                indices[0],
                params["dimension_numbers"],
                (*leading, *x.shape[-2:]),
                mode=params["mode"],
                fill_value=params["fill_value"],
            )
        )
    if name == "slice" and set(params["strides"] or ()) <= {1}:
        return _slices(q, [params["start_indices"]], shapes)
    if name == "split":
        offsets = (sum(params["sizes"][:i]) for i in range(len(shapes)))
        starts = [[at * (axis == params["axis"]) for axis in range(ndim)] for at in offsets]
        return _slices(q, starts, shapes)
    return None


def placed_like(q: Quantized | None, array: jax.Array) -> Quantized | None:
    """On the explicit mesh axes of the array that stands for it."""
    return q and _placed(q, spec_of(jax.typeof(array)))


def _placed(q: Quantized, spec: Spec) -> Quantized:
    mesh = mesh_of(q.values)
    sizes = zip(q.scales.shape, spec, strict=True)
    of_scales = tuple(() if size % shard_count(mesh, axes) else axes for size, axes in sizes)
    return Quantized(with_spec(q.values, spec), with_spec(q.scales, of_scales), q.block)


def takes_whole_matrices(gather: Eqn) -> bool:
    """As a choice of experts or of a layer does, and an embedding's lookup does not."""
    shape, ndim = gather.invars[0].aval.shape, gather.outvars[0].aval.ndim
    stay_last = tuple(gather.params["dimension_numbers"].offset_dims[-2:]) == (ndim - 2, ndim - 1)
    return stay_last and tuple(gather.params["slice_sizes"][-2:]) == shape[-2:]


def _slices(
    q: Quantized, starts: Sequence[Sequence[int]], shapes: Sequence[Sequence[int]]
) -> list[Quantized] | None:
    if any(at % BLOCK for start in starts for at in start[-2:]):
        return None

    scales = with_spec(q.scales, (*spec_of(jax.typeof(q.scales))[:-2], (), ()))

    def cut(x: jax.Array, start: Sequence[int], shape: Sequence[int]) -> jax.Array:
        return lax.slice(x, start, [at + size for at, size in zip(start, shape, strict=True)])

    return [
        Quantized(
            cut(q.values, start, shape),
            cut(scales, scales_shape(start, q.block), scales_shape(shape, q.block)),
            q.block,
        )
        for start, shape in zip(starts, shapes, strict=True)
    ]
