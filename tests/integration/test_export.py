"""`jax.export`: our pytrees are serialized, and a batch can be symbolic."""

import functools
import io
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P, export, lax
from jax.extend.mlir import ir, refine_polymorphic_shapes
from jax.interpreters import mlir
from meshes import make_mesh

import jaxbf16
from jaxbf16 import Recipe, autocast, dequantize, fp8_gemm, matmul, prequantize, quantize

pytestmark = pytest.mark.usefixtures("on_cpu")

F32, BF16, TILE, WIDTH = jnp.float32, jnp.bfloat16, (128, 128), 144
CALLS = "quantize quantize_swiglu split bf16_gemm fp8_gemm fp8_gemm_cuda fp8_gemm_quantizing"
ALLOWED = [export.DisabledSafetyCheck.custom_call(f"jaxbf16_{op}") for op in CALLS.split()]


def exported(fn, *args, platform="cpu"):
    program = export.export(jax.jit(fn), platforms=[platform], disabled_checks=ALLOWED)(*args)
    return export.deserialize(program.serialize())


def symbolic(shape, dtype=F32):
    return jax.ShapeDtypeStruct(export.symbolic_shape(shape), dtype)


def assert_same(found, expected):
    """Two programs may add in different orders."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= 1e-5 * np.linalg.norm(b)


def test_weights_and_health_are_arguments_and_results(rng):
    def fn(x, q, w):
        y, health = jaxbf16.monitor(lambda: matmul(matmul(x, q), w))()
        return quantize(y, (128, 1)), w.mT, health

    x, w = rng.normal(size=(2, WIDTH, WIDTH)).astype(F32)
    args = x, quantize(w, TILE), prequantize(w[:, :8], recipe=Recipe(dgrad="bf16"))
    found = exported(fn, *args).call(*args)
    assert_same(found, jax.jit(fn)(*args))
    assert_same(exported(lambda same: same, found).call(found), found)


def test_the_state_of_master_weights_is_an_argument_and_a_result():
    # Its state is a plain tuple. Optax's own classes are for their user to register.
    descent = optax.GradientTransformation(lambda _: (), lambda g, state, _: (-g / 1024, state))
    optimizer, w = jaxbf16.with_master_weights(descent), jnp.ones(2, BF16)
    args = w, optimizer.init(w), w
    _, state = exported(optimizer.update, *args).call(*args)
    np.testing.assert_array_equal(state.master, 1 - 1 / 1024)


def with_gradients(layer):
    def both_passes(x, w):
        y, pullback = jax.vjp(layer, x, w)
        return layer(x, w), pullback(jnp.sign(y))

    return both_passes


def blocks(x, w):
    quantized = [quantize(x, block) for block in ((1, 128), (128, 1), TILE)]
    return quantized, dequantize(quantized[2])


def gemms(x, w, backend="auto"):
    options = {"out_dtype": F32, "backend": backend}
    y = fp8_gemm(quantize(x), quantize(w, TILE), bias=w[0], accumulate=x, **options)
    return y, fp8_gemm(quantize(x, TILE).mT, quantize(x, (128, 1)).mT, **options)


def gated_mlp(w, x):
    return (jax.nn.silu(x @ w) * (x @ w.T)) @ w


def others(x, w):
    product = jaxbf16.bf16_gemm(x.astype(BF16), w.astype(BF16), out_dtype=F32)
    return jaxbf16.split(product, 1, 2), jaxbf16.global_norm(x), jaxbf16.cast_params({"w": x})


def heads(x, w):
    return jaxbf16.einsum("btk,khd->bthd", x, w.reshape(WIDTH, 2, -1), recipe=Recipe(wgrad="tile"))


def transposed(x, w):
    return jaxbf16.dot_general(x, w, (((1,), (1,)), ((), ())), recipe=Recipe(wgrad="bf16"))


def recurrence(x, w):
    """Its scan has a symbolic length, and `monitor` must rank arrays of symbolic sizes."""

    def model(w, x):
        return lax.scan(lambda h, x: (jnp.tanh(h + x @ w), h), x[0], x + x[:1])[1] + w[0, 0]

    return jaxbf16.monitor(autocast(model, fp8=Recipe()))(w, x + w[None, :2])


CASES = {
    "quantize": (blocks, "b"),
    "fp8_gemm": (gemms, "b"),
    "others": (others, "b"),
    "matmul": (with_gradients(matmul), "b"),
    "einsum": (with_gradients(heads), "2, b"),
    "dot_general": (with_gradients(transposed), "b"),
    "swiglu": (with_gradients(lambda x, w: jaxbf16.swiglu(x, w, w.T, w)), "b, 3"),
    "scan": (recurrence, "b, 2"),
    "autocast": (with_gradients(lambda x, w: autocast(gated_mlp, fp8=Recipe())(w, x)), "b"),
}


def shape_at(tokens, batch):
    return *(batch if size == "b" else int(size) for size in tokens.split(", ")), WIDTH


@pytest.mark.parametrize("name", CASES)
def test_a_symbolic_batch_gives_the_results_of_a_fixed_one(name, rng):
    (fn, tokens), w = CASES[name], rng.normal(size=(WIDTH, WIDTH)).astype(F32)
    program = exported(fn, symbolic(f"{tokens}, {WIDTH}"), w)
    for batch in (1, 130):
        x = rng.normal(size=shape_at(tokens, batch)).astype(F32)
        assert_same(program.call(x, w), jax.jit(fn)(x, w))


def calls_for_cuda(program, *args):
    """Our custom calls' types and layouts, once the program is called on those shapes."""
    module = jax.jit(program.call).trace(*args).lower(lowering_platforms=("cuda",)).compiler_ir()
    module.operation.write_bytecode(stored := io.BytesIO())
    refined = refine_polymorphic_shapes(stored.getvalue(), validate_static_shapes=True)
    with mlir.make_ir_context():
        text = str(ir.Module.parse(refined))
    return {re.sub(r"%[\w#]+", "", call) for call in re.findall(r"@jaxbf16_\w+\(.*", text)}


@pytest.mark.parametrize(
    ("fn", "tokens"),
    [
        (functools.partial(gemms, backend="cuda"), "b"),
        (functools.partial(gemms, backend="cublaslt"), "b"),
        (others, "b"),
        (with_gradients(lambda x, w: matmul(x, w, recipe=Recipe(backend="cuda"))), "2, b"),
    ],
)
def test_a_symbolic_batch_gives_the_custom_calls_of_a_fixed_one(fn, tokens):
    x, w = (jax.ShapeDtypeStruct(s, F32) for s in (shape_at(tokens, 131), (WIDTH, WIDTH)))
    found, expected = (
        calls_for_cuda(exported(fn, own, w, platform="cuda"), x, w)
        for own in (symbolic(f"{tokens}, {WIDTH}"), x)
    )
    assert found == expected != set()


@pytest.mark.parametrize("name", ["swiglu", "autocast"])
def test_auto_takes_our_gemm_for_a_symbolic_batch(name):
    (fn, tokens), w = CASES[name], jax.ShapeDtypeStruct((WIDTH, WIDTH), F32)
    text = exported(fn, symbolic(f"128 * {tokens}, {WIDTH}"), w, platform="cuda").mlir_module()
    assert set(re.findall(r"@(jaxbf16_fp8_gemm\w*)\(", text)) == {"jaxbf16_fp8_gemm_cuda"}


def test_what_cannot_take_a_symbolic_batch_says_so():
    w, sizes = jnp.zeros((2, 128, 128)), jnp.array([1, 1])

    def indices(x):
        return x.astype(jnp.int32)[:, :2]

    cases = [
        ("ragged_dot", lambda x: jaxbf16.ragged_dot(x, w, sizes)),
        ("ragged_dot", lambda x: autocast(lambda w: lax.ragged_dot(x, w, sizes), fp8=Recipe())(w)),
        ("moe", lambda x: jaxbf16.moe(x, w, w, w, indices(x), x[:, :2])),
        ("moe", jax.vmap(lambda x: jaxbf16.moe(x, w, w, w, sizes, x[:2]))),
        ("linear_cross_entropy", lambda x: jaxbf16.linear_cross_entropy(x, w[0], indices(x)[:, 0])),
    ]
    for op, fn in cases:
        with pytest.raises(ValueError, match=rf"{op}: cannot take a symbolic size, got .*\(b, "):
            exported(fn, symbolic("b, 128"))
    with pytest.raises(ValueError, match="Prequantized can be serialized with symbolic leading"):
        exported(prequantize, symbolic("b, 128"))


@pytest.mark.parametrize(
    "op", ["psum", "pmean", "psum_scatter", "all_gather", "split_across", "quantize", "matmul"]
)
def test_a_symbolic_batch_in_shard_map_is_refused(op):
    others = {"quantize": [], "matmul": [np.zeros((128, 8), F32)]}.get(op, ["b"])
    specs = {"in_specs": P(None, "b"), "out_specs": P(None, "b")}
    fn = jax.shard_map(lambda x: getattr(jaxbf16, op)(x, *others), mesh=make_mesh(), **specs)
    with pytest.raises(ValueError, match=f"^{op}: cannot take a symbolic size on a mesh"):
        exported(fn, symbolic("b, 512", BF16))


def test_a_symbolic_batch_that_jit_shards_is_refused():
    fn = jax.jit(quantize, in_shardings=NamedSharding(make_mesh(), P("a")))
    with pytest.raises(ValueError, match=r"^quantize: cannot take a symbolic size on a mesh"):
        export.export(fn)(symbolic("2 * b, 128"))
