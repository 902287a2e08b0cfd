"""Every use of JAX's private modules, and what differs between its versions. Tests pin each.

`jax.experimental.custom_partitioning` names its callback by an address, which defeats the
compilation cache, it needs concrete devices on one mesh, and it traces and lowers again for each
of many equal calls. `partitioned_call` emits such a call without those limits.
"""

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

import jax
from jax import lax
from jax._src import (
    config,
    core,
    custom_partitioning,
    custom_partitioning_sharding_rule,
    source_info_util,
    xla_bridge,
)
from jax._src.interpreters import mlir
from jax._src.interpreters.batching import AxisData as AxisData
from jax._src.lib import version as jaxlib_version
from jax._src.lib import xla_client
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.interpreters import partial_eval

HloSharding: TypeAlias = Any  # jaxlib has no public name for it.
IrValue: TypeAlias = "ir.Value[Any]"
ModuleContext: TypeAlias = mlir.ModuleContext
Partition = Callable[[Sequence[HloSharding], Sequence[HloSharding]], tuple[Any, ...]]

constrain_to_type = mlir.lower_with_sharding_in_types

# For `jit`. From JAX 0.11 on, True leaves the call in the traced program until that is lowered.
INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# On a CPU, these add up a bf16 product in bf16 if both its operands are transposed.
CPU_SUMS_IN_BF16 = (0, 11, 2) <= jaxlib_version < (0, 12, 1)


class LoweringContext(Protocol):
    """JAX's `LoweringRuleContext`, for a primitive whose operands and results are arrays."""

    module_context: ModuleContext
    avals_in: Sequence[ShapedArray]
    avals_out: Sequence[ShapedArray]
    platforms: Sequence[str] | None

    def replace(self, **changes: Any) -> "LoweringContext": ...


def is_for_export(ctx: LoweringContext) -> bool:
    """Whether `jax.export` is lowering the program."""
    return ctx.module_context.lowering_parameters.for_export


@dataclasses.dataclass(eq=False)
class _Callback:
    """What JAX's partitioner hook reads."""

    decide: Partition
    in_tree: jax.tree_util.PyTreeDef
    out_tree: jax.tree_util.PyTreeDef
    module_context: types.SimpleNamespace
    mesh: None = None
    static_args: tuple[()] = ()

    def unflatten_arg_shape(self, shape: object, sharding: HloSharding) -> HloSharding:
        return sharding

    def unflatten_arg_shapes(
        self, shapes: object, shardings: list[HloSharding]
    ) -> list[HloSharding]:
        return shardings

    def partition(
        self, mesh: None, operands: list[HloSharding], results: list[HloSharding]
    ) -> tuple[Any, ...]:
        return self.decide(operands, results)


# JAX holds callbacks weakly, and a program can be compiled at any time after it is lowered.
_callbacks: dict[str, _Callback] = {}

PARTITIONED_CALL = "PartitionedByJaxbf16"


def _partition(
    shapes: list[Any], shardings: list[HloSharding], shape: Any, sharding: HloSharding, key: bytes
) -> Any:
    """XLA asks this for each call's local program, and for the shardings at which that runs."""
    return _partition_once(
        _callbacks[key.decode()], (*shapes,), (*shardings,), shape, sharding, key
    )


# Each lowering makes its own callbacks, so no answer passes to a later program.
@functools.lru_cache(maxsize=1024)
def _partition_once(callback: _Callback, *arguments: Any) -> Any:
    # XLA would look these frames up in the whole program's table, and log each that is not there.
    with config.traceback_in_locations_limit(0):
        return custom_partitioning._custom_partitioning_partition(*arguments)


def _left_to_shardy(*arguments: Any) -> NoReturn:
    raise ValueError("jaxbf16 shards with Shardy, but XLA has fallen back to GSPMD")


@functools.cache
def _register_partitioner() -> None:
    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        name=PARTITIONED_CALL,
        partition=_partition,
        prop_user_sharding=_left_to_shardy,
        infer_sharding_from_operands=_left_to_shardy,
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)


def partitioned_call(
    ctx: LoweringContext,
    operands: Sequence[IrValue],
    *,
    key: str,
    factors: tuple[Sequence[Sequence[str]], Sequence[Sequence[str]]],
    reduction_factors: Sequence[str],
    partition: Partition,
) -> Sequence[IrValue]:
    """Emits a call that XLA's partitioner replaces with one device's program.

    Args:
        key: Identifies that program. Calls with one key, and with the same types and shardings of
            their operands, must need the same program.
        factors: A name for each axis of each operand, and of each result, for propagation.
        partition: Takes the shardings of operands and results that XLA proposes. Returns a mesh,
            the function of local arrays, and lists of the results' and operands' shardings. It is
            asked once for all the calls of a program that have the same key and shardings.
    """
    if not jax.config.values["jax_use_shardy_partitioner"]:
        raise ValueError("jaxbf16 shards with Shardy; leave jax_use_shardy_partitioner on")
    _register_partitioner()
    module = ctx.module_context
    trees = (jax.tree.structure([0] * len(avals)) for avals in (ctx.avals_in, ctx.avals_out))
    target = types.SimpleNamespace(platforms=module.platforms, backend=module.backend)
    _callbacks[key] = _Callback(partition, next(trees), next(trees), target)
    custom_partitioning._sharding_callbacks[key.encode()] = _callbacks[key]

    result_types = [mlir.aval_to_ir_type(module, aval) for aval in ctx.avals_out]
    rules = custom_partitioning_sharding_rule
    of_operands, of_results = (tuple(rules.ArrayMapping(*f) for f in part) for part in factors)
    rule = rules.SdyShardingRule(of_operands, of_results, reduction_factors=(*reduction_factors,))
    sized = rules.sdy_sharding_rule_to_mlir(rule, *_at_full_size(ctx, factors))
    return mlir.custom_call(
        PARTITIONED_CALL,
        result_types=result_types,
        operands=operands,
        backend_config=key,
        extra_attributes={"sdy.sharding_rule": sized},
    ).results


def _at_full_size(ctx: LoweringContext, factors: Sequence[Sequence[Sequence[str]]]) -> list[Any]:
    """The types of operands and of results, with each factor at its largest size.

    Where two operands claim one mesh axis, Shardy follows the larger. JAX would measure a factor by
    its scales, and so make a weight seem far smaller than it is.
    """
    sizes: dict[str, int] = {}
    avals = (*ctx.avals_in, *ctx.avals_out)
    for names, aval in zip(itertools.chain(*factors), avals, strict=True):
        for name, size in zip(names, aval.shape, strict=True):
            sizes[name] = max(size, sizes.get(name, 0))
    return [
        [ir.RankedTensorType.get([sizes[name] for name in own], ir.F32Type.get()) for own in part]
        for part in factors
    ]


def is_in_partitioner(ctx: LoweringContext) -> bool:
    """Whether this lowers the program that replaces a `partitioned_call`."""
    name = ctx.module_context.module.operation.attributes["sym_name"]
    return ir.StringAttr(name).value == "tmp_xla_computation"


def register_dce_rule(
    primitive: Primitive,
    rule: Callable[[Sequence[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]],
) -> None:
    """Registers how to prune an equation of `primitive` whose results are partly unused.

    `rule` takes which results are used, and the equation. It gives which operands are needed, and
    the equation to keep, if any.
    """
    # JAX 0.12 also passes which references are live, between those two.
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def honours_invarying(x: jax.Array, axes: tuple[Hashable, ...]) -> bool:
    """Whether `lax.all_gather(x, axes, to="invarying")` has a slice for its gradient here.

    Without `check_vma`, JAX 0.12 ignores `to`, and so sums the gradient as for "varying".
    """
    traced = jax.make_jaxpr(lambda x: lax.all_gather(x, axes, to="invarying"))(x)
    return traced.eqns[-1].primitive is not lax.all_gather_p


class Atom(Protocol):
    """A variable or a literal of a traced program. JAX's own types say less about `aval`."""

    aval: ShapedArray


class Eqn(Protocol):
    """A `JaxprEqn` whose operands and results are known to be arrays."""

    primitive: Primitive
    invars: list[Atom]
    outvars: list[Atom]
    params: dict[str, Any]
    source_info: source_info_util.SourceInfo
    ctx: core.JaxprEqnContext
    effects: core.Effects

    def replace(self, **changes: Any) -> "Eqn": ...


class Jaxpr(Protocol):
    """A traced program, with its constants as `consts` if it has any."""

    constvars: list[Atom]
    invars: list[Atom]
    outvars: list[Atom]
    eqns: list[Eqn]


# Up to JAX 0.10, a program with constants is a class of its own, which holds a `Jaxpr`.
Traced: TypeAlias = Any


def opened(traced: Traced) -> Jaxpr:
    return traced.jaxpr if hasattr(traced, "jaxpr") else traced


def scan_carry_range(eqn: Eqn) -> tuple[int, int]:
    """Where the carry starts and stops among the operands of a `scan`."""
    if "ft_in" in eqn.params:  # From JAX 0.11 on.
        fixed, carried, _ = map(len, eqn.params["ft_in"].unpack())
    else:
        fixed, carried = eqn.params["num_consts"], eqn.params["num_carry"]
    return fixed, fixed + carried


# With flags such as `jax_remat3`, one primitive stands for all of these.
_HIGH_LEVEL_KINDS = {
    "RematTraced": "checkpoint",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}
_CALLS = {
    *("jit", "closed_call", "composite", "xla_metadata_call", "shard_map", "custom_vmap_call"),
    *_HIGH_LEVEL_KINDS.values(),
}


def kind_of(eqn: Eqn) -> str:
    """The name of its primitive, but the same one for every implementation of a transformation."""
    name = eqn.primitive.name
    if name == "call_hi_primitive":
        return _HIGH_LEVEL_KINDS.get(type(eqn.params["_prim"]).__name__, name)
    return "checkpoint" if name == "remat2" else name


def body_of(eqn: Eqn) -> Traced | None:
    """The program of a call, which has the call's own operands and results."""
    if kind_of(eqn) not in _CALLS:
        return None
    if high_level := eqn.params.get("_prim"):
        return getattr(high_level, "traced", high_level).jaxpr
    return next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)


def has_side_effect(eqn: Eqn) -> bool:
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


def reads_an_effect(eqn: Eqn) -> bool:
    """Whether it has a side effect and a result but no inner program, as `io_callback` does."""
    is_first_order = not any(core.jaxprs_in_params(eqn.params))
    return has_side_effect(eqn) and bool(eqn.outvars) and is_first_order


def is_being_staged(tree: Any) -> bool:
    """Whether one of its arrays is traced into a program, as under `jit`."""
    return any(isinstance(x, partial_eval.DynamicJaxprTracer) for x in jax.tree.leaves(tree))


def is_transpose(matrix: object) -> bool:
    """Whether a program that is being traced made it by a transpose, and perhaps by casts."""
    while isinstance(matrix, jax.core.Tracer):
        if not isinstance(matrix, partial_eval.DynamicJaxprTracer):
            matrix = getattr(matrix, "primal", getattr(matrix, "val", None))
        elif matrix.parent and matrix.parent.primitive is lax.convert_element_type_p:
            [matrix] = matrix.parent.in_tracers
        else:
            return matrix.parent is not None and matrix.parent.primitive is lax.transpose_p
    return False


Policy = Callable[..., Any]


def rebind_checkpoint(
    eqn: Eqn,
    body: Callable[[list[Any]], Any],
    operands: list[Any],
    adapt: Callable[[Policy], Policy] = lambda policy: policy,
) -> Any:
    """A `checkpoint` with the options of `eqn`, not all of which `jax.checkpoint` takes.

    Args:
        body: Takes `operands`, and gives a pytree.
        operands: A pytree in place of each of the equation's.
        adapt: Changes the policy, if that is a function of primitives.
    """
    if high_level := eqn.params.get("_prim"):
        barriers = getattr(high_level, "prevent_cse", True)
        prevent_cse = barriers if isinstance(barriers, bool) else any(barriers)
        return jax.checkpoint(body, policy=high_level.policy, prevent_cse=prevent_cse)(operands)
    traced, shapes = jax.make_jaxpr(body, return_shape=True)(operands)
    consts, jaxpr, arrays = list(traced.consts), traced.jaxpr, jax.tree.leaves(operands)
    if consts:  # The primitive takes them as operands.
        evaluate = functools.partial(jax.core.eval_jaxpr, jaxpr)
        jaxpr = jax.make_jaxpr(evaluate)(consts, *arrays).jaxpr
    barriers, policy = eqn.params["prevent_cse"], eqn.params["policy"]
    if isinstance(barriers, tuple):
        pairs = zip(barriers, operands, strict=True)
        barriers = (*[False] * len(consts), *(b for b, x in pairs for _ in jax.tree.leaves(x)))
    params = eqn.params | {
        "jaxpr": jaxpr,
        "policy": policy and adapt(policy),
        "prevent_cse": barriers,
    }
    results = eqn.primitive.bind(*consts, *arrays, **params)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
