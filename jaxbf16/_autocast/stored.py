"""A quantized parameter, which a model takes for an array, on its way to a product.

Each move of the array is repeated on the values and their scales, where that keeps blocks whole.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._autocast.values import Stored
from jaxbf16._core.quantized import BLOCK, Quantized, scales_shape, whole_block_counts
from jaxbf16._layers.weights import Prequantized
from jaxbf16._runtime.compat import Eqn
from jaxbf16._sharding.specs import Spec, mesh_of, spec_of, where_it_divides, with_spec

UNCHANGED = {"copy", "stop_gradient", "name", "sharding_constraint"}


def moved(eqn: Eqn, q: Stored, indices: Sequence[Any]) -> Sequence[Stored | None] | None:
    """The results of `eqn` on q, or None if they have no form in FP8."""
    name, params = eqn.primitive.name, eqn.params
    shapes = [v.aval.shape for v in eqn.outvars]
    ndim, keeps_matrices = len(q.shape), shapes[0][-2:] == q.shape[-2:]

    def each(move: Callable[[jax.Array], jax.Array]) -> list[Stored]:
        return [jax.tree.map(move, q)]

    if name in UNCHANGED:
        return [q]
    if name == "reshard":
        return [_placed(q, spec_of(eqn.outvars[0].aval))]
    if name == "transpose" and set(params["permutation"][-2:]) == {ndim - 2, ndim - 1}:
        *leading, _, last = params["permutation"]
        [own] = each(lambda x: x.transpose(*leading, ndim - 2, ndim - 1))
        return [own if last == ndim - 1 else own.mT]
    if name in ("squeeze", "broadcast_in_dim") or (name == "reshape" and not params["dimensions"]):
        same_size = math.prod(shapes[0]) == math.prod(q.shape)
        if keeps_matrices and same_size:
            return each(lambda x: x.reshape(*shapes[0][:-2], *x.shape[-2:]))
    if name == "unstack" and params["axis"] < ndim - 2:
        leaves, structure = jax.tree.flatten(q)
        parts = zip(*(jnp.unstack(x, axis=params["axis"]) for x in leaves), strict=True)
        return [jax.tree.unflatten(structure, part) for part in parts]
    if name == "dynamic_slice" and keeps_matrices:
        return each(lambda x: lax.dynamic_slice(x, indices, (*shapes[0][:-2], *x.shape[-2:])))
    if name == "gather" and keeps_matrices and takes_whole_matrices(eqn):
        return [_gathered(eqn, q, indices[0])]
    if name == "slice" and set(params["strides"] or ()) <= {1}:
        return _slices(q, [params["start_indices"]], shapes)
    if name == "split":
        offsets = (sum(params["sizes"][:i]) for i in range(len(shapes)))
        starts = [[at * (axis == params["axis"]) for axis in range(ndim)] for at in offsets]
        return _slices(q, starts, shapes)
    return None


def scaled(q: Stored, factor: float) -> Stored | None:
    """`q * factor`, or None unless the scales stay positive and finite."""
    if not 0 < factor < math.inf:
        return None
    if factor == 1:
        return q
    return _map_parts(
        q,
        lambda part: Quantized(part.values, part.scales * np.float32(factor), part.block),
        lambda wide: wide * factor,
    )


def divides(q: Stored, counts: Sequence[int]) -> bool:
    """Whether its last two axes can be cut into so many shards."""
    if isinstance(q, Prequantized):  # Its two orientations would hold different parts.
        return set(counts) == {1}
    return all(n in whole_block_counts(size) for n, size in zip(counts, q.shape[-2:], strict=True))


def placed_like(q: Stored | None, array: jax.Array) -> Stored | None:
    """On the explicit mesh axes of the array that stands for it."""
    return q and _placed(q, spec_of(jax.typeof(array)))


def _placed(q: Stored, spec: Spec) -> Stored | None:
    if isinstance(q, Prequantized):
        return q if spec_of(jax.typeof(q._source)) == spec else None
    of_scales = where_it_divides(spec, q.scales.shape, mesh_of(q.values))
    return Quantized(with_spec(q.values, spec), with_spec(q.scales, of_scales), q.block)


def _map_parts(
    q: Stored, of_fp8: Callable[[Quantized], Quantized], of_array: Callable[[jax.Array], jax.Array]
) -> Stored:
    if isinstance(q, Quantized):
        return of_fp8(q)
    return dataclasses.replace(
        q,
        _source=of_array(q._source),
        _as_is=of_fp8(q._as_is),
        _swapped=of_fp8(q._swapped),
        _wide=None if q._wide is None else of_array(q._wide),
    )


def _gathered(eqn: Eqn, q: Stored, indices: jax.Array) -> Stored:
    params = eqn.params
    fill = math.nan if params["fill_value"] is None else float(params["fill_value"])

    def gather(x: jax.Array, fill: float) -> jax.Array:
        numbers, sizes = params["dimension_numbers"], (*params["slice_sizes"][:-2], *x.shape[-2:])
        return lax.gather(x, indices, numbers, sizes, mode=params["mode"], fill_value=fill)

    def of_fp8(part: Quantized) -> Quantized:
        # A matrix that is filled in is its sign in FP8, times its magnitude as each scale.
        values = gather(part.values, float(np.sign(fill)))
        return Quantized(values, gather(part.scales, abs(fill) or 1.0), part.block)

    return _map_parts(q, of_fp8, lambda x: gather(x, fill))


def takes_whole_matrices(gather: Eqn) -> bool:
    """As a choice of experts or of a layer does, and an embedding's lookup does not."""
    shape, ndim = gather.invars[0].aval.shape, gather.outvars[0].aval.ndim
    stay_last = tuple(gather.params["dimension_numbers"].offset_dims[-2:]) == (ndim - 2, ndim - 1)
    return stay_last and tuple(gather.params["slice_sizes"][-2:]) == shape[-2:]


def _slices(
    q: Stored, starts: Sequence[Sequence[int]], shapes: Sequence[Sequence[int]]
) -> list[Stored] | None:
    def cut(x: jax.Array, start: Sequence[int], shape: Sequence[int]) -> jax.Array:
        return lax.slice(x, start, [at + size for at, size in zip(start, shape, strict=True)])

    def matrices(start: Sequence[int], shape: Sequence[int]) -> Stored:
        return jax.tree.map(lambda x: cut(x, start, (*shape[:-2], *x.shape[-2:])), q)

    if all(tuple(shape[-2:]) == q.shape[-2:] for shape in shapes):
        return list(map(matrices, starts, shapes))
    if isinstance(q, Prequantized) or any(at % BLOCK for start in starts for at in start[-2:]):
        return None

    scales = with_spec(q.scales, (*spec_of(jax.typeof(q.scales))[:-2], (), ()))
    return [
        Quantized(
            cut(q.values, start, shape),
            cut(scales, scales_shape(start, q.block), scales_shape(shape, q.block)),
            q.block,
        )
        for start, shape in zip(starts, shapes, strict=True)
    ]
