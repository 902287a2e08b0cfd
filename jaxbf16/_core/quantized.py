"""`Quantized`, and the geometry of its blocks."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxbf16._core.checks import check_array, check_sharding, is_int
from jaxbf16._core.dtypes import FP8S

Block = tuple[int, int]

BLOCK = 128
ROW: Block = (1, BLOCK)
COLUMN: Block = (BLOCK, 1)
TILE: Block = (BLOCK, BLOCK)
BLOCKS = (ROW, COLUMN, TILE)

# Custom-call layouts of [batch, rows, columns], from the major axis to the minor.
ROW_MAJOR = (0, 1, 2)
COLUMN_MAJOR = (0, 2, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """An array in blockwise FP8: each element means its value times its block's scale.

    `quantize` and `load_checkpoint` make these, and the layers take one in `(128, 128)` blocks as
    a frozen weight. It is a pytree, so its leading axes can be mapped and scanned.

    Attributes:
        values: `[..., R, C]`, in float8_e4m3fn or float8_e5m2.
        scales: `[..., ceil(R / block[0]), ceil(C / block[1])]`, in float32.
        block: `(1, 128)`, `(128, 1)` or `(128, 128)`, over the last two axes. It is static.
    """

    values: jax.Array
    scales: jax.Array
    block: Block = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its values."""
        return self.values.shape

    @property
    def mT(self) -> "Quantized":
        """The same array with its last two axes swapped."""
        if (offered := vars(self).get("_transpose")) is not None:
            return offered
        return Quantized(self.values.mT, self.scales.mT, (self.block[1], self.block[0]))

    def shardings(self, sharding: Sharding) -> "Quantized":
        """Says where its values and its scales go, for `jax.device_put` and `jit`'s shardings.

        The scales follow the values, and are replicated along any axis that they do not divide, as
        in `load_checkpoint`. Only shapes are read, so the `Quantized` can be from `jax.eval_shape`.

        Args:
            sharding: The sharding of the values.

        Returns:
            A `Quantized` with the same blocks, whose two leaves are shardings.

        Raises:
            TypeError: If `sharding` is not a `jax.sharding.Sharding`.
            ValueError: If it does not fit the values' shape.

        Examples:
            ```python
            mesh = jax.make_mesh((jax.device_count(),), ("model",))
            w = jaxbf16.quantize(jnp.ones((1024, 256)), (128, 128))
            w = jax.device_put(w, w.shardings(jax.NamedSharding(mesh, jax.P("model"))))
            ```
        """
        what = "Quantized.shardings"
        if not all(hasattr(leaf, "shape") for leaf in (self.values, self.scales)):
            raise TypeError(
                f"{what}: values and scales must be arrays or ShapeDtypeStructs, got "
                f"{type(self.values).__name__} and {type(self.scales).__name__}"
            )
        check_sharding(f"{what}: sharding", sharding, "the values", self.shape)
        leaves: Any = sharding, sharding_of_scales(sharding, self.scales.shape)
        return Quantized(leaves[0], leaves[1], self.block)


def sharding_of_scales(of_values: Sharding, shape: tuple[int, ...]) -> Sharding:
    """For scales of that shape: the sharding of their values, on the axes that it divides."""
    if not isinstance(of_values, NamedSharding):
        return of_values

    def divides(axes: Any, size: int) -> bool:
        names = jax.tree.leaves(axes)
        return size % math.prod(of_values.mesh.shape[name] for name in names) == 0

    parts = zip(of_values.spec, shape, strict=False)
    entries = (axes if divides(axes, size) else None for axes, size in parts)
    return of_values.update(spec=PartitionSpec(*entries))


def offer_transpose(q: Quantized, transpose: Quantized) -> None:
    """Makes `q.mT` return `transpose`, which must equal it. Copies of `q` do not inherit that."""
    vars(q)["_transpose"] = transpose


def scales_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    *batch, rows, columns = shape
    return (*batch, (rows + block[0] - 1) // block[0], (columns + block[1] - 1) // block[1])


def whole_block_counts(length: int) -> list[int]:
    """The numbers of equal parts into which an axis divides without cutting a block."""
    return [n for n in range(1, length // BLOCK + 1) if length % (n * BLOCK) == 0] or [1]


def spread(scales: jax.Array, block: Block, shape: Sequence[int]) -> jax.Array:
    """Repeats each entry over a `block`, and cuts the last two axes to those of `shape`."""
    repeated = jnp.repeat(jnp.repeat(scales, block[0], axis=-2), block[1], axis=-1)
    return repeated[..., : shape[-2], : shape[-1]]


def in_blocks(x: jax.Array, block: Block) -> jax.Array:
    """Pads with zeros to whole blocks, and gives each block's elements the axes -3 and -1."""
    *batch, rows, columns = scales_shape(x.shape, block)
    edges = [(0, -size % side) for size, side in zip(x.shape[-2:], block, strict=True)]
    padded = jnp.pad(x, [(0, 0)] * len(batch) + edges)
    return padded.reshape(*batch, rows, block[0], columns, block[1])


def in_row_blocks(q: Quantized) -> Quantized:
    if q.block == ROW:
        return q
    return Quantized(q.values, spread(q.scales, COLUMN, scales_shape(q.shape, ROW)), ROW)


def blocking_code(block: Block | None) -> np.int32:
    """The handlers' name for a block shape: `Blocking` in xla_ffi/kernels/common/blocks.h."""
    return np.int32((None, *BLOCKS).index(block))


def check_block(what: str, block: Any, allowed: Sequence[Block] = BLOCKS) -> Block:
    is_pair = isinstance(block, tuple | list) and all(map(is_int, block))
    if not is_pair or tuple(block) not in allowed:
        raise ValueError(f"{what} must be {' or '.join(map(str, allowed))}, got {block!r}")
    return int(block[0]), int(block[1])


def check_quantized(what: str, q: object, blocks: Sequence[Block] = BLOCKS) -> Quantized:
    if not isinstance(q, Quantized):
        raise TypeError(f"{what} must be a Quantized, got {type(q).__name__}; use quantize first")
    block = check_block(f"{what}.block", q.block, blocks)
    values = check_array(f"{what}.values", q.values, FP8S, min_ndim=2)
    scales = check_array(f"{what}.scales", q.scales, [jnp.dtype(jnp.float32)])
    if scales.shape != (expected := scales_shape(values.shape, block)):
        raise ValueError(
            f"{what}.scales must have shape {expected} for values of shape {values.shape} in "
            f"{block} blocks, got {scales.shape}"
        )
    unchanged = values is q.values and scales is q.scales and block == q.block
    return q if unchanged else Quantized(values, scales, block)
