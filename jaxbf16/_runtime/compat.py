"""Every use of JAX's private modules, and what differs between its versions. Tests pin each.

`jax.experimental.custom_partitioning` names its callback by an address, which defeats the
compilation cache, and it needs concrete devices on one mesh. `partitioned_call` emits the
same call without either limit.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import custom_partitioning, custom_partitioning_sharding_rule
from jax._src.interpreters import mlir
from jax.extend.mlir import ir

HloSharding = Any
Partition = Callable[[Sequence[HloSharding], Sequence[HloSharding]], tuple[Any, ...]]

constrain_to_type = mlir.lower_with_sharding_in_types


@dataclasses.dataclass
class _Callback:
    """What JAX's partitioner hook reads."""

    decide: Partition
    in_tree: Any
    out_tree: Any
    module_context: Any
    mesh: None = None
    static_args: tuple[()] = ()

    def unflatten_arg_shape(self, shape: Any, sharding: HloSharding) -> HloSharding:
        return sharding

    def unflatten_arg_shapes(self, shapes: Any, shardings: list[HloSharding]) -> list[HloSharding]:
        return shardings

    def partition(self, mesh: None, operands: list[Any], results: list[Any]) -> tuple[Any, ...]:
        return self.decide(operands, results)


# JAX holds callbacks weakly, and a program can be compiled at any time after it is lowered.
_callbacks: dict[str, _Callback] = {}


def partitioned_call(
    ctx: Any,
    operands: Sequence[Any],
    *,
    key: str,
    factors: tuple[Sequence[Sequence[str]], Sequence[Sequence[str]]],
    reduction_factors: Sequence[str],
    partition: Partition,
) -> Sequence[Any]:
    """Emits a call that XLA's partitioner replaces with one device's program.

    Args:
        key: Says all that decides that program, beside the operands' types and shardings.
        factors: A name for each axis of each operand, and of each result, for propagation.
        partition: Takes the shardings of operands and results that XLA proposes. Returns a mesh,
            the function of local arrays, and lists of the results' and operands' shardings.
    """
    if not jax.config.values["jax_use_shardy_partitioner"]:
        raise ValueError("jaxbf16 shards with Shardy; leave jax_use_shardy_partitioner on")
    module = ctx.module_context
    trees = (jax.tree.structure([0] * len(avals)) for avals in (ctx.avals_in, ctx.avals_out))
    target = types.SimpleNamespace(platforms=module.platforms, backend=module.backend)
    _callbacks[key] = _Callback(partition, next(trees), next(trees), target)
    custom_partitioning._sharding_callbacks[key.encode()] = _callbacks[key]

    result_types = [mlir.aval_to_ir_type(module, aval) for aval in ctx.avals_out]
    rules = custom_partitioning_sharding_rule
    of_operands, of_results = (tuple(rules.ArrayMapping(*f) for f in part) for part in factors)
    rule = rules.SdyShardingRule(of_operands, of_results, reduction_factors=(*reduction_factors,))
    attributes = {
        "sdy.sharding_rule": rules.sdy_sharding_rule_to_mlir(
            rule, [operand.type for operand in operands], result_types
        ),
        # One of JAX's flags drops `backend_config` from the cache key, so the key stands here too.
        "mhlo.frontend_attributes": ir.DictAttr.get({"jaxbf16": ir.StringAttr.get(key)}),
    }
    return mlir.custom_call(
        custom_partitioning._CUSTOM_PARTITIONING_CALL_NAME,
        result_types=result_types,
        operands=operands,
        backend_config=key,
        extra_attributes=attributes,
    ).results


def scan_carry_range(eqn: Any) -> tuple[int, int]:
    """Where the carry starts and stops among the operands of a `scan`."""
    if "ft_in" in eqn.params:  # JAX 0.11
        fixed, carried, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        fixed, carried = eqn.params["num_consts"], eqn.params["num_carry"]
    return fixed, fixed + carried


def rebind_checkpoint(eqn: Any, fn: Callable[..., Any], policy: Any, *arrays: Any) -> list[Any]:
    """A `checkpoint` of `fn` with the options of `eqn`, not all of which `jax.checkpoint` takes."""
    traced = jax.make_jaxpr(fn)(*arrays)
    consts, jaxpr = list(traced.consts), traced.jaxpr
    if consts:  # The primitive takes them as operands.
        evaluate = functools.partial(jax.core.eval_jaxpr, jaxpr)
        jaxpr = jax.make_jaxpr(evaluate)(consts, *arrays).jaxpr
    barriers = eqn.params["prevent_cse"]
    if isinstance(barriers, tuple):
        barriers = (False,) * len(consts) + barriers + (False,) * (len(arrays) - len(barriers))
    params = eqn.params | {"jaxpr": jaxpr, "policy": policy, "prevent_cse": barriers}
    return eqn.primitive.bind(*consts, *arrays, **params)
