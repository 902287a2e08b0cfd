"""`einsum`: subscripts to a `dot_general` whose second operand stays the weight."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from opt_einsum.parser import parse_einsum_input

from jaxbf16._core.checks import check_array
from jaxbf16._core.dtypes import FLOATS
from jaxbf16._layers.dot_general import contraction
from jaxbf16._layers.recipe import DEFAULT_RECIPE, Recipe
from jaxbf16._layers.weights import Weight, WeightLike, check_weight
from jaxbf16._sharding.specs import (
    OutSharding,
    as_partition_spec,
    check_out_sharding,
    mesh_of,
    on_mesh_of,
)


def einsum(
    subscripts: str,
    x: ArrayLike,
    w: WeightLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    recipe: Recipe = DEFAULT_RECIPE,
) -> jax.Array:
    """Computes `jnp.einsum` of two operands in blockwise FP8, with the second as the weight.

    It fits the `einsum_op=` argument of Flax's layers. Precision and derivatives are those of
    `matmul`. Several contracted axes are flattened before they are put in blocks, in the order
    that they have in `x`.

    Args:
        subscripts: As for `jnp.einsum`.
        x: The activation, in bfloat16, float16 or float32.
        w: The weight, in any of the forms that `matmul` takes. A `Quantized` or a `Prequantized`
            must contract one of its last two axes, and any axes before those must be batch axes.
        precision: Ignored.
        preferred_element_type: The result's dtype. The default is that of `x`.
        out_sharding: The result's sharding over explicit mesh axes.
        recipe: How to quantize.

    Returns:
        An array with the axes that `subscripts` gives it.

    Raises:
        TypeError: If an operand has another dtype.
        ValueError: If `subscripts` does not fit the operands' shapes.

    Examples:
        >>> jaxbf16.einsum("bsd,dhk->bshk", jnp.ones((2, 3, 128)), jnp.ones((128, 4, 32))).shape
        (2, 3, 4, 32)
    """
    x, w = check_array("einsum: x", x, FLOATS), check_weight("einsum: w", w)
    x = on_mesh_of(x, out_sharding)
    of_x, of_w, of_y = _parse(subscripts, x.shape, w.shape)

    # An axis of size 1 broadcasts against the other operand's, which is as if it were not there.
    x_sizes, w_sizes = dict(zip(of_x, x.shape, strict=True)), dict(zip(of_w, w.shape, strict=True))
    in_x = [c for c, size in x_sizes.items() if size != 1 or w_sizes.get(c, 1) == 1]
    in_w = [c for c, size in w_sizes.items() if size != 1 or x_sizes.get(c, 1) == 1]
    x_labels = "".join(c for c in in_x if c in in_w or c in of_y)
    w_labels = "".join(c for c in in_w if c in in_x or c in of_y)
    x = _reduce(x, of_x, x_labels)
    w = _reduce_weight(w, of_w, w_labels)

    batch = [c for c in x_labels if c in w_labels and c in of_y]
    contracted = [c for c in x_labels if c not in of_y]
    dimension_numbers = (
        ([x_labels.index(c) for c in contracted], [w_labels.index(c) for c in contracted]),
        ([x_labels.index(c) for c in batch], [w_labels.index(c) for c in batch]),
    )
    y_labels = batch + [c for c in x_labels + w_labels if c not in batch + contracted]
    if out_sharding is not None:
        sizes = w_sizes | {c: x_sizes[c] for c in x_labels}
        mesh = mesh_of(x, w)
        spec = check_out_sharding("einsum", out_sharding, [sizes[c] for c in of_y], mesh)
        out_sharding = as_partition_spec(tuple(spec[of_y.index(c)] for c in y_labels))
    options = dimension_numbers, preferred_element_type, out_sharding, recipe
    y = contraction("einsum", jax.typeof(x), w, *options)(x)
    return y.transpose([y_labels.index(c) for c in of_y])


def _parse(subscripts: str, *shapes: tuple[int, ...]) -> tuple[str, str, str]:
    """One label for each axis of x, w and the result."""
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum: subscripts must be a string, got {subscripts!r}")
    problem = (
        f"einsum: {subscripts!r} does not fit x of shape {shapes[0]} and w of shape {shapes[1]}"
    )
    try:
        inputs, output, _ = parse_einsum_input((subscripts, *shapes), shapes=True)
    except (ValueError, IndexError) as error:
        raise ValueError(f"{problem}: {error}") from None
    of_x, of_w = inputs.split(",")
    if (len(of_x), len(of_w)) != tuple(map(len, shapes)):
        raise ValueError(f"{problem}: each axis needs one label")
    axes = list(zip(of_x + of_w, shapes[0] + shapes[1], strict=True))
    for label, _ in axes:
        if len(sizes := {size for c, size in axes if c == label} - {1}) > 1:
            raise ValueError(f"{problem}: axis {label!r} has sizes {sorted(sizes)}")
    return of_x, of_w, output


def _reduce(x: jax.Array, labels: str, kept: str) -> jax.Array:
    """Takes diagonals, and sums the axes that are not `kept`, in float32."""
    if labels == kept:
        return x
    return jnp.einsum(f"{labels}->{kept}", x.astype(jnp.float32)).astype(x.dtype)


def _reduce_weight(w: Weight, labels: str, kept: str) -> Weight:
    if isinstance(w, jax.Array):
        return _reduce(w, labels, kept)
    if labels != kept:
        raise ValueError(
            f"einsum: a quantized weight cannot be summed or broadcast by itself, got axes "
            f"{labels!r} of shape {w.shape}, of which only {kept!r} take part"
        )
    return w
