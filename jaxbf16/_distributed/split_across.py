"""`split_across`: this device's part of the last axis."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.quantized import Quantized
from jaxbf16._distributed.collectives import check_sendable, device_count, on_mesh
from jaxbf16._ops.split import Splittable, check_splittable, split
from jaxbf16._sharding.linear_maps import Slice
from jaxbf16._sharding.specs import AxisName, as_axes, tracks_variance, varying_axes


def split_across(x: Splittable, axis_name: AxisName) -> Splittable:
    """Gives this device's part of the last axis, inside `shard_map` or `pmap`.

    This is `split`, with the device's index along `axis_name` for its rank. It has a slice's
    derivatives, forward and reverse. Where `shard_map` knows `x` to be replicated, the gradient is
    one all-gather.

    Prefer it to `in_specs` for dividing a `Quantized`. It checks that no block is cut, which the
    shapes of the shards do not always show: 400 columns in two shards look like two whole arrays
    of 200.

    Args:
        x: `[..., C]`: an array, or a `Quantized` whose parts hold whole blocks.
        axis_name: One mapped axis or a tuple of them, with n devices in all.

    Returns:
        `[..., C // n]`, of x's type and dtype.

    Raises:
        ValueError: Nothing maps `axis_name`, n does not divide C, or the parts would cut blocks.
    """
    axes = as_axes(axis_name)
    count = device_count("split_across", axes)
    check_sendable("split_across", x)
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
