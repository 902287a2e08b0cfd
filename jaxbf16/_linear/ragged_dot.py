"""`ragged_dot`: a layer of experts, whose rows are divided on the device."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxbf16._linear import primitive
from jaxbf16._linear.dot_general import WeightLike, check_weight
from jaxbf16._linear.experts import Experts, Routed
from jaxbf16._linear.ragged_products import RaggedProduct
from jaxbf16._linear.recipe import DEFAULT_RECIPE, Recipe, check_recipe
from jaxbf16._ops.checks import FLOATS, check_array, check_dtype
from jaxbf16._ops.groups import LARGEST_SIZE
from jaxbf16._ops.op import Output
from jaxbf16._ops.sharding.types import check_out_sharding, mesh_of, on_mesh_of
from jaxbf16._runtime.backends import check_backend


def ragged_dot(
    x: ArrayLike,
    w: WeightLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    recipe: Recipe = DEFAULT_RECIPE,
) -> jax.Array:
    """`lax.ragged_dot` in blockwise FP8: each group of rows of x times its own matrix of w.

    Rows past the last group give zeros, and what they hold reaches no result and no gradient.
    `precision` is ignored. See `matmul` for dtypes, gradients and the forms of a weight.

    Args:
        x: `[M, K]`, with the rows of group 0 first.
        w: `[G, K, N]`. Store a `Quantized` as `[G, N, K]`, and pass `w.mT`.
        group_sizes: `[G]` integers, which may be traced. A negative one counts as zero, and a
            group ends at row M at the latest.

    >>> w = jnp.array([[[1.0]], [[2.0]]])
    >>> ragged_dot(jnp.ones((4, 1)), w, jnp.array([1, 2])).ravel()
    Array([1., 2., 2., 0.], dtype=float32)
    """
    x, w = check_array("ragged_dot: x", x, FLOATS), check_weight("ragged_dot: w", w)
    sizes = check_array("ragged_dot: group_sizes", group_sizes)
    if x.ndim != 2 or len(w.shape) != 3 or w.shape[1] != x.shape[1] or sizes.shape != w.shape[:1]:
        raise ValueError(
            f"ragged_dot: needs x[M, K], w[G, K, N] and group_sizes[G], got shapes {x.shape}, "
            f"{w.shape} and {sizes.shape}. Pass w.mT for weights stored [G, N, K]."
        )
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"ragged_dot: group_sizes must be integers, got {sizes.dtype}")
    if jnp.iinfo(sizes.dtype).max > LARGEST_SIZE:
        sizes = jnp.clip(sizes, 0, LARGEST_SIZE)
    check_recipe("ragged_dot", recipe)
    check_backend("ragged_dot", recipe.backend, RaggedProduct.native_backends)
    dtype = x.dtype if preferred_element_type is None else preferred_element_type
    dtype = check_dtype("ragged_dot: preferred_element_type", dtype, FLOATS)

    x, spec = on_mesh_of(x, out_sharding), None
    if out_sharding is not None:
        mesh = mesh_of(x, w)
        spec = check_out_sharding("ragged_dot", out_sharding, (len(x), w.shape[2]), mesh)
    layer = Experts(recipe, Output(dtype, spec))
    return primitive.apply(layer, x, Routed(w, sizes.astype(jnp.int32)))
