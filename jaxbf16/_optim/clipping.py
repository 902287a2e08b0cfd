"""The norm of a whole pytree, in float32 and across devices, and clipping by it."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxbf16._core.dtypes import F32, DType
from jaxbf16._core.symbolic import is_at_most
from jaxbf16._distributed.collectives import device_count
from jaxbf16._sharding.specs import MeshAxes, as_axes, is_partitioned, mesh_of, varying_axes

# Squares are summed in three units, in one pass. Where the plain sum overflows, the shrunken one
# loses only terms that are too small to count. Where it is faint, squares may have vanished, and
# the grown sum has them all. Each triple is the two units, and the bound of a faint sum.
UNITS = {F32: (2.0**-90, 2.0**90, 2.0**-60), np.dtype(np.float64): (2.0**-600, 2.0**600, 2.0**-600)}

SMALL, LONG_ROW = 2**14, 512  # Elements in a leaf, and in its last axis.

Number = int | float | np.number | np.ndarray | jax.Array


def global_norm(tree: Any, *, sharded_over: Any = None) -> jax.Array:
    """The 2-norm of all float leaves together, in float32. No square overflows or vanishes.

    Under a sharded `jit` it needs nothing more. Inside `shard_map`, a leaf is summed over the mesh
    axes that its type varies on, and a replicated leaf counts once.

    Args:
        tree: Any mix of float leaves. Integers and PRNG keys are left out.
        sharded_over: The axes to sum over, where types do not show them: under `pmap`, with
            `check_vma=False`, and for gathered leaves. It is a prefix of `tree` that holds axis
            names, tuples of them, or None for what is replicated, such as
            `{"embedding": None, "layers": ("stage", "tensor")}`.

    Returns:
        A float32 scalar.

    Raises:
        ValueError: If `sharded_over` is not a prefix of `tree`.

    Examples:
        >>> jaxbf16.global_norm([jnp.ones(9, jnp.bfloat16), jnp.full(1, 4.0)])
        Array(5., dtype=float32)
    """
    norm, unit = _norm_and_unit("global_norm", tree, sharded_over)
    return (norm / unit).astype(F32)


def clip_by_global_norm(
    max_norm: ArrayLike, *, sharded_over: Any = None
) -> optax.GradientTransformation:
    """Scales gradients down to a `global_norm` of `max_norm`, each in its own dtype.

    A tree under the limit is unchanged, bit for bit. Finite gradients are clipped however large
    they are. One inf or NaN makes every float leaf NaN, which `optax.apply_if_finite` then sees.

    Args:
        max_norm: A number of 0 or more, which may be traced.
        sharded_over: As for `global_norm`.

    Returns:
        An Optax transformation with no state.
    """
    if not isinstance(max_norm, Number) or np.ndim(max_norm):
        raise TypeError(f"clip_by_global_norm: max_norm must be a number, got {max_norm!r}")
    if not isinstance(max_norm, jax.core.Tracer) and not float(max_norm) >= 0:
        raise ValueError(f"clip_by_global_norm: max_norm must be 0 or more, got {max_norm}")

    def update(updates: Any, state: optax.OptState, params: Any = None) -> tuple[Any, Any]:
        norm, unit = _norm_and_unit("clip_by_global_norm", updates, sharded_over)
        limit = jnp.asarray(max_norm, norm.dtype)
        finite = jnp.isfinite(norm)
        within = finite & (norm <= limit * unit)
        # The two factors stay apart, for their product can be too small for float32. A faint tree
        # is grown first. If they were one array, XLA would merge an optimizer's kernels for many
        # leaves, which halves their speed.
        factors = jnp.stack([unit, jnp.where(finite, limit / norm, jnp.nan)])
        factors = lax.optimization_barrier(tuple(jnp.where(within, 1, factors)))

        def clip(leaf: Any) -> Any:
            if not _is_inexact(leaf):
                return leaf
            wide = _widened(leaf, norm.dtype)
            first, second = (factor.astype(wide.dtype) for factor in factors)
            clipped = (wide * first * second).astype(jnp.result_type(leaf))
            return jnp.where((first == 1) & (second == 1), leaf, clipped)

        return jax.tree.map(clip, updates), state

    return optax.GradientTransformation(lambda params: optax.EmptyState(), update)


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", int), jnp.inexact)


def _widened(leaf: Any, dtype: DType) -> jax.Array:
    leaf = jnp.asarray(leaf)
    return leaf.astype(np.result_type(dtype, np.complex64) if jnp.iscomplexobj(leaf) else dtype)


def _sum_dtype(tree: Any) -> DType:
    """Float32, unless an array is wider."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(tree) if _is_inexact(leaf)]
    return np.dtype(np.float64) if any(jnp.finfo(t.dtype).bits == 64 for t in types) else F32


def _norm_and_unit(op: str, tree: Any, sharded_over: Any) -> tuple[jax.Array, jax.Array]:
    """The norm of `tree * unit`, and the unit: 1, unless squares would overflow or vanish."""
    dtype = _sum_dtype(tree)
    shrink, grow, faint = map(dtype.type, UNITS[dtype])
    groups: dict[tuple[MeshAxes, MeshAxes], list[jax.Array]] = collections.defaultdict(list)
    axes_by_leaf = _axes_by_leaf(op, tree, sharded_over)
    for leaf, given in zip(jax.tree.leaves(tree), axes_by_leaf, strict=True):
        if _is_inexact(leaf):
            size = jnp.abs(_widened(leaf, dtype))
            varying = varying_axes(size)
            typed = tuple(a for a in mesh_of(size).axis_names if a in varying)
            summed = typed if given is None else given
            groups[summed, tuple(a for a in typed if a not in summed)].append(size)

    total = jnp.zeros(3, dtype)
    for (summed, equal_over), sizes in groups.items():
        scaled = ([size * unit for size in sizes] for unit in (shrink, grow))
        sums = jnp.stack([_sum_of_squares(arrays) for arrays in (sizes, *scaled)])
        # The mean of equal copies only mends the type, so that replicated leaves stay so.
        total += lax.pmean(lax.psum(sums, summed), equal_over)
    plain, shrunk, grown = total
    cases = [~jnp.isfinite(plain), plain < faint]
    unit = jnp.select(cases, [shrink, grow], dtype.type(1))
    return jnp.sqrt(jnp.select(cases, [shrunk, grown], plain)), unit


def _sum_of_squares(arrays: list[jax.Array]) -> jax.Array:
    """Finishes sums of one shape together, where XLA would launch a kernel for each."""

    def partial_sums(x: jax.Array) -> jax.Array:
        if is_partitioned(mesh_of(x)):  # Longer parts could be sharded differently.
            return jnp.sum(x**2)
        if is_at_most(x.size, SMALL):
            return x**2
        has_long_rows = x.ndim > 1 and not is_at_most(x.shape[-1], LONG_ROW - 1)
        return jnp.sum(x**2, axis=-1 if has_long_rows else None)

    by_shape: dict[tuple[int, ...], list[jax.Array]] = collections.defaultdict(list)
    for part in map(partial_sums, arrays):
        by_shape[part.shape].append(part)
    first, *others = (sum(parts[1:], parts[0]).sum() for parts in by_shape.values())
    return sum(others, first)


def _axes_by_leaf(op: str, tree: Any, sharded_over: Any) -> list[MeshAxes | None]:
    if sharded_over is None:
        return [None] * len(jax.tree.leaves(tree))

    def is_entry(node: Any) -> bool:
        return node is None or (type(node) is tuple and all(isinstance(name, str) for name in node))

    structure: Any
    entries, structure = jax.tree.flatten(sharded_over, is_leaf=is_entry)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{op}: sharded_over must be a prefix of the tree: {error}") from None
    for entry in entries:
        device_count(op, as_axes(entry), "sharded_over")
    pairs = zip(entries, subtrees, strict=True)
    return [as_axes(entry) for entry, subtree in pairs for _ in jax.tree.leaves(subtree)]
