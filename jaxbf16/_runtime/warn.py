"""Warnings that are given once in a process, whatever the warning filters say."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"jaxbf16: {message}", stacklevel=2)
