"""`bf16_gemm`: a product of 16-bit arrays, in which the reduction flag decides every sum."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jaxbf16._core.checks import check_array, check_dtype, product_shape
from jaxbf16._core.dtypes import BF16, F32, FLOATS, Shaped
from jaxbf16._ops.op import Gemm, Output, Result, Tangent
from jaxbf16._runtime.backends import Backend, check_backend
from jaxbf16._runtime.compat import CPU_SUMS_IN_BF16
from jaxbf16._sharding.latency import gemm_call
from jaxbf16._sharding.plan import Signature, numbered

WORKSPACE_BYTES = 32 << 20  # What cuBLAS's manual recommends for Hopper. It holds split-K parts.

Labels = tuple[str, ...]
# Takes each operand, and whether its last two axes are swapped.
MatrixGemm = Callable[[jax.Array, bool, jax.Array, bool], jax.Array]


def bf16_gemm(
    a: ArrayLike, b: ArrayLike, *, out_dtype: DTypeLike = jnp.bfloat16, backend: Backend = "auto"
) -> jax.Array:
    """Computes `a @ b.mT` on bfloat16 operands, with every sum in float32.

    That covers cuBLASLt's split of K and sums across devices, unless
    `config.allow_bf16_reduced_precision_reduction` is on. It has derivatives of any order, in
    forward and reverse mode, and those are bf16 products too. The 16-bit products of `autocast`
    have the same derivatives.

    Args:
        a: `[..., M, K]`, in bfloat16.
        b: `[..., N, K]`, in bfloat16. Its batch axes broadcast against a's.
        out_dtype: bfloat16, float16 or float32.
        backend: `"auto"`, `"xla"` or `"cublaslt"`. On `"xla"`, XLA chooses how one device splits K.

    Returns:
        `[..., M, N]`, in `out_dtype`.

    Raises:
        TypeError: If an operand is not in bfloat16, or for another `out_dtype`.
        ValueError: If the shapes do not fit, or for another back end.

    Examples:
        >>> jaxbf16.bf16_gemm(jnp.ones((1, 300), jnp.bfloat16), jnp.ones((2, 300), jnp.bfloat16))
        Array([[300, 300]], dtype=bfloat16)
    """
    a = check_array("bf16_gemm: a", a, [BF16], min_ndim=2)
    b = check_array("bf16_gemm: b", b, [BF16], min_ndim=2)
    *sizes, _, _ = product_shape("bf16_gemm", a.shape, b.shape)
    dtype = check_dtype("bf16_gemm: out_dtype", out_dtype, FLOATS)
    check_backend("bf16_gemm", backend, Bf16Gemm.native_backends)

    def without_broadcast_axes(x: jax.Array) -> tuple[jax.Array, Labels]:
        x = lax.broadcast_to_rank(x, len(sizes) + 2)
        own = [i for i, size in enumerate(sizes) if x.shape[i] == size]
        return x.squeeze([i for i in range(len(sizes)) if i not in own]), numbered("b", own)

    (a, of_a), (b, of_b) = without_broadcast_axes(a), without_broadcast_axes(b)
    labels = (*of_a, "m", "k"), (*of_b, "n", "k"), (*numbered("b", range(len(sizes))), "m", "n")
    return Bf16Gemm(backend, Output(dtype), *labels)(a, b)[0]


@dataclasses.dataclass(frozen=True)
class Bf16Gemm(Gemm):
    """An `einsum` in which each label is on two or all of `a`, `b` and `out`.

    No axis broadcasts, so that a transpose is the same op with its labels changed around, and the
    gradient of an operand that is shared over a batch is one product. On the "xla" back end, the
    operands can be f16.
    """

    name = "bf16_gemm"
    native_backends = ("cublaslt",)

    a: Labels
    b: Labels
    out: Labels

    def signature(self) -> Signature:
        return Signature([self.a, self.b], [self.out])

    @property
    def dimension_numbers(self) -> lax.DotDimensionNumbers:
        """Those of the `lax.dot_general` that has this result, up to the order of its axes."""
        shared = [label for label in self.a if label in self.b]
        groups = (
            [label for label in shared if (label in self.out) == kept] for kept in (False, True)
        )
        contracted, batch = (
            (tuple(map(self.a.index, g)), tuple(map(self.b.index, g))) for g in groups
        )
        return contracted, batch

    def precision(self, *operands: Shaped) -> str:
        return str(operands[0].dtype)

    def _sizes(self, a: Shaped, b: Shaped) -> dict[str, int]:
        return dict(zip(self.a + self.b, a.shape + b.shape, strict=True))

    def results(self, a: Shaped, b: Shaped) -> list[Result]:
        return [Result(tuple(map(self._sizes(a, b).__getitem__, self.out)), self.output.dtype)]

    def _as_matrices(self, gemm: MatrixGemm, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        """Runs `gemm` on `[G, M, K]` and `[G, N, K]`, each maybe with those two axes swapped."""
        free = [label for label in self.out if (label in self.a) != (label in self.b)]
        if free and free[0] in self.b:  # The result's major axis is b's, so b goes first.
            return dataclasses.replace(self, a=self.b, b=self.a)._as_matrices(gemm, b, a)
        sizes = self._sizes(a, b)
        batch = [label for label in self.out if label not in free]
        m, n = ([label for label in free if label in labels] for labels in (self.a, self.b))
        k = [label for label in self.a if label not in self.out]

        def stack(x: jax.Array, labels: Labels, own: list[str]) -> tuple[jax.Array, bool]:
            swapped = bool(labels) and labels[-1] in own
            groups = [batch, k, own] if swapped else [batch, own, k]
            x = x.transpose([labels.index(label) for group in groups for label in group])
            return x.reshape([math.prod(map(sizes.__getitem__, g)) for g in groups]), swapped

        order = batch + m + n
        product = gemm(*stack(a, self.a, m), *stack(b, self.b, n))
        product = product.astype(self.output.dtype).reshape([sizes[label] for label in order])
        return [product.transpose([order.index(label) for label in self.out])]

    def xla(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        def gemm(a: jax.Array, a_swapped: bool, b: jax.Array, b_swapped: bool) -> jax.Array:
            numbers = ((2 - a_swapped,), (2 - b_swapped,)), ((0,), (0,))
            dtype = a.dtype if a.dtype == self.output.dtype else F32
            if dtype == a.dtype and not CPU_SUMS_IN_BF16:
                return lax.dot_general(a, b, numbers)
            # XLA's CPU back end also fails on some bf16 products with a float32 result.
            return lax.platform_dependent(
                cpu=lambda: lax.dot_general(_widened(a), _widened(b), numbers).astype(dtype),
                default=lambda: lax.dot_general(a, b, numbers, preferred_element_type=dtype),
            )

        return self._as_matrices(gemm, a, b)

    def cublaslt(self, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        def gemm(a: jax.Array, a_swapped: bool, b: jax.Array, b_swapped: bool) -> jax.Array:
            shape = len(a), a.shape[1 + a_swapped], b.shape[1 + b_swapped]
            results = [
                jax.ShapeDtypeStruct(shape, BF16 if self.output.dtype == BF16 else F32),
                jax.ShapeDtypeStruct((WORKSPACE_BYTES,), jnp.uint8),
            ]
            return gemm_call("jaxbf16_bf16_gemm", results, 2 * a.size * shape[2])(
                a, b, a_swapped=a_swapped, b_swapped=b_swapped, bf16_sums=self.output.bf16_sums
            )[0]

        return self._as_matrices(gemm, a, b)

    def batch(self, operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
        new = f"mapped{len({*self.a, *self.b})}"
        a, b = (
            labels if axis is None else (*labels[:axis], new, *labels[axis:])
            for labels, axis in zip((self.a, self.b), axes, strict=True)
        )
        return dataclasses.replace(self, a=a, b=b, out=(new, *self.out))(*operands)

    def jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any]
    ) -> tuple[list[jax.Array], list[Tangent]]:
        (a, b), (da, db) = primals, tangents
        pairs = [
            pair for pair in ((da, b), (a, db)) if not any(isinstance(x, ad.Zero) for x in pair)
        ]
        first, *rest = (self(*pair)[0] for pair in pairs)
        return self(a, b), [sum(rest, first)]


def _widened(x: jax.Array) -> jax.Array:
    """Casts to float32, and keeps XLA from skipping the rounding that produced x."""
    return lax.reduce_precision(x.astype(F32), 8, jnp.finfo(x.dtype).nmant)


def _transpose(cotangents: Sequence[Any], a: Any, b: Any, *, op: Bf16Gemm) -> list[Any]:
    if not ad.is_undefined_primal(a):
        return _transpose(cotangents, b, a, op=dataclasses.replace(op, a=op.b, b=op.a))[::-1]
    output = op.output.of_gradient(a.aval)
    cotangent = ad.instantiate_zeros(cotangents[0]).astype(b.dtype)
    return [*Bf16Gemm(op.backend, output, op.out, op.b, op.a)(cotangent, b), None]


ad.primitive_transposes[Bf16Gemm.primitive] = _transpose
