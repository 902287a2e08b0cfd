"""`fp8_gemm`, and the one dispatch that takes every dense FP8 GEMM to its back end."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxbf16._core.checks import check_array, check_dtype, check_positive_int, product_shape
from jaxbf16._core.dtypes import E4M3, FLOATS, NARROW, Shaped
from jaxbf16._core.quantized import BLOCK, ROW, TILE, Block, Quantized, check_quantized
from jaxbf16._core.symbolic import is_symbolic
from jaxbf16._ops.dequantize import decode
from jaxbf16._ops.gemm import cublaslt, sm90
from jaxbf16._ops.gemm.invariant import invariant_product
from jaxbf16._ops.gemm.problem import Epilogue, Problem, stack
from jaxbf16._ops.measure import stored_factor
from jaxbf16._ops.op import Factor, Gemm, Op, Output, Result
from jaxbf16._runtime.backends import Backend, check_backend, multiprocessor_count
from jaxbf16._sharding.plan import Plan, Signature

FEW_ROWS = 128  # Up to here, a product costs about as much as reading b.
WIDE_TILE_WAVES = 4  # From here our kernel takes the tile that has the epilogue functors.
LONG_K = 4096  # From here, adding to the result costs little beside the product.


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
    """Computes `activation(a @ b.mT + bias + accumulate)` on operands that are already in FP8.

    Each run of 128 products is scaled and added to a float32 sum. The bias, the accumulator and
    the activation are applied in float32, and the result is rounded once. It is not
    differentiable: use `matmul` for training.

    That precision holds while the product of two blocks' scales is a normal float32. Under 2^-126
    their contribution loses bits and then vanishes, and from 2^128 it is inf or NaN. With both
    operands in `(1, 128)` blocks, a scale under 2^-123 that is not a power of two can lose up to
    0.1%. Adding to a float32 `accumulate` may flush subnormals to zero.

    Args:
        a: `[..., M, K]`, in `(1, 128)` or `(128, 128)` blocks.
        b: `[..., N, K]`, in either of those blocks. Its batch axes broadcast against a's.
        out_dtype: bfloat16, float16 or float32.
        bias: `[N]`, in any float dtype. It is not rounded to `out_dtype` first.
        activation: None, or `"gelu"` for its tanh form.
        accumulate: Has the result's shape and dtype. Its buffer is reused for the result.
        sm_count: How many multiprocessors to use, to leave room for communication. It is a limit
            for `"cuda"`, and a hint to `"cublaslt"`.
        backend: `"cuda"` for our kernel, `"cublaslt"`, `"xla"`, or `"auto"` to choose by shape.

    Returns:
        `[..., M, N]`, in `out_dtype`.

    Raises:
        TypeError: If a or b is not a `Quantized`, or for another dtype.
        ValueError: If the shapes do not fit, or for another block, activation or back end.

    Examples:
        >>> a = jaxbf16.quantize(jnp.ones((1, 256)))
        >>> b = jaxbf16.quantize(jnp.ones((2, 256)), (128, 128))
        >>> jaxbf16.fp8_gemm(a, b)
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


class BlockwiseGemm(Gemm):
    """An op that is one `Problem` on each device. Subclasses differ in how they are sharded."""

    native_backends = ("cuda", "cublaslt")

    @abc.abstractmethod
    def problem(self, *operands: jax.Array) -> Problem:
        """What one device's operands ask for."""

    def xla(self, *operands: jax.Array) -> list[jax.Array]:
        problem = self.problem(*operands)
        if problem.batch_invariant:
            return [invariant_product(problem.a, problem.b, problem.epilogue.dtype)]
        a, b = decode(problem.a), decode(problem.b)
        return [problem.epilogue(jnp.matmul(a, b.mT, precision=lax.Precision.HIGHEST))]

    def cuda(self, *operands: jax.Array) -> list[jax.Array]:
        stacked, unstack = stack(self.problem(*operands))
        return [unstack(sm90.gemm(stacked))]

    def cublaslt(self, *operands: jax.Array) -> list[jax.Array]:
        stacked, unstack = stack(self.problem(*operands))
        return [unstack(cublaslt.gemm(stacked))]

    def fastest(self, *operands: Shaped) -> Backend:
        stacked = jax.eval_shape(lambda *arrays: stack(self.problem(*arrays))[0], *operands)
        return "cuda" if _ours_is_faster(stacked) else "cublaslt"


def _ours_is_faster(stacked: Problem) -> bool:
    """Whether our kernel beats cuBLASLt. docs/internals/gemm.md sets out this rule of "auto"."""
    a, b, epilogue = stacked.a, stacked.b, stacked.epilogue
    if is_symbolic(*a.shape, *b.shape) or not cublaslt.takes_as_it_is(stacked):
        return True
    m, n = a.shape[1], b.shape[1]
    if min(m, n) <= FEW_ROWS and TILE in (a.block, b.block):
        return True
    sms = min(multiprocessor_count(), stacked.sm_count or math.inf)
    waves = math.ceil(m / BLOCK) * math.ceil(n / BLOCK) / sms
    if a.block == b.block == ROW:
        adds_well = epilogue.accumulate is None or a.shape[2] >= LONG_K
        return waves > 1 and adds_well and epilogue.bias is None and not epilogue.gelu
    if epilogue.accumulate is not None:
        return False
    if epilogue.bias is not None or epilogue.gelu:
        in_e4m3 = a.values.dtype == b.values.dtype == E4M3
        has_functor = in_e4m3 and b.block == TILE and epilogue.dtype in NARROW
        return waves <= 0.5 or (has_functor and waves >= WIDE_TILE_WAVES)
    # Where its 128x128 tiles nearly fill one wave or two, cuBLASLt starts and ends sooner.
    return not (0.5 < waves <= 1 or 1.5 < waves <= 2)


@dataclasses.dataclass(frozen=True)
class Fp8Gemm(BlockwiseGemm):
    """Takes a's values and scales, b's, and then the bias and the accumulator if it has them."""

    name = "fp8_gemm"

    blocks: tuple[Block, Block]
    has_bias: bool = False
    accumulates: bool = False
    gelu: bool = False
    sm_count: int | None = None

    @property
    def gives_activation(self) -> bool:
        return TILE in self.blocks and not self.accumulates

    def signature(self) -> Signature:
        addends = ["n"] * self.has_bias + ["mn"] * self.accumulates
        tiled = [label for label, block in zip("mn", self.blocks, strict=True) if block == TILE]
        operands, blocked = ["mk", "mk", "nk", "nk", *addends], ["k", *tiled]
        return Signature(operands, ["mn"], blocked, addends=len(addends), may_cut=blocked)

    def results(self, *operands: Shaped) -> list[Result]:
        a, _, b, *_ = operands
        batch = jnp.broadcast_shapes(*(x.shape[: a.ndim - 2] for x in operands))
        return [Result((*batch, a.shape[-2], b.shape[-2]), self.output.dtype)]

    def factors(self, *operands: jax.Array) -> list[Factor]:
        problem = self.problem(*operands)
        return [
            stored_factor("a", 1, self.backend, lambda: problem.a),
            stored_factor("b", 3, self.backend, lambda: problem.b),
        ]

    def problem(self, *operands: jax.Array) -> Problem:
        a = Quantized(operands[0], operands[1], self.blocks[0])
        b = Quantized(operands[2], operands[3], self.blocks[1])
        bias = operands[4] if self.has_bias else None
        accumulate = operands[-1] if self.accumulates else None
        epilogue = Epilogue(self.output.dtype, bias, accumulate, self.gelu)
        return Problem(a, b, epilogue, self.sm_count)

    def run_on_shards(self, plan: Plan, *operands: jax.Array) -> Sequence[jax.Array]:
        if not plan.reduced:
            return super().run_on_shards(plan, *operands)
        # The epilogue must wait for the sum across devices.
        bare = dataclasses.replace(self, has_bias=False, accumulates=False, gelu=False)
        [part] = Op.run_on_shards(bare, plan, *operands[:4])
        return [self.problem(*operands).epilogue(self.output.total(plan, part))]
