"""`swiglu`: a gated feed-forward layer, whose hidden activation is only ever stored in FP8."""

import jax
from jax.typing import ArrayLike

from jaxbf16._linear import primitive
from jaxbf16._linear.dot_general import WeightLike, check_weight
from jaxbf16._linear.gated import Gated, GatedWeights
from jaxbf16._linear.recipe import DEFAULT_RECIPE, Recipe, check_recipe
from jaxbf16._ops.checks import FLOATS, check_array
from jaxbf16._ops.op import Output


def swiglu(
    x: ArrayLike,
    w_gate: WeightLike,
    w_up: WeightLike,
    w_down: WeightLike,
    *,
    recipe: Recipe = DEFAULT_RECIPE,
) -> jax.Array:
    """Computes `(silu(x @ w_gate) * (x @ w_up)) @ w_down`, with each product as in `matmul`.

    The hidden activation and its two gradients are computed in float32, rounded to x's dtype, and
    quantized, without being stored wide. Only the two products are kept wide for the backward pass.

    Args:
        x: `[..., K]`. The result has its dtype.
        w_gate: `[K, H]`, in any of the forms that `matmul` takes.
        w_up: `[K, H]`.
        w_down: `[H, N]`.

    >>> import jax.numpy as jnp
    >>> swiglu(jnp.ones(32), jnp.ones((32, 1)), jnp.ones((32, 1)), jnp.ones((1, 2)))
    Array([1024., 1024.], dtype=float32)
    """
    x = check_array("swiglu: x", x, FLOATS, min_ndim=1)
    given = zip(GatedWeights._fields, (w_gate, w_up, w_down), strict=True)
    weights = GatedWeights(*(check_weight(f"swiglu: w_{name}", w) for name, w in given))
    check_recipe("swiglu", recipe)
    gate, up, down = (w.shape for w in weights)
    if not (len(gate) == len(down) == 2 and gate == up == (x.shape[-1], down[0])):
        raise ValueError(
            "swiglu: needs x[..., K], w_gate[K, H], w_up[K, H] and w_down[H, N], got shapes "
            f"{x.shape}, {gate}, {up} and {down}. Pass w.mT for a weight stored [out, in]."
        )
    y = primitive.apply(Gated(recipe, Output(x.dtype)), x[None] if x.ndim == 1 else x, weights)
    return y[0] if x.ndim == 1 else y
