import functools

import jax
import numpy as np
import pytest
import reference
from flax import linen
from frameworks import needs_nnx, nnx
from programs import value_and_pullback
from reference import BF16, F32, ROW, TILE, assert_close, decode, varied

from jaxbf16 import Recipe, dot_general, einsum


def small_integers(rng, shape):
    """Exact in FP8, so that a result must equal the unquantized one."""
    return rng.integers(-2, 3, shape).astype(F32)


def check_against(exact, fn, rng, x_shape, w_shape):
    x, w = small_integers(rng, x_shape), small_integers(rng, w_shape)
    dy = small_integers(rng, jax.eval_shape(exact, x, w).shape)
    actual, expected = (jax.jit(value_and_pullback(f))(x, w, dy) for f in (fn, exact))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dimension_numbers"),
    [
        ((5, 130), (7, 130), (((1,), (1,)), ((), ()))),
        ((130, 5), (130, 7), (((0,), (0,)), ((), ()))),
        ((2, 5, 3, 50), (3, 50, 7), (((2, 3), (0, 1)), ((), ()))),
        ((3, 5, 50), (4, 50, 2, 3), (((2, 0), (1, 3)), ((), ()))),
        ((5, 2, 130), (130, 7, 2), (((2,), (0,)), ((1,), (2,)))),
        ((2, 3, 130), (3, 2, 130), (((2,), (2,)), ((0, 1), (1, 0)))),
        ((5,), (7,), (((), ()), ((), ()))),
        ((130,), (130,), (((0,), (0,)), ((), ()))),
    ],
)
def test_dot_general_equals_lax(gemm_backend, x_shape, w_shape, dimension_numbers, rng):
    exact = functools.partial(jax.lax.dot_general, dimension_numbers=dimension_numbers)
    recipe = Recipe(backend=gemm_backend)
    fn = functools.partial(dot_general, dimension_numbers=dimension_numbers, recipe=recipe)
    check_against(exact, fn, rng, x_shape, w_shape)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("subscripts", "x_shape", "w_shape"),
    [
        ("bsd,dhk->bhsk", (2, 5, 130), (130, 3, 4)),
        ("bshk, hkd -> bsd", (2, 5, 3, 50), (3, 50, 7)),
        ("...d,fd->...f", (2, 5, 130), (7, 130)),
        ("etd,edf->tef", (2, 5, 130), (2, 130, 7)),
        ("zj,ja", (5, 130), (130, 7)),
        ("...td,...df->...tf", (2, 1, 5, 30), (3, 30, 7)),
        ("...td,...df->...tf", (2, 5, 30), (1, 30, 7)),
        ("ttd,dfg->tf", (3, 3, 30), (30, 4, 2)),
    ],
)
def test_einsum_equals_jnp(gemm_backend, subscripts, x_shape, w_shape, rng):
    fn = functools.partial(einsum, subscripts, recipe=Recipe(backend=gemm_backend))
    check_against(functools.partial(jax.numpy.einsum, subscripts), fn, rng, x_shape, w_shape)


@pytest.mark.parametrize("stored", ["hkd", "dhk"])
def test_axes_are_flattened_before_blocking(gemm_backend, stored, rng):
    recipe = Recipe(backend=gemm_backend)
    x, w, dy = (
        varied(rng, (140, 192), F32),
        varied(rng, (192, 72), F32),
        varied(rng, (140, 72), F32),
    )

    def store(w):
        return np.einsum(f"hkd->{stored}", w.reshape(3, 64, 72))

    fn = functools.partial(einsum, f"bshk,{stored}->bsd", recipe=recipe)
    y, dx, dw = value_and_pullback(fn)(x.reshape(2, 70, 3, 64), store(w), dy.reshape(2, 70, 72))
    expected = reference.linear(x, w, dy, recipe)
    assert_close(y.reshape(dy.shape), expected[0])
    assert_close(dx.reshape(x.shape), expected[1])
    assert_close(dw, store(expected[2]))


def test_batch_of_quantized_weights(gemm_backend, rng):
    x, w = varied(rng, (20, 3, 200)), reference.random_quantized(rng, (3, 130, 200), TILE)
    y = einsum(
        "tek,enk->ten", x, w, preferred_element_type=F32, recipe=Recipe(backend=gemm_backend)
    )
    assert y.dtype == F32
    assert_close(y, np.einsum("tek,enk->ten", decode(reference.quantize(x, ROW)), decode(w)))


def test_gradients_have_their_operands_dtypes(rng):
    both = value_and_pullback(functools.partial(einsum, "tk,kn->tn", preferred_element_type=F32))
    results = both(
        varied(rng, (4, 8), BF16), varied(rng, (8, 2), np.float16), varied(rng, (4, 2), F32)
    )
    assert [result.dtype for result in results] == [F32, BF16, np.float16]


@needs_nnx
@pytest.mark.parametrize(
    "make",
    [
        lambda rngs: nnx.Linear(192, 72, use_bias=False, dot_general=dot_general, rngs=rngs),
        lambda rngs: nnx.LinearGeneral(
            192, (8, 9), use_bias=False, dot_general=dot_general, rngs=rngs
        ),
        lambda rngs: nnx.Einsum("tk,kn->tn", (192, 72), einsum_op=einsum, rngs=rngs),
    ],
)
def test_nnx_hooks(make, rng):
    module, x = make(nnx.Rngs(0)), rng.standard_normal((20, 192), F32)
    w = module.kernel[...].reshape(192, 72)
    _, _, dw = reference.linear(x, w, np.ones((20, 72)), Recipe())
    gradients = nnx.grad(lambda module: module(x).sum())(module)
    assert_close(gradients.kernel[...].reshape(w.shape), dw)


def test_linen_hook(rng):
    module, x = linen.Dense(72, dot_general=dot_general), rng.standard_normal((20, 192), F32)
    y, variables = module.init_with_output(jax.random.key(0), x)
    assert_close(y, reference.linear(x, variables["params"]["kernel"], y, Recipe())[0])


X, W = np.ones((4, 8), F32), np.ones((8, 2), F32)
STACKED = reference.quantize(np.ones((3, 8, 2)), TILE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dot_general(X, W, (1, 0)), TypeError, "dot_general: dimension_numbers must be"),
        (lambda: dot_general(X, W, (((2,), (0,)), ((), ()))), ValueError, "distinct and in range"),
        (lambda: dot_general(X, W, (((1,), (0,)), ((1,), (0,)))), ValueError, "must be distinct"),
        (lambda: dot_general(X, W, (((0,), (0,)), ((), ()))), ValueError, "contracted axes must"),
        (lambda: dot_general(X, W, (((1,), (0,)), ((0,), (1,)))), ValueError, "batch axes must"),
        (lambda: dot_general(X, STACKED, (((1,), (1,)), ((), ()))), ValueError, "only batch axes"),
        (lambda: einsum("tk,kn", X, W, preferred_element_type=int), TypeError, "preferred_elem"),
        (lambda: einsum("tk,nk->tn", X, W), ValueError, r"axis 'k' has sizes \[2, 8\]"),
        (lambda: einsum("tk,kn->tz", X, W), ValueError, "einsum: 'tk,kn->tz' does not fit"),
        (lambda: einsum("tk->t", X, W), ValueError, "einsum: 'tk->t' does not fit"),
        (lambda: einsum("btk,kn->tn", X, W), ValueError, "each axis needs one label"),
        (lambda: einsum("tk,ekn->tn", X, STACKED), ValueError, "quantized weight cannot be summed"),
        (lambda: einsum(X, X, W), TypeError, "einsum: subscripts must be a string"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
