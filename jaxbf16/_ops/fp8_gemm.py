"""`fp8_gemm`: the product of two blockwise FP8 arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jaxbf16._ops import cublaslt, cuda_gemm
from jaxbf16._ops.checks import FLOATS, check_array, check_dtype, check_positive_int, product_shape
from jaxbf16._ops.dequantize import decode
from jaxbf16._ops.epilogue import Epilogue
from jaxbf16._ops.op import Output, Product, Result
from jaxbf16._ops.quantized import ROW, TILE, Block, Quantized, check_quantized
from jaxbf16._ops.sharding.plan import Plan, Signature
from jaxbf16._ops.stacking import stacked_product
from jaxbf16._runtime.backends import Backend, check_backend


def fp8_gemm(
    a: Quantized,
    b: Quantized,
    *,
    out_dtype: DTypeLike = jnp.bfloat16,
    bias: ArrayLike | None = None,
    activation: Literal["gelu"] | None = None,
    accumulate: ArrayLike | None = None,
    sm_count: int | None = None,
    backend: Backend = "auto",
) -> jax.Array:
    """Computes `activation(a @ b.mT + bias + accumulate)`. Not differentiable: see `matmul`.

    Sums are float32, promoted every 128 elements, and the result is rounded once.

    Args:
        a: `[..., M, K]`, in `(1, 128)` or `(128, 128)` blocks.
        b: `[..., N, K]`, likewise. Batch axes broadcast against a's.
        out_dtype: bfloat16, float16 or float32.
        bias: `[N]`, in any float dtype. It is not rounded to `out_dtype` first.
        activation: None, or "gelu" for its tanh form.
        accumulate: Has the result's shape and dtype. Its buffer is reused for the result.
        sm_count: How many multiprocessors to use, to leave room for communication. It is a limit
            for "cuda", and a hint to "cublaslt".
        backend: "cuda" for our kernel, "cublaslt", "xla", or "auto" to choose by shape.

    >>> from jaxbf16 import quantize
    >>> fp8_gemm(quantize(jnp.ones((1, 256))), quantize(jnp.ones((2, 256)), (128, 128)))
    Array([[256, 256]], dtype=bfloat16)
    """
    a = check_quantized("fp8_gemm: a", a, [ROW, TILE])
    b = check_quantized("fp8_gemm: b", b, [ROW, TILE])
    shape = product_shape("fp8_gemm", a.shape, b.shape)
    dtype = check_dtype("fp8_gemm: out_dtype", out_dtype, FLOATS)
    if activation not in (None, "gelu"):
        raise ValueError(f"fp8_gemm: activation must be None or 'gelu', got {activation!r}")
    if sm_count is not None:
        sm_count = check_positive_int("fp8_gemm: sm_count", sm_count)
    check_backend("fp8_gemm", backend, Fp8Gemm.native_backends)

    matrices = (a.values, a.scales, b.values, b.scales)
    operands = [lax.broadcast_to_rank(x, len(shape)) for x in matrices]
    if bias is not None:
        bias = _check_addend("bias", bias, shape[-1:])
        operands.append(lax.broadcast_to_rank(bias, len(shape) - 1))
    if accumulate is not None:
        operands.append(_check_addend("accumulate", accumulate, shape))
        check_dtype("fp8_gemm: accumulate, like the result,", operands[-1].dtype, [dtype])
    op = Fp8Gemm(
        backend,
        Output(dtype),
        blocks=(a.block, b.block),
        has_bias=bias is not None,
        accumulates=accumulate is not None,
        gelu=activation == "gelu",
        sm_count=sm_count,
    )
    return op(*operands)[0]


def _check_addend(name: str, addend: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    array = check_array(f"fp8_gemm: {name}", addend)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"fp8_gemm: {name} must have a float dtype, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"fp8_gemm: {name} must have shape {shape}, got {array.shape}")
    return array


@dataclasses.dataclass(frozen=True)
class Fp8Gemm(Product):
    """Takes a's values and scales, b's, and then the bias and the accumulator if it has them."""

    name = "fp8_gemm"
    native_backends = ("cuda", "cublaslt")

    blocks: tuple[Block, Block]
    has_bias: bool = False
    accumulates: bool = False
    gelu: bool = False
    sm_count: int | None = None

    def _unpack(self, *operands: Any) -> tuple[Quantized, Quantized, Epilogue]:
        a = Quantized(operands[0], operands[1], self.blocks[0])
        b = Quantized(operands[2], operands[3], self.blocks[1])
        bias = operands[4] if self.has_bias else None
        accumulate = operands[-1] if self.accumulates else None
        return a, b, Epilogue(self.output.dtype, bias, accumulate, self.gelu)

    def signature(self) -> Signature:
        addends = ["n"] * self.has_bias + ["mn"] * self.accumulates
        tiled = [label for label, block in zip("mn", self.blocks, strict=True) if block == TILE]
        return Signature(
            ["mk", "mk", "nk", "nk", *addends], ["mn"], ["k", *tiled], addends=len(addends)
        )

    def on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        if not plan.reduced:
            return self.local(*operands)
        bare = dataclasses.replace(self, has_bias=False, accumulates=False, gelu=False)
        _, _, epilogue = self._unpack(*operands)
        return [epilogue(self.output.total(plan, bare.local(*operands[:4])[0]))]

    def results(self, *operands: ShapedArray) -> list[Result]:
        a, b, _ = self._unpack(*operands)
        batch = jnp.broadcast_shapes(*(x.shape[: len(a.shape) - 2] for x in operands))
        return [Result((*batch, a.shape[-2], b.shape[-2]), self.output.dtype)]

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        a, b, epilogue = self._unpack(*operands)
        return [epilogue(jnp.matmul(decode(a), decode(b).mT, precision=lax.Precision.HIGHEST))]

    def native(self, *operands: jax.Array) -> list[jax.Array]:
        return [stacked_product(self._stacked, *self._unpack(*operands))]

    def _stacked(self, a: Quantized, b: Quantized, epilogue: Epilogue) -> jax.Array:
        ours_is_chosen = self.backend == "auto" and cuda_gemm.is_faster(a, b, epilogue)
        backend = cuda_gemm if ours_is_chosen or self.backend == "cuda" else cublaslt
        return backend.fp8_gemm(a, b, epilogue, self.sm_count)
