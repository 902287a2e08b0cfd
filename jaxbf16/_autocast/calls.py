"""Calls under `autocast`: `jit`, `checkpoint`, `shard_map` and their like."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

from jax import ad_checkpoint, lax

from jaxbf16._autocast import stored
from jaxbf16._autocast.needs import Needs
from jaxbf16._autocast.rules import Options
from jaxbf16._autocast.values import Value, Values, as_declared, decoded, narrowed_like, widened
from jaxbf16._ops.gemm.bf16 import Bf16Gemm
from jaxbf16._ops.gemm.swiglu import SwigluGemm
from jaxbf16._ops.gemm.weight import WeightGemm
from jaxbf16._runtime import compat
from jaxbf16._runtime.compat import Eqn, Traced
from jaxbf16._sharding.specs import as_axes, as_spec, shard_count
from jaxbf16._tracing import primitives, rebinding


class Runner(Protocol):
    """What the rule for a higher-order primitive needs of the interpreter."""

    @property
    def options(self) -> Options: ...

    def keeping_all(self) -> Self: ...

    def start(
        self, traced: Traced, values: Values, of_results: Needs, *, is_derivative: bool = False
    ) -> Values: ...

    def run(self, traced: Traced, values: Sequence[Value], of_results: Needs) -> Values: ...


def inlined(runner: Runner, eqn: Eqn, values: Values, needs: Needs) -> Values:
    return runner.run(compat.body_of(eqn), values, needs)


def in_composite(runner: Runner, eqn: Eqn, values: Values, needs: Needs) -> Values:
    """Inlines it if it holds a product: its name promises a compiler the original arithmetic."""
    if primitives.holds_product(eqn):
        return inlined(runner, eqn, values, needs)
    return list(map(Value, rebinding.bind(eqn, as_declared(values, eqn.invars))))


def in_metadata_call(runner: Runner, eqn: Eqn, values: Values, needs: Needs) -> Values:
    return rebinding.with_body(eqn, lambda own: inlined(runner, eqn, own, needs), values)


def in_jit(runner: Runner, eqn: Eqn, values: Values, needs: Needs) -> Values:
    def constrained(value: Value, sharding: Any) -> Value:
        array = rebinding.placed(value.array, sharding)
        if array is value.array:
            return value
        return value.holding(array, stored.placed_like(value.stored, array))

    values = list(map(constrained, values, eqn.params["in_shardings"]))
    return list(map(constrained, inlined(runner, eqn, values, needs), eqn.params["out_shardings"]))


def in_checkpoint(runner: Runner, eqn: Eqn, values: Values, needs: Needs) -> Values:
    # The program's own policy decides what is kept in there.
    body = functools.partial(inlined, runner.keeping_all(), eqn, needs=needs)
    return compat.rebind_checkpoint(eqn, body, values, _seeing_our_products)


def _seeing_our_products(policy: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a `checkpoint` policy, so that it takes our GEMMs for the original `dot_general`."""

    def saves(primitive: Any, *avals: Any, **params: Any) -> Any:
        saved = policy(primitive, *avals, **params)
        is_ours = primitive in (Bf16Gemm.primitive, WeightGemm.primitive, SwigluGemm.primitive)
        if not is_ours or (saved and saved is not ad_checkpoint.Recompute):
            return saved
        op, batch = params["op"], tuple(range(avals[-2].ndim - 2))
        # Policies read only the batch axes of a product.
        numbers = op.dimension_numbers if isinstance(op, Bf16Gemm) else (((), ()), (batch, batch))
        return policy(lax.dot_general_p, *avals, dimension_numbers=numbers)

    return saves


def in_shard_map(runner: Runner, eqn: Eqn, values: Values, needs: Needs) -> Values:
    pairs = zip(values, eqn.params["in_specs"], strict=True)
    values = [_divided(value, spec, eqn.params["mesh"]) for value, spec in pairs]
    dtypes = [value.dtype for value in values]

    def body(*own: Value) -> Values:
        return decoded(inlined(runner, eqn, narrowed_like(dtypes, own), needs))

    def entering(value: Value, spec: Any) -> Value:
        """Without `check_vma`, the gradients of an operand's copies add up in its own dtype."""
        copied = set(eqn.params["newly_manual_axes"]).difference(*map(as_axes, spec))
        return widened([value])[0] if copied and not eqn.params["check_vma"] else value

    mapped = rebinding.shard_map_like(eqn, body, list(eqn.params["out_specs"]))
    return mapped(*map(entering, values, eqn.params["in_specs"]))


def _divided(value: Value, spec: Any, mesh: Any) -> Value:
    """Notes how `spec` shards a weight. Its FP8 form stays only if the shards hold whole blocks."""
    if value.leaf is None:
        return value
    shape = value.array.shape
    counts = [shard_count(mesh, axes) for axes in as_spec(spec, len(shape))]
    cuts = tuple((size // n, n) for size, n in zip(shape, counts, strict=True) if n > 1)
    whole = value.stored and stored.divides(value.stored, counts[-2:])
    kept = stored.placed_like(value.stored, value.array) if whole else None
    return value.holding(value.array, kept).changing_leaf(cuts=value.leaf.cuts + cuts)
