"""`cast_params`: parameters in 16 bits, but for those of norm layers."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxbf16._core.checks import check_dtype
from jaxbf16._core.dtypes import FLOATS
from jaxbf16._core.leaves import Selector, as_predicate, is_array, path_of, words_in
from jaxbf16._layers.weights import is_quantized
from jaxbf16._runtime.capabilities import is_supported

Tree = TypeVar("Tree")

NORM_WORD = re.compile(r"lnf?|bn|gn|rms|.*norms?|.*normalization")
STATISTICS = re.compile(r"batch_?stats?", re.IGNORECASE)


def cast_params(
    params: Tree, dtype: DTypeLike = jnp.bfloat16, *, keep_float32: Selector | None = None
) -> Tree:
    """Casts the float arrays of a pytree. Other leaves, and quantized ones, pass through.

    On a device without bf16 this warns once, and casts nothing.

    Args:
        params: Any pytree, such as a Flax or Equinox model.
        dtype: bfloat16, float16 or float32.
        keep_float32: The leaves to leave as they are: a regular expression that is searched in a
            leaf's path (its keys joined by "."), or a predicate on `(path, leaf)`. The default is
            the parameters and statistics of norm layers, known by their module's class, by names
            such as `norm`, `ln_1`, `bn` and `batch_stats`, or as a leaf named `scale`.

    Returns:
        A pytree of the same structure and shapes.

    >>> jax.tree.map(lambda x: x.dtype.name, cast_params({"w": jnp.ones(2), "ln": jnp.ones(2)}))
    {'ln': 'float32', 'w': 'bfloat16'}
    """
    narrow = check_dtype("cast_params: dtype", dtype, FLOATS)
    keeps = as_predicate("cast_params: keep_float32", keep_float32)
    if not is_supported(narrow):
        return params
    casted = []
    for keys, classes, leaf in _walk(params, (), ()):
        is_float = is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.itemsize > 1
        casts = is_float and not (keeps(".".join(keys), leaf) if keeps else _is_norm(keys, classes))
        casted.append(leaf.astype(narrow) if casts else leaf)
    return jax.tree.unflatten(jax.tree.structure(params, is_leaf=is_quantized), casted)


Names = tuple[str, ...]


def _walk(node: Any, keys: Names, classes: Names) -> Iterator[tuple[Names, Names, Any]]:
    """Each leaf, with its keys and the names of the classes that hold it."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node or is_quantized(x))
    for path, child in children:
        if path:
            own = tuple(cls.__name__ for cls in type(node).__mro__)
            yield from _walk(child, (*keys, path_of(path)), classes + own)
        else:
            yield keys, classes, child


def _is_norm(keys: Names, classes: Names) -> bool:
    # An NNX variable holds its array under "value".
    name = next((key for key in reversed(keys) if key != "value"), "")
    return (
        name == "scale"
        or any(map(NORM_WORD.fullmatch, words_in(*keys)))
        or any(map(STATISTICS.fullmatch, keys + classes))
        or any(name.endswith("Norm") for name in classes)
    )
