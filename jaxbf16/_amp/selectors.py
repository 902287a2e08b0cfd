"""Arguments that pick leaves of a pytree by their paths."""

import re
from collections.abc import Callable
from typing import Any

Predicate = Callable[[str, Any], Any]
Selector = str | re.Pattern[str] | Callable[[str, Any], bool]


def as_predicate(what: str, selector: Selector | None) -> Predicate | None:
    if selector is None or callable(selector):
        return selector
    if not isinstance(selector, str | re.Pattern):
        raise TypeError(
            f"{what} must be a regular expression or a function of a path and a leaf, got "
            f"{selector!r}"
        )
    try:
        pattern = re.compile(selector)
    except re.error as error:
        raise ValueError(f"{what} is not a regular expression ({error}): {selector!r}") from None
    return lambda path, leaf: pattern.search(path)
