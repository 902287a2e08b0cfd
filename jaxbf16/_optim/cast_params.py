"""`cast_params`: parameters in 16 bits, where that pays and is safe."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxbf16._core.checks import check_dtype
from jaxbf16._core.dtypes import F32, FLOATS
from jaxbf16._core.leaves import Selector, as_predicate, is_array, path_of, words_in
from jaxbf16._core.symbolic import is_at_most
from jaxbf16._core.weight_names import is_router, may_be_router
from jaxbf16._layers.weights import is_quantized
from jaxbf16._runtime.capabilities import is_supported

Tree = TypeVar("Tree")

NORM_WORD = re.compile(r"lnf?|bn|gn|rms|.*norms?|.*normalization")
STATISTICS = re.compile(r"batch_?stats?", re.IGNORECASE)
# Rates of decay, angles and a router's offsets, which a stack of layers turns into matrices.
PRECISE = re.compile(
    r"(^|_)(a_?log|a_param|dt_bias|(correction|experts?|score|router|routing|gate|moe)_bias"
    r"|decay|sinks|temperature|inv_freq|freqs?|frequencies|rope|rotary|cos|sin"
    r"|dt|log|lambda|real|imag)(_|$)",
    re.IGNORECASE,
)
WEIGHT = re.compile(
    r"(w[a-z]?|[qkvo]|qkv|query|key|up|down|out|head|fc|dense|linear|conv|layer)_?\d*"
    r"|w_.*|.*(_w|weights?|kernel|proj|embed(ding)?s?)",
    re.IGNORECASE,
)
BIAS = re.compile(r"(.*_)?(b|bias)(_.*|\d*)|b[qkvo]", re.IGNORECASE)
SMALL_TABLE = 128 * 128  # Narrowing fewer elements than this saves nothing that counts.


def cast_params(
    params: Tree, dtype: DTypeLike = jnp.bfloat16, *, keep_float32: Selector | None = None
) -> Tree:
    """Casts a model's weights, their biases and its other large float arrays to `dtype`.

    Integers, PRNG keys, quantized weights and leaves that are not arrays pass through. By default,
    a cast to 16 bits also leaves these as they are:

    - Norm layers: a class named `...Norm`, names such as `norm`, `ln_1`, `bn` and `batch_stats`,
      and a leaf named `scale`.
    - Routers, and tables whose precision matters: names such as `router`,
      `e_score_correction_bias`, `A_log`, `dt_bias` and `inv_freq`.
    - Any other vector, or oblong matrix of under 128 x 128 elements, unless it is named as a
      layer's weight (`kernel`, `w1`, `up`, a matrix in a list) or as the bias beside one.

    On a device without bf16 this warns once, and casts nothing.

    Args:
        params: Any pytree, such as a Flax or Equinox model.
        dtype: bfloat16, float16 or float32.
        keep_float32: The leaves to leave as they are, in place of the list above: a regular
            expression that is searched in a leaf's path (its keys joined by "."), or a predicate on
            `(path, leaf)`.

    Returns:
        A pytree of the same structure and shapes.

    Examples:
        >>> params = jaxbf16.cast_params({"w": jnp.ones(2), "ln": jnp.ones(2)})
        >>> jax.tree.map(lambda x: x.dtype.name, params)
        {'ln': 'float32', 'w': 'bfloat16'}
    """
    narrow = check_dtype("cast_params: dtype", dtype, FLOATS)
    keeps = as_predicate("cast_params: keep_float32", keep_float32)
    if not is_supported(narrow):
        return params
    leaves = list(_walk(params, (), ()))
    sizes = Counter(_named(keys)[:-1] for keys, _, _ in leaves)
    gated = {_named(keys)[:-2] for keys, _, _ in leaves if "up" in words_in(*_named(keys)[-2:-1])}
    layers = {
        _named(keys)[:-1]: sizes[_named(keys)[:-1]]
        for keys, _, leaf in leaves
        if is_array(leaf) and _is_weight(keys, leaf)
    }

    def is_kept(keys: Names, classes: Names, leaf: Any) -> bool:
        if not (is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.itemsize > 1):
            return True
        if keeps:
            return bool(keeps(".".join(keys), leaf))
        if narrow == F32 or not keys:
            return False
        # Under this name, only the gate of a SwiGLU has an `up` beside it.
        if may_be_router(".".join(_named(keys))) and _named(keys)[:-2] not in gated:
            return True
        pays = _is_weight(keys, leaf) or _is_bias(keys, layers)
        return _needs_precision(keys, classes) or not pays

    casted = [
        leaf if is_kept(keys, classes, leaf) else leaf.astype(narrow)
        for keys, classes, leaf in leaves
    ]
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


def _named(keys: Names) -> Names:
    """The keys without the last "value", under which an NNX variable holds its array."""
    return keys[:-1] if keys[-1:] == ("value",) else keys


def _name(keys: Names) -> str:
    return "".join(_named(keys)[-1:])


def _needs_precision(keys: Names, classes: Names) -> bool:
    is_norm = (
        _name(keys) == "scale"
        or any(map(NORM_WORD.fullmatch, words_in(*keys)))
        or any(map(STATISTICS.fullmatch, keys + classes))
        or any(name.endswith("Norm") for name in classes)
    )
    is_table = PRECISE.search(_name(keys)) and not WEIGHT.fullmatch(_name(keys))
    return is_norm or bool(is_table) or is_router(".".join(keys))


def _is_weight(keys: Names, leaf: Any) -> bool:
    long_axes = sum(not is_at_most(size, 1) for size in leaf.shape)
    if _name(keys).isdigit():  # It is in a list or a tuple.
        return leaf.ndim > 1
    # A stack of vectors is seldom square, and has fewer axes than a convolution's kernel.
    is_square = len(set(leaf.shape)) == 1 and _name(keys) != "A"  # That one is a recurrence's.
    is_matrix = not is_at_most(leaf.size, SMALL_TABLE - 1) or leaf.ndim > 3 or is_square
    return long_axes > 2 or (long_axes == 2 and is_matrix) or bool(WEIGHT.fullmatch(_name(keys)))


def _is_bias(keys: Names, layers: dict[Names, int]) -> bool:
    """Whether it is a layer's bias, which in float32 would promote that layer's result.

    A gate's bias does not count, for it may choose experts. `layers` maps the keys of each module
    that has a weight to the number of its leaves.
    """
    module = _named(keys)[:-1]
    is_pair = _name(keys).isdigit() and layers.get(module) == 2
    is_named = bool(BIAS.fullmatch(_name(keys))) and module in layers
    return (is_pair or is_named) and module[-1:] != ("gate",)
