"""`split_across`: this device's part of the last axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._distributed.collectives import device_count, on_mesh
from jaxbf16._ops.quantized import Quantized
from jaxbf16._ops.sharding.collective import Slice
from jaxbf16._ops.sharding.types import as_axes, tracks_variance, varying_axes
from jaxbf16._ops.split import Splittable, check_splittable, split


def split_across(x: Splittable, axis_name: Any) -> Splittable:
    """`split` by this device's index along `axis_name`, inside `shard_map` or `pmap`.

    Where `shard_map` knows `x` to be replicated, the gradient is one all-gather.
    """
    axes = as_axes(axis_name)
    count = device_count("split_across", axes)
    x = check_splittable("split_across", x, count)
    differentiable = not isinstance(x, Quantized) and jnp.issubdtype(x.dtype, jnp.inexact)
    if (
        differentiable
        and on_mesh(axes)
        and tracks_variance(axes)
        and varying_axes(x).isdisjoint(axes)
    ):
        return jax.tree.map(_SplitReplicated(axes, len(x.shape) - 1), x)
    return split(x, lax.axis_index(axes), count)


class _SplitReplicated(Slice):
    def apply(self, x: jax.Array) -> jax.Array:
        return split(lax.pcast(x, self.axes, to="varying"), lax.axis_index(self.axes), self.count)
