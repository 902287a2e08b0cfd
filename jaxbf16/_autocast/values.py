"""A value inside `autocast`, whose dtype need not be the one that the program declared."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.core import ShapedArray

from jaxbf16._autocast.needs import Need
from jaxbf16._core.dtypes import F32, FLOATS, NARROW, DType
from jaxbf16._core.quantized import Quantized
from jaxbf16._layers.weights import Prequantized
from jaxbf16._runtime.compat import Atom
from jaxbf16._tracing.numbering import Numbering

Stored = Quantized | Prequantized


class Leaf(NamedTuple):
    """The parameter that a value is a cast, a view or a multiple of.

    Attributes:
        paths: More than one if several parameters were joined.
        skipped: Whether `skip`, or by default its name, keeps it out of FP8.
        quantized: Whether it came in FP8.
        altered: Whether other arithmetic was done on it, such as a mask's.
        role: HEAD or ROUTER, if some product uses it as one.
        layers: For each scan that it entered as a stack, the layers that this body runs.
        numbering: Which layers lie along its leading axis, if it is a stack.
        cuts: For each axis that a `shard_map` has divided, a shard's length and their number.
        copies: For each axis along which it was repeated, how many times.
    """

    paths: tuple[str, ...]
    skipped: bool
    quantized: bool
    altered: bool = False
    role: Need = Need.NONE
    layers: tuple[range, ...] = ()
    numbering: Numbering = Numbering()
    cuts: tuple[tuple[int, int], ...] = ()
    copies: tuple[int, ...] = ()

    @classmethod
    def joined(cls, leaves: Sequence["Leaf"]) -> "Leaf":
        return leaves[0]._replace(
            paths=tuple(dict.fromkeys(path for leaf in leaves for path in leaf.paths)),
            skipped=any(leaf.skipped for leaf in leaves),
            quantized=any(leaf.quantized for leaf in leaves),
            altered=any(leaf.altered for leaf in leaves),
            copies=tuple(count for leaf in leaves for count in leaf.copies),
        )

    def in_scan(self, positions: range) -> "Leaf":
        """As the body of a scan over those positions of the stack sees it."""
        layers = (*self.layers, self.numbering.of(positions))
        return self._replace(layers=layers, numbering=Numbering())

    @property
    def path(self) -> str:
        return self.paths[0] + " and others" * (len(self.paths) > 1)


class Facts(NamedTuple):
    """What tracing knows of a value.

    Attributes:
        uniform: Whether it is a scalar, or the broadcast of one.
        constant: That scalar, if it is known.
        cast_from: The narrower dtype that the program has cast it from, if it has only moved since.
    """

    uniform: bool = False
    constant: float | None = None
    leaf: Leaf | None = None
    cast_from: DType | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """As a pytree, it takes its facts with it into loops, branches and calls.

    Attributes:
        stored: What `array` decodes. An FP8 product takes this instead.
        uncast: The float32 weight that the program has just cast to `array`.
    """

    array: Any
    stored: Stored | None = None
    facts: Facts = dataclasses.field(default=Facts(), metadata={"static": True})
    uncast: jax.Array | None = None

    @property
    def leaf(self) -> Leaf | None:
        return self.facts.leaf

    @property
    def unrepeated(self) -> Leaf | None:
        """Its leaf, unless it holds copies, which may be those of a bias or a position."""
        return None if self.leaf and self.leaf.copies else self.leaf

    @property
    def dtype(self) -> DType | None:
        """None for a reference or a token."""
        aval = jax.typeof(self.array)
        return aval.dtype if isinstance(aval, ShapedArray) else None

    @property
    def is_float(self) -> bool:
        """Float64 and FP8 are left alone."""
        return self.dtype is not None and self.dtype in FLOATS

    @property
    def is_scalar(self) -> bool:
        return self.facts.uniform or getattr(jax.typeof(self.array), "shape", None) == ()

    def to(self, dtype: DType | None) -> Any:
        """The array in `dtype`. All uses share one copy, and their gradients add in float32."""
        if dtype is None or not self.is_float or self.dtype == dtype:
            return self.array
        if dtype in self._casts:
            return self._casts[dtype] if dtype == F32 else alias(self._casts[dtype], self.to(F32))
        source = self.array if dtype == F32 else self.to(F32)
        return self._casts.setdefault(dtype, lax.convert_element_type(source, dtype))

    def uncast_for(self, dtype: DType) -> jax.Array | None:
        """The float32 weight to remember as `uncast` when this value is cast to `dtype`."""
        if not self.leaf or self.stored or dtype not in NARROW:
            return None
        return self.array if self.dtype == F32 else self.uncast if self.dtype == dtype else None

    def for_one_use(self) -> "Value":
        """The same 16-bit value, with a gradient that joins those of the other uses in float32."""
        wide = self.to(F32)
        own = self.recast(alias(self.array, wide))
        own._casts[F32] = wide
        return own

    def holding(self, array: Any, stored: Stored | None = None) -> "Value":
        """Another array with the same facts."""
        return Value(array, stored, self.facts)

    def recast(self, array: Any) -> "Value":
        """The same numbers, in another dtype or place."""
        return Value(array, self.stored, self.facts)

    def with_leaf(self, leaf: Leaf | None) -> "Value":
        return Value(self.array, self.stored, self.facts._replace(leaf=leaf), self.uncast)

    def changing_leaf(self, **changes: Any) -> "Value":
        return self.with_leaf(self.leaf._replace(**changes)) if self.leaf else self

    @functools.cached_property
    def _casts(self) -> dict[DType, jax.Array]:
        return {}


Values = list[Value]


@jax.custom_jvp
def alias(copy: jax.Array, original: jax.Array) -> jax.Array:
    """`copy`, with the derivative of the array that it was made from."""
    return copy


alias.defjvp(lambda primals, moved: (alias(*primals), moved[1].astype(primals[0].dtype)))


def as_declared(values: Sequence[Value], atoms: Sequence[Atom]) -> list[Any]:
    """The arrays, in the dtypes that the traced program gave to `atoms`."""
    pairs = zip(values, atoms, strict=True)
    return [value.to(getattr(atom.aval, "dtype", None)) for value, atom in pairs]


def decoded(values: Sequence[Value]) -> list[Value]:
    """The values without their FP8 forms."""
    return [value.holding(value.array) for value in values]


def widened(values: Sequence[Value]) -> list[Value]:
    return [value.recast(value.to(F32)) for value in values]


def narrowed_like(dtypes: Sequence[DType | None], wide: Sequence[Value]) -> list[Value]:
    """Undoes `widened`. It may be in an inner trace, so no cast is left on the wide values."""
    pairs = zip(dtypes, wide, strict=True)
    return [value.recast(value.recast(value.array).to(dtype)) for dtype, value in pairs]
