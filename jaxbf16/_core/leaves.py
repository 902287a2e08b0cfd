"""The leaves of a model: which are arrays, their paths, and arguments that pick some of them."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Predicate = Callable[[str, Any], Any]
Selector = str | re.Pattern[str] | Callable[[str, Any], bool]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def is_array(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return False
    holds_objects_or_text = isinstance(leaf.dtype, np.dtype) and leaf.dtype.kind in "OSU"
    return not holds_objects_or_text


def path_of(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def words_in(*names: str) -> list[str]:
    """Splits names in snake case or camel case into lower-case words."""
    return [word.lower() for name in names for word in _WORD.findall(name)]


def as_predicate(what: str, selector: Selector | None) -> Predicate | None:
    if selector is None or callable(selector):
        return selector
    if not isinstance(selector, str | re.Pattern):
        raise TypeError(
            f"{what} must be a regular expression or a function of a path and a leaf, got "
            f"{selector!r}"
        )
    pattern = as_pattern(what, selector)
    return lambda path, leaf: pattern.search(path)


def as_pattern(what: str, pattern: object) -> re.Pattern[str]:
    if not isinstance(pattern, str | re.Pattern):
        raise TypeError(f"{what} must be a regular expression, got {pattern!r}")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{what} is not a regular expression ({error}): {pattern!r}") from None
