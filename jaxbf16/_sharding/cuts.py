"""Axes whose shards cut blocks, as one device sees them.

The values are sharded along such an axis. The scales are not, so a device has the scale of each
block that it holds a part of. It works on a window: its shard, padded with zeros so that it starts
where a block does.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._core.dtypes import DType
from jaxbf16._core.quantized import BLOCK, Block
from jaxbf16._sharding.specs import MeshAxes

WIDTH_MULTIPLE = 16  # A GEMM would pad any other window again.


@dataclasses.dataclass(frozen=True)
class Cut:
    """An axis in `count` shards of `length`, over the mesh `axes`."""

    axes: MeshAxes
    count: int
    length: int

    @property
    def blocks(self) -> int:
        return -(-self.count * self.length // BLOCK)

    @functools.cached_property
    def width(self) -> int:
        """The width of a window. If no shard crosses the edge of a block, none is padded."""
        end = int((self._starts % BLOCK).max()) + self.length
        return self.length if end <= BLOCK else end + -end % WIDTH_MULTIPLE

    def offset(self) -> jax.Array | int:
        """Where this device's shard starts in its window."""
        return self._start() % BLOCK if self.width > self.length else 0

    def own_blocks(self) -> jax.Array:
        """The indices of the blocks in this device's window. The last may hold only its padding."""
        return self._start() // BLOCK + self._steps

    def gather(self, of_blocks: jax.Array, axis: int) -> jax.Array:
        """Gathers an entry for each block of each device's window, along axis 0."""
        return lax.all_gather(jnp.moveaxis(of_blocks, axis, 0), self.axes, tiled=True)

    @property
    def gathered_blocks(self) -> np.ndarray:
        """Which block each entry from `gather` is for."""
        return np.minimum(np.add.outer(self._starts // BLOCK, self._steps).ravel(), self.blocks - 1)

    def _start(self) -> jax.Array:
        return lax.axis_index(self.axes) * self.length

    @property
    def _starts(self) -> np.ndarray:
        return np.arange(self.count) * self.length

    @property
    def _steps(self) -> np.ndarray:
        return np.arange(-(-self.width // BLOCK), dtype=np.int32)


class Cuts(dict[int, Cut]):
    """The cuts of an array, by its axes, which count from the end."""

    def within(self, block: Block) -> "Cuts":
        """The cuts along which a block of that shape has more than one element."""
        return Cuts((axis, cut) for axis, cut in self.items() if block[axis] > 1)

    def pad(self, shard: jax.Array) -> jax.Array:
        for axis, cut in self.items():
            shape = list(shard.shape)
            shape[axis] = cut.width
            zeros = jnp.zeros(shape, shard.dtype)
            shard = lax.dynamic_update_slice_in_dim(zeros, shard, cut.offset(), axis)
        return shard

    def crop(self, window: jax.Array) -> jax.Array:
        for axis, cut in self.items():
            window = lax.dynamic_slice_in_dim(window, cut.offset(), cut.length, axis)
        return window

    def own(self, scales: jax.Array) -> jax.Array:
        """Picks the scales of this device's window from those of the whole array."""
        for axis, cut in self.items():
            scales = jnp.take(scales, cut.own_blocks(), axis, mode="clip")
        return scales

    def maxima(self, amax: jax.Array, dtype: DType) -> jax.Array:
        """The largest magnitude of every block, from those in each window, which fit `dtype`."""
        for axis, cut in self.items():
            # A float maximum drops NaN on CPUs. As integers, the bits keep their order.
            parts = cut.gather(amax.astype(dtype).view(f"uint{8 * dtype.itemsize}"), axis)
            largest = jax.ops.segment_max(parts, cut.gathered_blocks, cut.blocks)
            amax = jnp.moveaxis(largest, 0, axis).view(dtype).astype(amax.dtype)
        return amax
