import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from meshes import AB, GATHER, SCATTER, SUM, make_mesh, run_sharded, summary
from reference import BF16, F16, F32, assert_same_bits, f64

import jaxbf16
from jaxbf16 import all_gather, config, pmean, psum, psum_scatter, quantize

pytestmark = pytest.mark.usefixtures("on_cpu")
FLAG = "allow_bf16_reduced_precision_reduction"


def parts(rng, shape, dtype=BF16):
    """Sums of eight of these are exact in float32, and not in 16 bits."""
    return (rng.integers(-255, 256, shape) * np.exp2(rng.integers(-4, 4, shape))).astype(dtype)


def on_each(fn, axes=AB, check_vma=True, out=None):
    def body(*args):
        return jax.tree.map(lambda y: y[None], fn(*jax.tree.map(lambda x: x[0], args)))

    return jax.shard_map(
        body, in_specs=P(axes), out_specs=P(axes) if out is None else out, check_vma=check_vma
    )


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("shape", [(), (0,), (1,), (1001,), (3, 16), (5, 7)])
def test_sums_and_means_round_once(shape, dtype, rng):
    x = parts(rng, (8, *shape), dtype)
    fn = on_each(lambda x: (psum(x, AB), pmean(x, AB)), out=P())
    (total, mean), collectives = run_sharded(fn, [x], [P(AB)], P())
    assert_same_bits(total[0], f64(x).sum(0).astype(dtype))
    assert_same_bits(mean[0], f64(x).mean(0).astype(dtype))
    assert set(summary(collectives)) <= set(SUM)


def test_256_and_seven_ones():
    x = np.array([256, 1, 1, 1, 1, 1, 1, 1], BF16)
    total, _ = run_sharded(on_each(lambda x: psum(x, AB), out=P()), [x], [P(AB)], P())
    assert total.tolist() == [264]


def test_a_mean_does_not_overflow_on_its_way():
    x = np.full(8, 60000, F16)
    mean, _ = run_sharded(on_each(lambda x: pmean(x, AB), out=P()), [x], [P(AB)], P())
    assert mean.tolist() == [60000]


@pytest.mark.optimized
def test_pytrees_of_any_dtype(rng):
    tree = {"a": parts(rng, (8, 3)), "b": [parts(rng, (8, 2), F32), np.arange(8, dtype=np.int32)]}
    fn = on_each(lambda tree: (psum(tree, AB), jnp.asarray(psum(1, AB))), out=P())
    (total, count), _ = run_sharded(fn, [tree], [P(AB)], P())
    jax.tree.map(lambda y, x: assert_same_bits(y[0], f64(x).sum(0).astype(x.dtype)), total, tree)
    assert count == 8


CALLS = {
    "psum": ({}, SUM),
    "pmean": ({}, SUM),
    "psum_scatter": ({"scatter_dimension": 1, "tiled": True}, [SCATTER]),
    "psum_scatter untiled": ({}, [SCATTER]),
    "all_gather": ({"axis": 1, "tiled": True}, [GATHER]),
    "all_gather untiled": ({"axis": 1}, [GATHER]),
    "all_gather invarying": ({"to": "invarying"}, [GATHER]),
}


@pytest.mark.optimized
@pytest.mark.parametrize(("axes", "check_vma"), [("b", True), (AB[::-1], True), (AB, False)])
@pytest.mark.parametrize("call", CALLS)
def test_values_and_derivatives_equal_lax_in_float32(call, axes, check_vma, rng):
    name, (options, forward) = call.split()[0], CALLS[call]
    count = 4 if axes == "b" else 8
    x = parts(rng, (count, count, 16))
    ours = functools.partial(getattr(jaxbf16, name), axis_name=axes, **options)
    theirs = functools.partial(getattr(lax, name), axis_name=axes, **options)

    def derivatives(fn, x):
        y, tangent = jax.jvp(fn, [x], [-x])
        return y, tangent, *jax.vjp(fn, x)[1](jnp.flip(lax.reduce_precision(y, 8, 7), -1))

    def run(fn):
        return run_sharded(on_each(fn, axes, check_vma), [x], [P(axes)], P(axes))

    results, collectives = run(functools.partial(derivatives, ours))
    expected, _ = run(lambda x: derivatives(theirs, x.astype(F32)))
    jax.tree.map(lambda y, exact: assert_same_bits(y, exact.astype(BF16)), results, expected)
    assert set(forward) <= set(summary(collectives)) <= set(SUM)


@pytest.mark.optimized
@pytest.mark.parametrize("call", CALLS)
def test_under_an_unnamed_vmap(call, rng):
    name, x = call.split()[0], parts(rng, (8, 8, 3, 16))

    ours, theirs = (
        functools.partial(getattr(m, name), axis_name=AB, **CALLS[call][0]) for m in (jaxbf16, lax)
    )

    def both(x):
        one_by_one = [theirs(x[:, i].astype(F32)).astype(BF16) for i in range(3)]
        return jax.vmap(ours, 1)(x), jnp.stack(one_by_one)

    assert_same_bits(*run_sharded(on_each(both), [x], [P(AB)], P(AB))[0])


def test_nothing_to_gather_or_scatter():
    fn = on_each(lambda x: (all_gather(x, AB, tiled=True), psum_scatter(x, AB, tiled=True)))
    results, _ = run_sharded(fn, [np.zeros((8, 0, 3), BF16)], [P(AB)], P())
    assert [y.shape for y in results] == [(8, 0, 3)] * 2


@pytest.mark.optimized
def test_over_a_named_vmap(rng):
    x = parts(rng, (8, 8))
    total, pieces = jax.vmap(lambda x: (psum(x, "i"), psum_scatter(x, "i")), axis_name="i")(x)
    assert_same_bits(total[0], f64(x).sum(0).astype(BF16))
    assert_same_bits(pieces, total[0])


@pytest.mark.parametrize(("dtype", "expected"), [(BF16, [("all-reduce", 2)]), (F16, SUM)])
def test_the_flag_allows_bf16_sums_only(dtype, expected):
    with config(**{FLAG: True}):
        fn = on_each(lambda x: psum(x, AB), out=P())
        assert summary(run_sharded(fn, [np.ones((8, 8), dtype)], [P(AB)], P())[1]) == expected


def test_assignment_is_for_the_process_and_with_is_for_the_thread(monkeypatch):
    def in_another_thread():
        seen = []
        thread = threading.Thread(target=lambda: seen.append(getattr(config, FLAG)))
        thread.start()
        thread.join()
        return seen[0]

    read = jax.jit(lambda: getattr(config, FLAG))
    assert not read()
    with config(**{FLAG: True}):
        assert (read(), in_another_thread()) == (True, False)
    monkeypatch.setattr(config, FLAG, True)
    assert (read(), in_another_thread()) == (True, True)


@pytest.mark.parametrize("value", [1, "true", None])
def test_a_flag_is_a_bool(value):
    with pytest.raises(TypeError, match=f"{FLAG} must be a bool, got {value!r}"):
        setattr(config, FLAG, value)
    with pytest.raises(TypeError, match="must be a bool"):
        config(**{FLAG: value})


def test_unknown_settings():
    for use in (
        lambda: config.fast,
        lambda: setattr(config, "fast", True),
        lambda: config(fast=True),
    ):
        with pytest.raises(AttributeError, match=f"no setting 'fast'; it has {FLAG}"):
            use()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: psum(x, "c"), ValueError, "psum: axis_name must name axes .* got .'c',."),
        (lambda x: psum(quantize(x), "b"), TypeError, "psum: x must hold arrays"),
        (lambda x: psum_scatter(x, "b"), ValueError, r"must equal the 4 devices .* \(6, 192\)"),
        (lambda x: psum_scatter(x, "b", tiled=True), ValueError, "must be a multiple of the 4"),
        (lambda x: psum_scatter(x, "b", scatter_dimension=2), ValueError, r"in \[-2, 2\), got 2"),
        (lambda x: all_gather(x, "b", to="reduced"), ValueError, "to must be 'varying' or"),
        (lambda x: all_gather(quantize(x), "b", axis=1), ValueError, "before the last two"),
        (lambda x: all_gather(quantize(x), "b", axis=1, tiled=True), ValueError, "multiple of 128"),
        (lambda x: all_gather(jaxbf16.prequantize(x), "b", tiled=True), ValueError, "of 128"),
        (lambda x: jaxbf16.split_across(x.T, "b"), ValueError, "split_across: nranks must divide"),
        (lambda x: jaxbf16.split_across(quantize(x), "a"), ValueError, r"that fit are \[1\]"),
    ],
)
def test_bad_input(call, error, message):
    fn = jax.shard_map(call, mesh=make_mesh(), in_specs=P(), out_specs=P())
    with pytest.raises(error, match=message):
        jax.eval_shape(fn, jnp.ones((6, 192), BF16))
