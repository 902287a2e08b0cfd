import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from programs import custom_calls, lowered_for_cuda
from reference import BF16, E4M3, F16, F32, assert_same_bits

from jaxbf16 import split

pytestmark = pytest.mark.optimized


def random_bits(rng, shape, dtype):
    """Includes NaNs with every payload."""
    dtype = np.dtype(dtype)
    high = 2 if dtype == np.bool_ else 256
    return rng.integers(0, high, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8).view(dtype)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, E4M3, BF16, F16, F32, np.complex64])
@given(
    st.sampled_from([(), (1,), (37,), (3, 5), (300,)]),
    st.sampled_from([1, 2, 3, 4, 8, 15, 16, 17, 20, 64, 1001]),
    st.integers(1, 5),
    st.integers(0, 4),
)
def test_equals_the_slice(kernel_backend, dtype, batch, width, nranks, rank):
    x, rank = random_bits(np.random.default_rng(0), (*batch, width * nranks), dtype), rank % nranks
    part = split(x, rank, nranks, backend=kernel_backend)
    assert_same_bits(part, x[..., rank * width : (rank + 1) * width])


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_64_bit(kernel_backend, dtype, rng):
    x = random_bits(rng, (9, 21), dtype)
    with jax.enable_x64():
        assert_same_bits(split(x, jnp.int64(2**32), 3, backend=kernel_backend), x[:, 14:])


@pytest.mark.parametrize(
    ("rank", "clamped"),
    [(np.int32(-1), 0), (np.int8(2), 2), (np.int32(300), 299), (np.uint32(2**32 - 1), 299)],
)
def test_traced_rank_is_clamped(kernel_backend, rank, clamped):
    part = jax.jit(lambda rank: split(jnp.arange(600), rank, 300, backend=kernel_backend))(rank)
    assert part.tolist() == [2 * clamped, 2 * clamped + 1]


@pytest.mark.parametrize("shape", [(0, 8), (4, 0)])
def test_empty(kernel_backend, shape):
    assert split(jnp.zeros(shape), 1, 2, backend=kernel_backend).shape == (shape[0], shape[1] // 2)


@pytest.mark.parametrize("axes", [(0, None), (2, None), (None, 0), (1, 0)])
def test_vmap_and_its_gradient(kernel_backend, axes, rng):
    x = rng.standard_normal((6, 6) if axes[0] is None else (6, 6, 6), F32)
    rank = jnp.int32(1) if axes[1] is None else jnp.array([2, 0, 1, 1, 0, 2])
    dy = rng.integers(-9, 9, (6, 6, 2)).astype(F32)

    def value_and_gradient(fn):
        y, pullback = jax.vjp(lambda x: jax.vmap(fn, axes)(x, rank), x)
        return y, *pullback(dy)

    actual = value_and_gradient(lambda x, rank: split(x, rank, 3, backend=kernel_backend))
    expected = value_and_gradient(lambda x, rank: jax.lax.dynamic_slice_in_dim(x, 2 * rank, 2, 1))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_derivatives_are_those_of_the_slice(kernel_backend, derivative, rng):
    x = rng.standard_normal((2, 6), F32)
    actual = derivative(lambda x: split(x, 1, 3, backend=kernel_backend) ** 2)(x)
    np.testing.assert_array_equal(actual, derivative(lambda x: x[:, 2:4] ** 2)(x))


def test_lowers_to_the_kernel_unless_there_is_one_rank():
    x = jnp.zeros((4, 8))
    assert len(custom_calls(lowered_for_cuda(lambda x: split(x, 1, 2), x), "split")) == 1
    assert split(x, 0, 1) is x


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rank": 2}, ValueError, r"rank must be in \[0, 2\), got 2"),
        ({"rank": np.array(-1)}, ValueError, r"rank must be in \[0, 2\), got -1"),
        ({"rank": 1.0}, TypeError, "rank must be an int or an integer scalar, got 1.0"),
        ({"rank": True}, TypeError, "rank must be an int or an integer scalar, got True"),
        ({"rank": jnp.zeros(2, int)}, ValueError, r"rank must be a scalar, got shape \(2,\)"),
        ({"nranks": 0}, ValueError, "nranks must be at least 1, got 0"),
        ({"nranks": 3}, ValueError, r"nranks must divide .* got 3 for shape \(2, 8\)"),
        ({"nranks": 2.0}, TypeError, "nranks must be a static int, got 2.0"),
        ({"x": np.float32(1)}, ValueError, "x must have rank 1 or more"),
        ({"x": jnp.zeros(8, jnp.int4)}, TypeError, "x must have .* 8 bytes, got int4"),
        ({"x": jax.random.split(jax.random.key(0))}, TypeError, "x must have numbers .* got key"),
        ({"backend": "cublaslt"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"split: {message}"):
        split(**{"x": np.ones((2, 8), F32), "rank": 0, "nranks": 2, **arguments})


@pytest.mark.parametrize(("block", "nranks"), [((1, 128), 3), ((128, 128), 2), ((128, 1), 48)])
def test_a_quantized_array_splits_with_its_scales(kernel_backend, block, nranks, rng):
    x, width = reference.varied(rng, (2, 130, 768)), 768 // nranks
    part = split(reference.quantize(x, block), 1, nranks, backend=kernel_backend)
    reference.assert_same_quantized(part, reference.quantize(x[..., width : 2 * width], block))


def test_cutting_a_block_lists_the_counts_that_fit():
    with pytest.raises(ValueError, match=r"split: 4 parts .* nranks that fit are \[1, 2, 3, 6\]"):
        split(reference.quantize(np.ones((2, 768)), (1, 128)), 0, 4)
