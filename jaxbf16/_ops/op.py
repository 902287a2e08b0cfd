"""The scaffold of every op: a class gives a primitive's types, batching, sharding and lowering."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxbf16._core.dtypes import F32, DType, Shaped
from jaxbf16._core.quantized import BLOCK
from jaxbf16._core.symbolic import check_not_symbolic, check_not_symbolic_on, with_stand_in
from jaxbf16._ops.totals import Totals
from jaxbf16._runtime.backends import Backend, kernels_serve
from jaxbf16._runtime.compat import IrValue, LoweringContext, is_for_export
from jaxbf16._runtime.config import bf16_sums_allowed
from jaxbf16._sharding import lowering, sums
from jaxbf16._sharding.linear_maps import vary_together
from jaxbf16._sharding.plan import Plan, Planner, Signature, numbered
from jaxbf16._sharding.specs import Spec, as_partition_spec, mesh_of_types, spec_of

Tangent = jax.Array | ad.Zero

LAYER_PREFIX, BACKWARD_SUFFIX, WEIGHTS_PREFIX = "jaxbf16.", ".backward", "jaxbf16 weights "


def layer_scope(name: str, backward: bool = False) -> AbstractContextManager[None]:
    """Names the layer that the ops inside belong to, for errors, `monitor` and profilers."""
    return jax.named_scope(LAYER_PREFIX + name + BACKWARD_SUFFIX * backward)


def layer_among(scopes: Sequence[str]) -> tuple[str, bool]:
    """The arguments of the innermost `layer_scope`. Outside of any, the name is empty."""
    scope = next((name for name in reversed(scopes) if name.startswith(LAYER_PREFIX)), "")
    name = scope.removeprefix(LAYER_PREFIX).removesuffix(BACKWARD_SUFFIX)
    return name, scope.endswith(BACKWARD_SUFFIX)


def weights_scope(*positions: int) -> AbstractContextManager[None]:
    """Says which of a layer's weights the GEMMs inside serve. Its last weight is -1."""
    return jax.named_scope(WEIGHTS_PREFIX + " ".join(map(str, positions)))


def weights_among(scopes: Sequence[str]) -> list[int]:
    """The arguments of the innermost `weights_scope`."""
    scope = next((name for name in reversed(scopes) if name.startswith(WEIGHTS_PREFIX)), "-1")
    return list(map(int, scope.removeprefix(WEIGHTS_PREFIX).split()))


def no_second_derivative(layer: str) -> TypeError:
    return TypeError(
        f"{layer} has first derivatives only, and this is a second derivative through its FP8 "
        "products. Use 16-bit products there: autocast without fp8, or a rule for that weight."
    )


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: DTypeLike


def over_batch(
    one: Callable[..., Sequence[jax.Array]],
    operands: Sequence[jax.Array],
    batch_ndim: int,
    results: Sequence[Result],
) -> list[jax.Array]:
    """Runs `one` on each entry of the batch axes in turn, because `vmap` would take more memory.

    What it gives is reshaped to `results`. If an operand is empty, those are zeros.
    """
    if any(0 in x.shape for x in operands):
        return [jnp.zeros(*result) for result in results]
    batch = jnp.broadcast_shapes(*(x.shape[:batch_ndim] for x in operands))

    def entry(number: jax.Array | int) -> Sequence[jax.Array]:
        index = jnp.unravel_index(number, batch)
        return one(
            *(
                x[tuple(i if size > 1 else 0 for i, size in zip(index, x.shape, strict=False))]
                for x in operands
            )
        )

    count = math.prod(batch)
    found = entry(0) if count == 1 else lax.map(entry, jnp.arange(count))
    return [y.reshape(like.shape) for y, like in zip(found, results, strict=True)]


@dataclasses.dataclass(frozen=True)
class Op(abc.ABC):
    """An operation with its static parameters. Each subclass that has a `name` is one primitive.

    An op has a method for each of its back ends, named after it. Those see one device's arrays.
    Operands have the same number of leading batch axes, which broadcast from size 1, so that one
    batching rule serves all ops.

    Attributes:
        backend: The one that the user asked for.
    """

    name: ClassVar[str]
    native_backends: ClassVar[tuple[Backend, ...]] = ()
    primitive: ClassVar[Primitive]

    backend: Backend

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.primitive = _define(f"jaxbf16_{cls.name}")

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return self.primitive.bind(*vary_together(*operands), op=self)

    # Each subclass names its own operands, and only `Any` lets the type checker accept that.

    @abc.abstractmethod
    def signature(self) -> Signature:
        """Which axes correspond, from which the sharding rules follow."""

    @abc.abstractmethod
    def results(self, *operands: Any) -> Sequence[Result]:
        """The shape and dtype of each result."""

    @abc.abstractmethod
    def xla(self, *operands: Any) -> Sequence[jax.Array]:
        """The op in plain JAX. Only this back end is ever given empty operands."""

    def result_specs(self, derived: Sequence[Spec]) -> Sequence[Spec]:
        """The results' explicit mesh axes, given those that follow from the signature."""
        return derived

    def fastest(self, *operands: Shaped) -> Backend:
        """The native back end that "auto" takes for one device's operands."""
        return self.native_backends[0]

    def on_platform(self, platform: str) -> Self:
        """The op as `platform` can run it. Raises if a named back end cannot serve there."""
        asks_for_kernels = self.backend != "xla" and self.native_backends
        if asks_for_kernels and kernels_serve(self.name, self.backend, platform):
            return self
        return dataclasses.replace(self, backend="xla")

    def for_export(self) -> Self:
        """The op under `jax.export`, whose callers name every custom call that they allow."""
        return self

    def choose_backend(self, *operands: Shaped) -> Backend:
        """The back end that runs one device's operands, for an op from `on_platform`."""
        if any(0 in x.shape for x in operands):
            return "xla"
        return self.fastest(*operands) if self.backend == "auto" else self.backend

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        """The op on one device."""
        return getattr(self, self.choose_backend(*operands))(*operands)

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        """One device's share of the op, with any collectives that `plan` calls for."""
        signature = self.signature()
        results = self.run(*plan.windows(signature, operands))
        return list(map(plan.cropped, signature.results, results))

    def batch(self, operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
        """The op over one more axis, which leads in its results."""
        pairs = zip(operands, axes, strict=True)
        return self(*(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs))

    def jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any]
    ) -> tuple[Sequence[jax.Array], Sequence[Tangent]]:
        scopes = [entry.name for entry in source_info_util.current_name_stack().stack]
        if layer := layer_among(scopes)[0]:
            raise no_second_derivative(layer)
        raise TypeError(
            f"{self.name} is not differentiable. Use jaxbf16.matmul, which has first "
            "derivatives, or wrap the operands in jax.lax.stop_gradient."
        )


class Composite(Op):
    """An op that is made of other ops, which each device runs on its own shards.

    Those ops are given its `backend`, and each resolves that for itself.
    """

    @abc.abstractmethod
    def expand(self, *operands: Any) -> Sequence[jax.Array]:
        """Calls the ops that it is made of."""

    def xla(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return dataclasses.replace(self, backend="xla").expand(*operands)

    def on_platform(self, platform: str) -> Self:
        return self

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.expand(*operands)


@dataclasses.dataclass(frozen=True)
class Output:
    """The first result of a GEMM, and how the parts of a sharded contraction are added.

    Attributes:
        spec: The explicit mesh axes of its trailing axes, or None to follow the operands.
        bf16_sums: The value of the reduction flag when the GEMM was traced.
        dtype_on_mesh: What it is rounded to in a program that XLA spreads over several devices.
        gradients_on_mesh: The `dtype_on_mesh` of the operands' float32 gradients.
    """

    dtype: DType
    spec: Spec | None = None
    bf16_sums: bool = dataclasses.field(default_factory=bf16_sums_allowed)
    dtype_on_mesh: DType | None = None
    gradients_on_mesh: DType | None = None

    @property
    def safe_sum(self) -> bool:
        return sums.needs_safe_sum(self.dtype, self.bf16_sums)

    def of_gradient(self, aval: ShapedArray) -> "Output":
        """The output of the GEMM that gives the gradient of an operand of type `aval`."""
        on_mesh = self.gradients_on_mesh if aval.dtype == F32 else None
        return Output(aval.dtype, spec_of(aval), self.bf16_sums, on_mesh)

    def total(self, plan: Plan, part: jax.Array) -> jax.Array:
        """Adds this device's part to the others'. The sum may come in float32."""
        safe = sums.needs_safe_sum(part.dtype, self.bf16_sums)
        return sums.reduce(part, plan.reduced, plan.scattered, safe)


class Factor(NamedTuple):
    """An FP8 operand of a GEMM, as `monitor` sees it.

    Attributes:
        name: "x", "w" or "dy", or for `fp8_gemm`, "a" or "b".
        position: Where its scales are among the op's operands, or its array if the op quantizes it.
        measure: Gives its totals, in any shape, from the GEMM's operands alone.
        product: The number of its product in the op. It is needed only where some earlier
            products are not in FP8, and so have no factors.
    """

    name: str
    position: int
    measure: Callable[[], Totals]
    product: int | None = None


@dataclasses.dataclass(frozen=True)
class Gemm(Op):
    """An op that contracts. `saveable` keeps the results of each, and `explain` lists each.

    Where the contracted axis is sharded, every result is summed across devices.
    """

    output: Output

    def precision(self, *operands: Shaped) -> str:
        """What it multiplies in, as `explain` says it."""
        return "FP8"

    def factors(self, *operands: Any) -> list[Factor]:
        """The two operands of each of its FP8 products: x and w, dy and w, x and dy, or a and b."""
        return []

    def weight_position(self) -> int | None:
        """Where its weight is among the operands, if it computes dw and has that at hand."""
        return None

    def flops(self, *operands: Shaped) -> int:
        """Two for each combination of the axes that its signature labels, and of batch axes."""
        sizes: dict[str, int] = {}
        for labels, x in zip(self.signature().operands, operands, strict=True):
            leading = numbered("batch", range(x.ndim - len(labels)))
            for label, size in zip((*leading, *labels), x.shape, strict=True):
                if label is not None:
                    sizes[label] = max(size, sizes.get(label, 0))
        return 2 * math.prod(sizes.values())

    @property
    def gives_activation(self) -> bool:
        """Whether a program may both use its result and keep it for the backward pass."""
        return True

    @property
    def can_add(self) -> bool:
        """Whether it has `add_to`."""
        return False

    def add_to(self, stack: jax.Array, index: jax.Array, *operands: jax.Array) -> jax.Array:
        """On one device, adds its product to an entry of float32 `stack[..., S, M, N]` in place."""
        raise NotImplementedError(f"{self.name} cannot add to its result")

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        results = super().run(*operands)
        if self.backend == "xla" or isinstance(self, Composite) or not self.gives_activation:
            return results
        # In a scan, XLA would run the custom call twice: once for its use, and once into its stack.
        return lax.optimization_barrier(results)

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        return [self.summed(plan, part) for part in super().run_on_shards(plan, *operands)]

    def summed(self, plan: Plan, part: jax.Array) -> jax.Array:
        return self.output.total(plan, part).astype(part.dtype) if plan.reduced else part


def _abstract_eval(*operands: ShapedArray, op: Op) -> list[ShapedArray]:
    results = [jax.ShapeDtypeStruct(*result) for result in op.results(*operands)]
    mesh = mesh_of_types(*operands)
    check_not_symbolic_on(mesh, op.name, *operands)

    def comparable(arrays: Sequence[Shaped]) -> list[Shaped]:
        return [ShapedArray(with_stand_in(x.shape, BLOCK * mesh.size), x.dtype) for x in arrays]

    specs = Planner(op.signature(), comparable(operands), comparable(results), mesh).result_types(
        list(map(spec_of, operands)), op.output.spec if isinstance(op, Gemm) else None
    )
    shardings = [NamedSharding(mesh, as_partition_spec(spec)) for spec in op.result_specs(specs)]
    return [
        operands[0].update(result.shape, result.dtype, weak_type=False, sharding=sharding)
        for result, sharding in zip(results, shardings, strict=True)
    ]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, op: Op
) -> tuple[list[jax.Array], list[int]]:
    results = op.batch(operands, axes)
    return results, [0] * len(results)


@jax.jit(static_argnums=0, inline=True)
def _run(op: Op, *operands: jax.Array) -> Sequence[jax.Array]:
    """`jit` remembers the trace, for every later program that has the op on these shapes."""
    return op.run(*operands)


def _rounded_on_mesh(op: Gemm, dtype: DType, *operands: jax.Array) -> list[jax.Array]:
    """Runs the op with a result in `dtype`, and casts that back.

    So the narrow result is what crosses devices, in the op's sum and in any gather that XLA adds.
    """
    output = dataclasses.replace(op.output, dtype=dtype, dtype_on_mesh=None)
    return [y.astype(op.output.dtype) for y in dataclasses.replace(op, output=output)(*operands)]


def _lower(
    platform: str | None, ctx: LoweringContext, *operands: IrValue, op: Op
) -> Sequence[IrValue]:
    if isinstance(op, Gemm) and op.output.dtype_on_mesh is not None and lowering.spans_devices(ctx):
        rounded = functools.partial(_rounded_on_mesh, op, op.output.dtype_on_mesh)
        return mlir.lower_fun(rounded)(ctx, *operands)
    # An error must be raised now. Shards' shapes, by which "auto" chooses, are known only later.
    op = op.on_platform(platform or lowering.platform_of(ctx))
    if is_for_export(ctx):
        op = op.for_export()
    if not lowering.spans_devices(ctx) or any(0 in aval.shape for aval in ctx.avals_in):
        return lowering.lower_whole(ctx, functools.partial(_run, op), operands)
    check_not_symbolic(op.name, *ctx.avals_in, where=" on a mesh")
    return lowering.lower_sharded(
        ctx,
        operands,
        description=repr(op),
        signature=op.signature(),
        on_shards=lambda plan: functools.partial(op.run_on_shards, plan),
        always_scatter=isinstance(op, Gemm) and op.output.safe_sum,
    )


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = lambda primals, tangents, *, op: op.jvp(primals, tangents)
    batching.primitive_batchers[primitive] = _batch
    for platform in (None, "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    return primitive
