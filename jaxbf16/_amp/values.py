"""A value inside `autocast`, whose dtype need not be the one that the program declared."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._ops.checks import BF16, F16, FLOATS, DType

NARROW = (BF16, F16)


class Origin(enum.Enum):
    """Where a value came from, seen through reshapes and casts."""

    PARAMETER = enum.auto()
    PRODUCT = enum.auto()  # Of a matmul or a convolution.
    SCALAR = enum.auto()  # Which no sum went into.
    OTHER = enum.auto()


@dataclasses.dataclass(eq=False)
class Value:
    array: Any
    origin: Origin = Origin.OTHER
    constant: float | None = None  # A scalar's value, where tracing knows it.
    rounded: jax.Array | None = None  # Kept so that several products save one copy between them.

    @classmethod
    def given(cls, array: Any, origin: Origin = Origin.OTHER) -> "Value":
        return cls(array, Origin.SCALAR if jax.typeof(array).shape == () else origin)

    @property
    def dtype(self) -> DType:
        return jax.typeof(self.array).dtype

    @property
    def is_float(self) -> bool:
        """Float64 and FP8 are left alone."""
        return self.dtype in FLOATS

    def to(self, dtype: DType) -> Any:
        changes = self.is_float and self.dtype != dtype
        return lax.convert_element_type(self.array, dtype) if changes else self.array

    def holding(self, array: Any) -> "Value":
        return Value(array, self.origin, self.constant)

    def fits(self, dtype: DType) -> bool:
        """Whether this is a known constant that neither overflows nor vanishes in `dtype`."""
        if self.constant is None:
            return False
        size, info = abs(self.constant), jnp.finfo(dtype)
        return size in (0, float("inf")) or float(info.tiny) <= size <= float(info.max)


Run = Callable[[Any, Sequence[Value]], list[Value]]  # Evaluates a jaxpr under the policy.


def as_declared(values: Sequence[Value], variables: Sequence[Any]) -> list[Any]:
    return [value.to(v.aval.dtype) for value, v in zip(values, variables, strict=True)]


def run_as_declared(run: Run, traced: Any, like: Sequence[Value], *arrays: Any) -> list[Any]:
    results = run(traced, list(map(Value.holding, like, arrays)))
    return as_declared(results, traced.jaxpr.outvars)


def through(
    transform: Callable[[Callable[..., list[Any]]], Callable[..., Sequence[Any]]],
    body: Callable[[list[Value]], list[Value]],
    values: Sequence[Value],
) -> list[Value]:
    """Calls `transform(body)`, which sees arrays only, and keeps what is known of the values."""
    results: list[Value] = []

    def on_arrays(*arrays: Any) -> list[Any]:
        results[:] = body(list(map(Value.holding, values, arrays)))
        return [result.array for result in results]

    arrays = transform(on_arrays)(*(value.array for value in values))
    return list(map(Value.holding, results, arrays))
