"""An FP8 GEMM that adds its product to one entry of a float32 stack, as a scan's step must.

Around a GEMM that took only the entry, XLA would copy that out of the stack and back.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbf16._core.dtypes import F32, Shaped
from jaxbf16._core.quantized import ROW_MAJOR, Block, Quantized, blocking_code
from jaxbf16._core.symbolic import is_symbolic
from jaxbf16._ops.gemm import sm90
from jaxbf16._ops.gemm.fp8 import Fp8Gemm
from jaxbf16._ops.gemm.problem import K_MULTIPLE, layouts_of, padded
from jaxbf16._ops.op import Gemm, Output, Result
from jaxbf16._runtime.backends import Backend
from jaxbf16._sharding.latency import gemm_call
from jaxbf16._sharding.plan import Signature

N_MULTIPLE = 4  # TMA needs rows of float32 to be aligned to 16 bytes.


def add_to_entry(stack: jax.Array, index: jax.Array, term: jax.Array) -> jax.Array:
    """Adds `term[..., M, N]` to an entry of `stack[..., S, M, N]`, in place and in one pass."""
    term, at = term[..., None, :, :].astype(F32), index.reshape(())
    stack = jnp.broadcast_to(stack, jnp.broadcast_shapes(stack.shape, term.shape))
    entry = lax.dynamic_slice_in_dim(stack, at, 1, -3)
    return lax.dynamic_update_slice_in_dim(stack, entry + term, at, -3)


def add_product(
    backend: Backend, stack: jax.Array, index: jax.Array, a: Quantized, b: Quantized
) -> jax.Array:
    """On one device, adds `a[..., M, K] @ b[..., N, K].mT` to an entry of `stack[..., S, M, N]`."""
    leaves, blocks = jax.tree.leaves((a, b)), (a.block, b.block)
    if stack.shape[-3] == 1:
        [total] = Fp8Gemm(backend, Output(F32), blocks, accumulates=True)(
            *leaves, stack[..., 0, :, :]
        )
        return total[..., None, :, :]
    broadcasts = any(x.shape[:-2] != stack.shape[:-3] for x in leaves)
    is_aligned = not is_symbolic(*stack.shape) and stack.shape[-1] % N_MULTIPLE == 0
    if backend == "cublaslt" or broadcasts or not is_aligned:
        return add_to_entry(stack, index, *Fp8Gemm(backend, Output(F32), blocks)(*leaves))
    return IntoStack(backend, Output(F32), blocks)(*leaves, stack, index)[0]


@dataclasses.dataclass(frozen=True)
class IntoStack(Gemm):
    """Takes the leaves of a and b, then the stack and one index. Nothing broadcasts."""

    name = "into_stack"
    native_backends = ("cuda",)
    gives_activation = False

    blocks: tuple[Block, Block]

    def signature(self) -> Signature:
        return Signature(["mk", "mk", "nk", "nk", [None, *"mn"], ""], [[None, *"mn"]])

    def results(self, *operands: Shaped) -> list[Result]:
        return [Result(operands[4].shape, F32)]

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        *leaves, stack, index = operands
        return [add_to_entry(stack, index, *Fp8Gemm("xla", self.output, self.blocks)(*leaves))]

    def cuda(self, *operands: jax.Array) -> list[jax.Array]:
        *leaves, stack, index = operands
        flat = [x.reshape(-1, *x.shape[-2:]) for x in (*leaves, stack)]
        pairs = map(Quantized, flat[0:4:2], flat[1:4:2], self.blocks)
        a, b = (padded(q, 1, K_MULTIPLE) for q in pairs)
        sm90.check_sizes("fp8_gemm", a.shape, b.shape)
        call = gemm_call(
            "jaxbf16_fp8_gemm_into_stack",
            jax.ShapeDtypeStruct(flat[-1].shape, F32),
            2 * a.values.size * b.shape[1],
            input_layouts=[*layouts_of(a, b), ROW_MAJOR, (0,)],
            input_output_aliases={4: 0},
        )
        total = call(
            *jax.tree.leaves((a, b)),
            flat[-1],
            index.reshape(1),
            a_blocking=blocking_code(a.block),
            b_blocking=blocking_code(b.block),
            depth=np.int32(stack.shape[-3]),
        )
        return [total.reshape(stack.shape)]
