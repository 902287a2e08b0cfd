"""`config`: the library's settings."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

# Such a context is part of jit's cache key.
_SETTINGS = {"allow_bf16_reduced_precision_reduction": jax.make_user_context(False)}

# True while `monitor` traces a function. No result depends on it.
monitoring = jax.make_user_context(False)


def _setting(name: str) -> Any:
    if name not in _SETTINGS:
        raise AttributeError(f"config has no setting {name!r}; it has {', '.join(_SETTINGS)}")
    return _SETTINGS[name]


def _check(name: str, value: Any) -> None:
    _setting(name)
    if not isinstance(value, bool):
        raise TypeError(f"config: {name} must be a bool, got {value!r}")


class Config:
    """Assign a setting for the process, or use `with config(name=value)` for the thread.

    An op reads the settings when it is traced, and its backward pass uses the same values. They
    are part of `jit`'s cache key, so changing one makes it trace again.

    Attributes:
        allow_bf16_reduced_precision_reduction: False by default, and then the library never adds
            in bfloat16. True allows the device's own bf16 reductions, in `bf16_gemm` and across
            devices.

    Raises:
        AttributeError: For an unknown setting.
        TypeError: If a value is not a bool.

    Examples:
        >>> jaxbf16.config.allow_bf16_reduced_precision_reduction = False
        >>> with jaxbf16.config(allow_bf16_reduced_precision_reduction=True):
        ...     jaxbf16.config.allow_bf16_reduced_precision_reduction
        True
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> bool:
        return _setting(name).value

    def __setattr__(self, name: str, value: bool) -> None:
        _check(name, value)
        _setting(name).set_global(value)

    def __call__(self, **settings: bool) -> contextlib.AbstractContextManager[None]:
        for name, value in settings.items():
            _check(name, value)
        return _overridden(settings)

    def __repr__(self) -> str:
        return f"config({', '.join(f'{name}={getattr(self, name)}' for name in _SETTINGS)})"


@contextlib.contextmanager
def _overridden(settings: dict[str, bool]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(_setting(name)(value))
        yield


config = Config()
"""The library's settings."""


def bf16_sums_allowed() -> bool:
    return config.allow_bf16_reduced_precision_reduction
