"""Tells XLA's scheduler how long a GEMM takes, so that it starts collectives beside it.

XLA takes a custom call that it does not know to last 10 microseconds. It then spends many GEMMs on
hiding one gather, and has none left for the others.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir, xla

from jaxbf16._runtime.compat import IrValue, LoweringContext, Traced, is_in_partitioner

# About an H100's best, by the bytes of an element. Too short a time only starts a gather earlier.
FLOPS_IN_A_NANOSECOND = {1: 1_400_000, 2: 800_000}


def gemm_call(target: str, results: Any, flops: int, **options: Any) -> Callable[..., Any]:
    """`jax.ffi.ffi_call`, for a GEMM whose first operand is one of its factors."""

    def call(*operands: jax.Array, **attributes: Any) -> Any:
        kernel = functools.partial(jax.ffi.ffi_call(target, results, **options), **attributes)
        return lasting(flops // FLOPS_IN_A_NANOSECOND[operands[0].itemsize], kernel, *operands)

    return call


def lasting(nanoseconds: int, kernel: Callable[..., Any], *operands: jax.Array) -> Any:
    """Calls `kernel`, which must be a single operation, for XLA would charge the time to each."""
    traced, results = jax.make_jaxpr(kernel, return_shape=True)(*operands)
    arrays = _lasting.bind(*operands, kernel=traced, nanoseconds=nanoseconds)
    return jax.tree.unflatten(jax.tree.structure(results), arrays)


def _lower(
    ctx: LoweringContext, *operands: IrValue, kernel: Traced, nanoseconds: int
) -> Sequence[IrValue]:
    plain = jaxpr_as_fun(kernel)

    def annotated(*operands: jax.Array) -> Sequence[jax.Array]:
        with set_xla_metadata(latency_metadata=nanoseconds):
            return plain(*operands)

    # The partitioner drops the attributes of all that it inlines, so the kernel is wrapped in a
    # call that it may not inline. It drops that mark too, and so a later pass inlines the call.
    def shielded(*operands: jax.Array) -> Sequence[jax.Array]:
        return set_xla_metadata(jax.jit(annotated)(*operands), inlineable="false")

    if is_in_partitioner(ctx):
        return mlir.lower_fun(shielded)(ctx, *operands)
    context = ctx.module_context.axis_context
    has_peers = isinstance(context, mlir.SPMDAxisContext) and context.mesh.size > 1
    # Under shard_map, XLA would charge the time again for each of several results.
    has_one_result = len(ctx.avals_out) == 1
    return mlir.lower_fun(annotated if has_peers and has_one_result else plain)(ctx, *operands)


_lasting = Primitive("jaxbf16_lasting")
_lasting.multiple_results = True
_lasting.def_impl(functools.partial(xla.apply_primitive, _lasting))
_lasting.def_abstract_eval(lambda *operands, kernel, nanoseconds: kernel.out_avals)
mlir.register_lowering(_lasting, _lower)
