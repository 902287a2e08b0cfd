"""Collectives that send narrow floats as they are, add them in float32, and round once."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxbf16._core.checks import check_array, is_int
from jaxbf16._core.quantized import BLOCK, Quantized, check_quantized
from jaxbf16._core.symbolic import check_not_symbolic_on
from jaxbf16._layers.weights import Prequantized, check_prequantized, is_quantized
from jaxbf16._runtime import compat
from jaxbf16._runtime.config import bf16_sums_allowed
from jaxbf16._sharding import sums
from jaxbf16._sharding.linear_maps import Gather, Scatter, Sum, vary
from jaxbf16._sharding.specs import AxisName, MeshAxes, as_axes, mapped_count, tracks_variance

Tree = TypeVar("Tree")


def psum(x: Tree, axis_name: AxisName) -> Tree:
    """Sums a pytree across devices, as `lax.psum` does, but adds bf16 and f16 in float32.

    Such a leaf travels in its own dtype and is rounded once, in its gradient too. That takes an
    all-to-all and an all-gather, which send as many bytes as a ring all-reduce. Other dtypes go to
    `lax.psum`, and so does bf16 if `config.allow_bf16_reduced_precision_reduction` is on.

    Args:
        x: A pytree of arrays.
        axis_name: An axis of an enclosing `shard_map`, `pmap` or `vmap`, or a tuple of them.

    Returns:
        The sum on every device, with the shapes and dtypes of `x`.

    Raises:
        TypeError: `x` holds a `Quantized` or a `Prequantized`.
        ValueError: Nothing maps `axis_name`, or an array on a mesh has a symbolic size.

    Example:
        ```python
        mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))

        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())
        def total(x):
            return jaxbf16.psum(x, "data")

        total(jnp.ones((mesh.size, 256), jnp.bfloat16))  # bf16 [1, 256]
        ```
    """
    return _sum("psum", x, axis_name, lax.psum)


def pmean(x: Tree, axis_name: AxisName) -> Tree:
    """Averages a pytree across devices, as `lax.pmean` does, but adds bf16 and f16 in float32.

    This is `psum`, divided by the number of devices before it is rounded. It has the same errors.

    Args:
        x: A pytree of arrays.
        axis_name: An axis of an enclosing `shard_map`, `pmap` or `vmap`, or a tuple of them.

    Returns:
        The mean on every device, with the shapes of `x`. Floats keep their dtypes.
    """
    return _sum("pmean", x, axis_name, lax.pmean)


def psum_scatter(
    x: Tree, axis_name: AxisName, *, scatter_dimension: int = 0, tiled: bool = False
) -> Tree:
    """Gives each device one piece of a sum across devices, as `lax.psum_scatter` does.

    As in `psum`, bf16 and f16 leaves travel in their own dtype, are added in float32, and are
    rounded once. That takes one all-to-all.

    Args:
        x: A pytree of arrays.
        axis_name: One mapped axis or a tuple of them, with n devices in all.
        scatter_dimension: The axis of each leaf that is divided between the devices.
        tiled: If true, that axis is a multiple of n, and shrinks n times. Otherwise its size is
            n, and it is dropped.

    Returns:
        This device's piece of each leaf, in that leaf's dtype.

    Raises:
        TypeError: `x` holds a `Quantized` or a `Prequantized`.
        ValueError: Nothing maps `axis_name`, or the size of that axis does not fit n.
    """
    axes = as_axes(axis_name)
    count = device_count("psum_scatter", axes)
    check_sendable("psum_scatter", x)

    def scatter(leaf: Any) -> jax.Array:
        leaf = check_array("psum_scatter: x", leaf)
        axis = _check_axis("psum_scatter: scatter_dimension", scatter_dimension, leaf.ndim)
        if leaf.shape[axis] % count if tiled else leaf.shape[axis] != count:
            raise ValueError(
                f"psum_scatter: axis {axis} of x must {'be a multiple of' if tiled else 'equal'} "
                f"the {count} devices of {axis_name!r}, got shape {leaf.shape}"
            )
        pieces = _safely(
            leaf,
            axes,
            Scatter(axes, axis),
            lambda x: lax.psum_scatter(x, axes, scatter_dimension=axis, tiled=True),
        )
        return pieces if tiled else pieces.squeeze(axis)

    return _map_summable("psum_scatter", scatter, x)


def all_gather(
    x: Tree, axis_name: AxisName, *, axis: int = 0, tiled: bool = False, to: sums.To = "varying"
) -> Tree:
    """Joins the devices' parts of a pytree, as `lax.all_gather` does, and takes FP8 weights too.

    A `Quantized` or a `Prequantized` travels as FP8 with its scales, at about half of bf16's bytes.
    A `Prequantized` for `dgrad="bf16"` also travels in bf16, because the input's gradient needs
    that. Gradients in bf16 and f16 are added in float32, as in `psum_scatter`.

    Args:
        x: A pytree of arrays, `Quantized`s and `Prequantized`s.
        axis_name: One mapped axis or a tuple of them, with n devices in all.
        axis: Where the devices' parts are joined.
        tiled: If true, `axis` grows n times. Otherwise it is a new axis of size n, which in a
            quantized leaf must come before the last two.
        to: Whether the result is typed as `"varying"` over `axis_name`, with a sum for its
            gradient, or as `"invarying"`, with a slice. Without `check_vma`, this follows your
            JAX's `lax.all_gather`: from JAX 0.12 on, the gradient is a sum for both.

    Returns:
        Every device's part of each leaf, in that leaf's type and dtype.

    Raises:
        ValueError: Nothing maps `axis_name`, or the shards of a quantized leaf cut its blocks along
            `axis`. Each device has quantized its shard alone, so those blocks would not line up.
            Gather the array before quantizing it, or leave that axis to `jit`.

    Example:
        ```python
        mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))

        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
        def fully_sharded(x, w):
            w = jaxbf16.all_gather(jaxbf16.prequantize(w), "data", tiled=True)
            return jaxbf16.matmul(x, w)

        width = 128 * mesh.size
        fully_sharded(jnp.ones((width, width), jnp.bfloat16), jnp.ones((width, 256)))
        ```
    """
    axes = as_axes(axis_name)
    count = device_count("all_gather", axes)
    check_sendable("all_gather", x)
    if to not in ("varying", "invarying"):
        raise ValueError(f"all_gather: to must be 'varying' or 'invarying', got {to!r}")

    def gather(leaf: Any) -> Any:
        if isinstance(leaf, Quantized):
            leaf = check_quantized("all_gather: x", leaf)
        elif isinstance(leaf, Prequantized):
            leaf = check_prequantized("all_gather: x", leaf)
        else:
            leaf = jnp.asarray(leaf)
        along = _check_axis("all_gather: axis", axis, len(leaf.shape) + (not tiled))
        if is_quantized(leaf) and count > 1:
            _check_whole_blocks(leaf, along, tiled)
        if not tiled:
            leaf = jax.tree.map(lambda array: jnp.expand_dims(array, along), leaf)
        if isinstance(leaf, Prequantized):
            return _gather_prequantized(leaf, axes, along, to)
        return jax.tree.map(lambda array: _gather(array, axes, along, to), leaf)

    return jax.tree.map(gather, x, is_leaf=is_quantized)


def device_count(op: str, axes: MeshAxes, argument: str = "axis_name") -> int:
    try:
        return mapped_count(axes)
    except NameError:
        raise ValueError(
            f"{op}: {argument} must name axes of an enclosing shard_map, pmap or vmap, got {axes}"
        ) from None


def check_sendable(op: str, x: object) -> None:
    arrays = [leaf for leaf in jax.tree.leaves(x) if isinstance(leaf, jax.Array)]
    check_not_symbolic_on(jax.sharding.get_abstract_mesh(), op, *arrays)


def on_mesh(axes: MeshAxes) -> bool:
    """False for an axis of `vmap`, which has no wire."""
    return bool(axes) and set(axes) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def _check_axis(what: str, axis: object, ndim: int) -> int:
    if not is_int(axis) or not -ndim <= axis < ndim:
        raise ValueError(f"{what} must be an int in [{-ndim}, {ndim}), got {axis!r}")
    return int(axis) % ndim


def _map_summable(op: str, fn: Callable[[Any], Any], tree: Tree) -> Tree:
    if any(map(is_quantized, jax.tree.leaves(tree, is_leaf=is_quantized))):
        raise TypeError(f"{op}: x must hold arrays, got a quantized one; dequantize it first")
    return jax.tree.map(fn, tree)


def _safely(
    x: Any, axes: MeshAxes, ours: Callable[[jax.Array], jax.Array], plain: Callable[[Any], Any]
) -> Any:
    """Applies `ours` where `plain`, or its gradient, would add narrow floats."""
    if not sums.needs_safe_sum(jax.typeof(x).dtype, bf16_sums_allowed()):
        return plain(x)
    if not on_mesh(axes):
        return plain(x.astype(jnp.float32)).astype(x.dtype)
    return ours(vary(x, axes) if tracks_variance(axes) else x)


def _sum(op: str, x: Tree, axis_name: AxisName, plain: Callable[[Any, MeshAxes], Any]) -> Tree:
    axes = as_axes(axis_name)
    device_count(op, axes)
    check_sendable(op, x)

    def ours(leaf: jax.Array) -> jax.Array:
        return Sum(axes, invariant=tracks_variance(axes), mean=plain is lax.pmean)(leaf)

    return _map_summable(op, lambda leaf: _safely(leaf, axes, ours, lambda x: plain(x, axes)), x)


def _gather(x: jax.Array, axes: MeshAxes, axis: int, to: sums.To) -> jax.Array:
    if to == "invarying" and on_mesh(axes) and not compat.honours_invarying(x, axes):
        to = "varying"
    ours = Gather(axes, axis, to=to)
    if x.size == 0 and on_mesh(axes):  # XLA refuses to gather nothing.
        return ours(vary(x, axes) if tracks_variance(axes) else x)
    return _safely(x, axes, ours, lambda x: lax.all_gather(x, axes, axis=axis, tiled=True, to=to))


def _check_whole_blocks(q: Quantized | Prequantized, axis: int, tiled: bool) -> None:
    within = axis - (len(q.shape) - 2)  # Among the last two axes, if not negative.
    if not tiled and within > 0:
        raise ValueError(
            f"all_gather: a new axis must come before the last two of a quantized x, got axis "
            f"{axis} for shape {q.shape}; pass tiled=True to gather along them"
        )
    block = q.block if isinstance(q, Quantized) else (BLOCK, BLOCK)
    if tiled and within >= 0 and q.shape[axis] % block[within]:
        raise ValueError(
            f"all_gather: axis {axis} of a quantized x must be a multiple of {BLOCK} on each "
            f"device, or its blocks would not line up; got shape {q.shape}. Gather before "
            "quantizing, or use fewer shards."
        )


def _gather_prequantized(w: Prequantized, axes: MeshAxes, axis: int, to: sums.To) -> Prequantized:
    """One orientation travels: the one in which `axis` is not the minor axis."""
    if axis == len(w.shape) - 1:
        return _gather_prequantized(w.mT, axes, axis - 1, to).mT
    as_is, wide = jax.tree.map(lambda x: _gather(x, axes, axis, to), (w._as_is, w._wide))
    source = _gather_gradient_only(w._source, axes, axis, to)
    return Prequantized(source, as_is, as_is.mT, wide, source.shape[-2:])


def _gather_gradient_only(x: jax.Array, axes: MeshAxes, axis: int, to: sums.To) -> jax.Array:
    """Zeros with the type and the gradient of a gather, so that nothing is sent for them."""

    # JAX runs the rule later, when the flag may have changed.
    traced = jaxpr_as_fun(jax.make_jaxpr(lambda x: _gather(x, axes, axis, to))(x))

    @jax.custom_jvp
    def zeros(x: jax.Array) -> jax.Array:
        return jnp.zeros_like(traced(x)[0])

    zeros.defjvp(lambda primals, tangents: (zeros(*primals), traced(*tangents)[0]))
    return zeros(x)
