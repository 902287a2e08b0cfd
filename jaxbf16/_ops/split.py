"""`split`: one rank's part of the last axis, as tensor parallelism needs it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxbf16._core.checks import check_array, check_positive_int, is_int
from jaxbf16._core.dtypes import Shaped, is_narrow
from jaxbf16._core.quantized import Quantized, check_quantized, whole_block_counts
from jaxbf16._ops.op import Op, Result, Tangent
from jaxbf16._runtime.backends import Backend, check_backend
from jaxbf16._sharding.plan import Signature
from jaxbf16._sharding.specs import spec_of, with_spec

Splittable = TypeVar("Splittable", bound=Any)


def split(x: Splittable, rank: ArrayLike, nranks: int, *, backend: Backend = "auto") -> Splittable:
    """Gives `x[..., rank * w : (rank + 1) * w]`, where `w = x.shape[-1] // nranks`, bit for bit.

    It has the derivatives of that slice, in forward and reverse mode. For a device's own part
    inside `shard_map` or `pmap`, use `split_across`.

    Args:
        x: An array of any dtype of 1, 2, 4 or 8 bytes, or a `Quantized`, whose parts must
            hold whole blocks.
        rank: An int, which must be in range, or a JAX integer scalar, which is clamped.
        nranks: The number of parts. It must divide the last axis.
        backend: `"auto"`, `"xla"` or `"cuda"`.

    Returns:
        `[..., w]`, of x's type and dtype.

    Raises:
        TypeError: If x has another dtype, or if `rank` or `nranks` is not an integer.
        ValueError: If the parts would be uneven or cut blocks, or if an int `rank` is out of range.

    Examples:
        >>> jaxbf16.split(jnp.arange(6), 1, 3)
        Array([2, 3], dtype=int32)
    """
    nranks = check_positive_int("split: nranks", nranks)
    x, rank = check_splittable("split", x, nranks), _check_rank(rank, nranks)
    check_backend("split", backend, Split.native_backends)
    if nranks == 1:
        return x
    return jax.tree.map(lambda array: Split(backend, nranks)(array, rank)[0], x)


def check_splittable(op: str, x: Any, nranks: int) -> Any:
    if isinstance(x, Quantized):
        x = check_quantized(f"{op}: x", x)
        length, side = x.shape[-1], x.block[1]
        if nranks > 1 and side > 1 and length % (nranks * side):
            raise ValueError(
                f"{op}: {nranks} parts of x, of shape {x.shape}, would cut its {x.block} blocks; "
                f"the nranks that fit are {whole_block_counts(length)}"
            )
    else:
        x = check_array(f"{op}: x", x, min_ndim=1)
        extended = jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
        if extended or jax.dtypes.itemsize_bits(x.dtype) not in (8, 16, 32, 64):
            raise TypeError(f"{op}: x must have numbers of 1, 2, 4 or 8 bytes, got {x.dtype}")
    if x.shape[-1] % nranks:
        raise ValueError(
            f"{op}: nranks must divide the last axis of x, got {nranks} for shape {x.shape}"
        )
    return x


def _check_rank(rank: object, nranks: int) -> jax.Array:
    if is_int(rank) or (isinstance(rank, np.ndarray) and is_int(rank[()])):
        if not 0 <= rank < nranks:
            raise ValueError(f"split: rank must be in [0, {nranks}), got {rank}")
        return jnp.int32(rank)
    if not isinstance(rank, jax.Array) or not jnp.issubdtype(rank.dtype, jnp.integer):
        raise TypeError(f"split: rank must be an int or an integer scalar, got {rank!r}")
    if rank.ndim:
        raise ValueError(f"split: rank must be a scalar, got shape {rank.shape}")
    # Clamp before narrowing, or a large rank would wrap around.
    return jnp.clip(rank, 0, min(nranks - 1, jnp.iinfo(rank.dtype).max)).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Split(Op):
    """Takes `x[*batch, ..., C]` and `rank[*batch]`, which is in range."""

    name = "split"
    native_backends = ("cuda",)

    nranks: int

    def signature(self) -> Signature:
        return Signature([[None], []], [[None]])

    def results(self, x: Shaped, rank: Shaped) -> list[Result]:
        batch = jnp.broadcast_shapes(x.shape[: rank.ndim], rank.shape)
        return [Result((*batch, *x.shape[rank.ndim : -1], x.shape[-1] // self.nranks), x.dtype)]

    def _stacked(self, x: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`x[G, R, C]` and `rank[G]`."""
        if rank.size > 1:
            rank = jnp.broadcast_to(rank, jnp.broadcast_shapes(x.shape[: rank.ndim], rank.shape))
            x = jnp.broadcast_to(x, rank.shape + x.shape[rank.ndim :])
        return x.reshape(rank.size, -1, x.shape[-1]), rank.reshape(-1)

    def xla(self, x: jax.Array, rank: jax.Array) -> list[jax.Array]:
        [(shape, dtype)] = self.results(x, rank)
        if 0 in shape:
            return [jnp.zeros(shape, dtype)]

        def part(rows: jax.Array, index: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(rows.reshape(-1, self.nranks, shape[-1]), index, 1)

        # XLA moves narrow floats as float32 on CPUs, which changes the bits of a NaN.
        bits = x.view(f"uint{8 * x.itemsize}") if jnp.issubdtype(dtype, jnp.floating) else x
        rows, ranks = self._stacked(bits, rank)
        parts = part(rows[0], ranks[0]) if rank.size == 1 else jax.vmap(part)(rows, ranks)
        return [parts.reshape(shape).view(dtype)]

    def cuda(self, x: jax.Array, rank: jax.Array) -> list[jax.Array]:
        rows, ranks = self._stacked(x, rank)
        result = jax.ShapeDtypeStruct(*self.results(rows, ranks)[0])
        parts = jax.ffi.ffi_call("jaxbf16_split", result)(rows, ranks, nranks=np.int32(self.nranks))
        return [parts.reshape(self.results(x, rank)[0].shape)]

    def jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any]
    ) -> tuple[Sequence[jax.Array], Sequence[Tangent]]:
        [part], tangent = self(*primals), tangents[0]
        if isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0:
            return [part], [ad.Zero(jax.typeof(part).to_tangent_aval())]
        return [part], self(tangent, primals[1])


def _transpose(cotangents: Sequence[Any], x: Any, rank: jax.Array, *, op: Split) -> list[Any]:
    part = ad.instantiate_zeros(cotangents[0])
    ranks = jnp.expand_dims(rank, range(rank.ndim, part.ndim + 1))
    chosen = lax.broadcasted_iota(jnp.int32, (1,) * (part.ndim - 1) + (op.nranks, 1), part.ndim - 1)
    parts = jnp.where(chosen == ranks, part[..., None, :], jnp.zeros((), part.dtype))
    whole = lax.collapse(parts, -2)
    broadcast = [i for i in range(rank.ndim) if x.aval.shape[i] != whole.shape[i]]
    if broadcast:
        wide = whole.astype(jnp.float32) if is_narrow(whole.dtype) else whole
        whole = wide.sum(broadcast, keepdims=True).astype(whole.dtype)
    return [with_spec(whole, spec_of(x.aval)), None]


ad.primitive_transposes[Split.primitive] = _transpose
