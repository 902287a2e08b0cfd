"""One of the processes of test_processes.py. It prints what it measured, as JSON."""

import argparse
import functools
import json

import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import reference
from jax import P, lax
from jax.sharding import AxisType, NamedSharding
from programs import value_and_pullback
from reference import BF16, assert_close, f64

from jaxbf16 import (
    Recipe,
    all_gather,
    autocast,
    einsum,
    matmul,
    moe,
    prequantize,
    psum,
    ragged_dot,
    split_across,
)


def shard(x, mesh, spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), lambda index: x[index])


def check_shards(array, expected):
    for piece in array.addressable_shards:
        assert_close(np.asarray(piece.data), expected[piece.index])


def check_sharded(fn, mesh, specs, inputs, expected):
    x, w, y = (NamedSharding(mesh, spec) for spec in specs)
    args = [shard(array, mesh, spec) for array, spec in zip(inputs, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(value_and_pullback(fn), out_shardings=(y, x, w)).lower(*args).compile()
        jax.tree.map(check_shards, compiled(*args), expected)
    return compiled.as_text()


def check_pmap(inputs, expected, rank, count):
    def step(x, w, dy):
        y, dx, dw = value_and_pullback(matmul)(x, w, dy)
        return y, dx, split_across(psum(dw, "i"), "i")

    x, w, dy = inputs
    args = np.split(x, count)[rank][None], w[None], np.split(dy, count)[rank][None]
    mapped = jax.pmap(step, "i")
    for result, whole, axis in zip(mapped(*args), expected, (0, 0, 1), strict=True):
        assert_close(np.asarray(result)[0], np.split(whole, count, axis)[rank])
    return mapped.lower(*args).compile().as_text()


def check_experts(mesh, count, rng):
    """Every process has two experts, and one of those gets a third of all the choices."""
    case, everyone = mixtures.random_case(rng, 160, 2 * count, 3), P(mesh.axis_names)
    case.experts[:, 0], case.experts[::7, 1] = 3, -1
    mapped = jax.shard_map(
        functools.partial(moe, axis_name=mesh.axis_names), in_specs=everyone, out_specs=everyone
    )
    expected = mixtures.expected_passes(case)
    for layer in (mapped, moe):
        with jax.set_mesh(mesh):
            both = jax.jit(functools.partial(mixtures.passes, layer), out_shardings=everyone)
            results = both(*(shard(array, mesh, everyone) for array in case))
        pieces = [y.addressable_shards[0] for y in results]
        own = [whole[piece.index] for whole, piece in zip(expected, pieces, strict=True)]
        mixtures.check([piece.data for piece in pieces], own)


def check_cuts_and_folds(mesh, rng):
    """Shards that cut blocks, and fused gates that are sharded along their last axis."""
    x, w, dy = (reference.varied(rng, s, octaves=6) for s in [(512, 448), (448, 768), (512, 768)])
    expected, everyone = reference.linear(x, w, dy, Recipe()), P(mesh.axis_names)
    for specs in ([everyone] * 3, [P(None, "a"), P("a", "b"), P(None, "b")]):
        check_sharded(matmul, mesh, specs, (x, w, dy), expected)

    def as_gates(array):
        return array.reshape(len(array), 2, -1)

    gates, (y, dx, dw) = functools.partial(einsum, "tk,kch->tch"), expected
    inputs, expected = (x, as_gates(w), as_gates(dy)), (as_gates(y), dx, as_gates(dw))
    check_sharded(gates, mesh, [P("a"), P("a", None, "b"), P("a", None, "b")], inputs, expected)
    check_sharded(gates, mesh, [P("a"), P("a", "b"), P("a", "b")], inputs, expected)

    case = mixtures.random_case(rng, 160, 4, 3, 128, 384)
    up, down = P("a", None, "b"), P("a", "b")
    specs = P("a"), up, up, down, P("a"), P("a"), P("a")
    with jax.set_mesh(mesh):
        both = jax.jit(functools.partial(mixtures.passes, moe), out_shardings=P())
        results = both(*(shard(a, mesh, spec) for a, spec in zip(case, specs, strict=True)))
    mixtures.check([y.addressable_data(0) for y in results], mixtures.expected_passes(case))


def check_two_widths(mesh, rng):
    """Two products sum their dx once, though only one is sharded. Small integers are exact."""
    x, w, dy = (rng.integers(-1, 2, s).astype(BF16) for s in [(512, 256), (256, 768), (512, 768)])
    layer = autocast(lambda weights, x: jnp.hstack([x @ own for own in weights]), fp8=Recipe())

    def both(x, w):
        return layer(lax.with_sharding_constraint(jnp.split(w, [512], 1), [P(None, "b"), P()]), x)

    expected = f64(x) @ f64(w), f64(dy) @ f64(w).T, f64(x).T @ f64(dy)
    check_sharded(both, mesh, [P("a"), P(), P("a")], (x, w, dy), expected)


def sum_errors(mesh, count, rng):
    """How often each psum misses the float64 sum rounded once, and its error in norm."""
    x = rng.standard_normal((count, 100_003)).astype(BF16)
    exact, errors = f64(x).sum(axis=0), {}
    for name, add in {"jaxbf16.psum": psum, "lax.psum": lax.psum}.items():
        body = functools.partial(add, axis_name=mesh.axis_names)
        fn = jax.shard_map(body, mesh=mesh, in_specs=P(mesh.axis_names), out_specs=P())
        total = f64(jax.jit(fn)(shard(x, mesh, P(mesh.axis_names))).addressable_data(0))[0]
        missed = np.mean(total != f64(exact.astype(BF16)))
        errors[name] = {
            "missed": missed,
            "error": np.linalg.norm(total - exact) / np.linalg.norm(exact),
        }
    return errors


def join_cluster():
    parser = argparse.ArgumentParser()
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    arguments = parser.parse_args()
    count, rank = arguments.processes, arguments.process_id
    jax.distributed.initialize(
        arguments.coordinator, count, rank, cluster_detection_method="deactivate"
    )
    return count, rank


def main():
    count, rank = join_cluster()
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(s).astype(BF16) for s in [(512, 1024), (1024, 512), (512, 512)]]
    expected = reference.linear(*inputs, Recipe())
    auto, explicit = (
        jax.make_mesh((2, count // 2), ("a", "b"), (t, t))
        for t in (AxisType.Auto, AxisType.Explicit)
    )
    everyone = P(("a", "b"))

    @functools.partial(jax.shard_map, in_specs=everyone, out_specs=everyone)
    def fully_sharded(x, w):
        return matmul(x, all_gather(prequantize(w), ("a", "b"), tiled=True))

    partly_manual = jax.shard_map(
        matmul, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"}
    )
    programs = {"pmap": check_pmap(inputs, expected, rank, count)}
    for name, fn, mesh, specs in [
        ("shard_map", fully_sharded, explicit, [everyone] * 3),
        ("partly manual", partly_manual, auto, [P("a"), P(None, "b"), P("a", "b")]),
        ("automatic", matmul, auto, [P("a"), P("a", "b"), P("a", "b")]),
        ("explicit", matmul, explicit, [P("a", "b"), P("b", "a"), P("a")]),
    ]:
        programs[name] = check_sharded(fn, mesh, specs, inputs, expected)

    sizes, (x, _, dy) = np.int32([128, 0, 128, 200]), inputs
    ragged = x, rng.standard_normal((4, 1024, 512)).astype(BF16), dy
    check_sharded(
        functools.partial(ragged_dot, group_sizes=sizes),
        auto,
        [P("a", "b"), P(None, "b"), P("a")],
        ragged,
        reference.ragged_linear(*ragged, sizes, Recipe()),
    )

    if jax.default_backend() == "gpu":  # On a CPU, simulated devices show the same.
        check_experts(auto, count, rng)
        check_cuts_and_folds(auto, rng)
        check_two_widths(auto, rng)

    gemms = {name: text.count('"jaxbf16_fp8_gemm') for name, text in programs.items()}
    report = {"gemms": gemms, **sum_errors(auto, count, rng)}
    print("report", json.dumps(report))


if __name__ == "__main__":
    main()
