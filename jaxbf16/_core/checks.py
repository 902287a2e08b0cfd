"""Argument checks. Each error starts with `what`, which names the op and the operand."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxbf16._core.dtypes import DType


def check_dtype(what: str, dtype: Any, allowed: Sequence[DType]) -> DType:
    try:
        parsed = None if dtype is None else jnp.dtype(dtype)  # NumPy reads None as float64.
    except TypeError:
        parsed = None
    if parsed is None or parsed not in allowed:
        expected = " or ".join(map(str, allowed))
        raise TypeError(f"{what} must be {expected}, got {dtype if parsed is None else parsed}")
    return parsed


def check_array(
    what: str, x: object, dtypes: Sequence[DType] | None = None, *, min_ndim: int = 0
) -> jax.Array:
    if not isinstance(x, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{what} must be an array, got {type(x).__name__}")
    array = jnp.asarray(x)
    if dtypes is not None:
        check_dtype(what, array.dtype, dtypes)
    if array.ndim < min_ndim:
        raise ValueError(f"{what} must have rank {min_ndim} or more, got shape {array.shape}")
    return array


def check_indices(what: str, x: object, *, min_ndim: int = 0) -> jax.Array:
    """Gives indices in int32. One that does not fit is clipped, and so stays out of range."""
    largest = np.iinfo(np.int32).max
    if isinstance(x, np.ndarray | np.generic) and x.dtype in (np.int64, np.uint64):
        # JAX would drop the upper half of each.
        x = np.clip(x.astype(np.float64), -1, largest).astype(np.int32)
    array = check_array(what, x, min_ndim=min_ndim)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{what} must be integers, got {array.dtype}")
    if (info := jnp.iinfo(array.dtype)).max > largest:
        array = jnp.clip(array, max(info.min, -1), largest)
    return array.astype(jnp.int32)


def product_shape(op: str, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of `a @ b.mT`."""
    shapes = f"got a of shape {a} and b of shape {b}"
    if a[-1] != b[-1]:
        raise ValueError(f"{op}: a[..., M, K] and b[..., N, K] must have the same K, {shapes}")
    try:
        batch = jnp.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"{op}: the batch axes must broadcast, {shapes}") from None
    return (*batch, a[-2], b[-2])


def check_sharding(what: str, sharding: object, array: str, shape: tuple[int, ...]) -> Sharding:
    """Checks that `sharding` can place an array of that `shape`, which errors call `array`."""
    if not isinstance(sharding, Sharding):
        raise TypeError(
            f"{what} must be a Sharding, such as NamedSharding(mesh, spec), "
            f"got {type(sharding).__name__}"
        )
    try:
        if isinstance(sharding, NamedSharding):
            sharding.check_compatible_aval(shape)
        sharding.shard_shape(shape)
    except ValueError as error:
        raise ValueError(f"{what} does not fit {array}, of shape {shape}: {error}") from None
    return sharding


def check_bool(what: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{what} must be a bool, got {value!r}")
    return bool(value)


def is_int(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_positive_int(what: str, value: object) -> int:
    if not is_int(value):
        raise TypeError(f"{what} must be a static int, got {value!r}")
    if value < 1:
        raise ValueError(f"{what} must be at least 1, got {value}")
    return int(value)
