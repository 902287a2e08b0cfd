"""A value inside `autocast`, whose dtype need not be the one that the program declared."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxbf16._core.dtypes import FLOATS, DType
from jaxbf16._core.quantized import Quantized
from jaxbf16._layers.recipe import Recipe


class Origin(enum.Enum):
    """Where a value came from, seen through reshapes and casts."""

    PARAMETER = enum.auto()
    PRODUCT = enum.auto()  # Of a matmul or a convolution.
    SCALAR = enum.auto()  # Which no sum went into.
    OTHER = enum.auto()


class Precision(NamedTuple):
    """What `autocast` was asked for."""

    dtype: DType
    fp8: Recipe | None


class Leaf(NamedTuple):
    """The parameter that a value is a cast or a view of."""

    path: str
    skipped: bool
    quantized: bool

    @classmethod
    def joined(cls, leaves: Sequence["Leaf"]) -> "Leaf":
        paths, skipped, quantized = zip(*leaves, strict=True)
        return cls(paths[0] + " and others" * (len(set(paths)) > 1), any(skipped), any(quantized))


@dataclasses.dataclass(eq=False)
class Value:
    array: Any
    origin: Origin = Origin.OTHER
    constant: float | None = None  # A scalar's value, where tracing knows it.
    rounded: jax.Array | None = None  # Kept so that several products save one copy between them.
    leaf: Leaf | None = None
    stored: Quantized | None = None  # What `array` decodes. An FP8 product takes this instead.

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

    def holding(self, array: Any, stored: Quantized | None = None) -> "Value":
        return Value(array, self.origin, self.constant, leaf=self.leaf, stored=stored)

    def recast(self, array: Any) -> "Value":
        """The same numbers, in another dtype or place."""
        return self.holding(array, self.stored)

    def fits(self, dtype: DType) -> bool:
        """Whether this is a known constant that neither overflows nor vanishes in `dtype`."""
        if self.constant is None:
            return False
        size, info = abs(self.constant), jnp.finfo(dtype)
        return size in (0, float("inf")) or float(info.tiny) <= size <= float(info.max)


Run = Callable[[Any, Sequence[Value]], list[Value]]  # Evaluates a jaxpr under the policy.


def as_declared(values: Sequence[Value], variables: Sequence[Any]) -> list[Any]:
    return [value.to(v.aval.dtype) for value, v in zip(values, variables, strict=True)]


def arrays_of(values: Sequence[Value]) -> list[Any]:
    """One for each value, and then those of the stored weights."""
    return [value.array for value in values] + jax.tree.leaves([v.stored for v in values])


def refilled(like: Sequence[Value], arrays: Sequence[Any]) -> list[Value]:
    """The reverse of `arrays_of`."""
    form = jax.tree.structure([value.stored for value in like])
    return list(map(Value.holding, like, arrays, jax.tree.unflatten(form, arrays[len(like) :])))


def emptied(values: Sequence[Value]) -> list[Value]:
    """For `refilled`, and with no tracer: these can outlive their trace, as in a custom rule."""
    return [value.holding(None, jax.tree.map(lambda _: 0, value.stored)) for value in values]


def decoded(values: Sequence[Value]) -> list[Value]:
    return [value.holding(value.array) for value in values]


def run_as_declared(run: Run, traced: Any, like: Sequence[Value], *arrays: Any) -> list[Any]:
    results = run(traced, refilled(like, arrays))
    return as_declared(results, traced.jaxpr.outvars)


def through(
    transform: Callable[[Callable[..., list[Any]]], Callable[..., Sequence[Any]]],
    body: Callable[[list[Value]], list[Value]],
    values: Sequence[Value],
) -> list[Value]:
    """Calls `transform(body)`, which sees arrays only, and keeps what is known of the values."""
    of_operands = emptied(values)
    of_results: list[Value] = []

    def on_arrays(*arrays: Any) -> list[Any]:
        results = body(refilled(of_operands, arrays))
        of_results[:] = emptied(results)
        return arrays_of(results)

    arrays = transform(on_arrays)(*arrays_of(values))
    return refilled(of_results, arrays)
