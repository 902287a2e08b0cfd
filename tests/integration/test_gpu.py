"""What only a GPU shows: compiled programs, CUDA graphs, threads, huge arrays, handler checks."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import pytest
import reference
from programs import compiled_opcodes, value_and_pullback
from reference import BF16, COLUMN, E4M3, F32, ROW, TILE, assert_close, decode, random_quantized

from jaxbf16 import Quantized, Recipe, capabilities, einsum, fp8_gemm, matmul, moe, quantize, split

pytestmark = pytest.mark.gpu

PLUMBING = {"parameter", "bitcast", "tuple", "get-tuple-element", "call"}
Array = jax.ShapeDtypeStruct


def work(fn, *args):
    return [opcode for opcode in compiled_opcodes(fn, *args) if opcode not in PLUMBING]


def top_level_thunks(dump):
    [thunks] = dump.glob("*thunk_sequence_after_thunk_passes.txt")
    return re.findall(r"^\d+: (\w+)", thunks.read_text(), re.MULTILINE)


def test_capabilities():
    assert vars(capabilities()) == {"bf16": True, "fp8_gemm": True, "why": ""}


@pytest.mark.parametrize("wgrad", ["vector", "tile"])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("tk,kn->tn", [(1024, 512), (512, 2048), (1024, 2048)]),
        ("bsk,kn->bsn", [(2, 384, 640), (640, 896), (2, 384, 896)]),
        ("bshk,nhk->bsn", [(2, 256, 4, 128), (1024, 4, 128), (2, 256, 1024)]),
    ],
)
def test_aligned_training_is_custom_calls_alone(wgrad, subscripts, shapes):
    both = value_and_pullback(functools.partial(einsum, subscripts, recipe=Recipe(wgrad=wgrad)))
    assert work(both, *(Array(shape, BF16) for shape in shapes)) == ["custom-call"] * 6


@pytest.mark.parametrize(
    ("tokens", "calls"), [((1, 1), 1), ((3, 5), 1), ((2, 64), 1), ((2, 65), 2)]
)
def test_a_stored_weight_is_not_copied(tokens, calls):
    x, w = Array((*tokens, 640), BF16), Quantized(Array((896, 640), E4M3), Array((7, 5), F32), TILE)
    assert work(lambda x, w: matmul(x, w.mT), x, w) == ["custom-call"] * calls


def test_stored_weights_are_not_transposed_under_scan():
    w = Quantized(Array((3, 512, 512), E4M3), Array((3, 4, 4), F32), TILE)

    def stack(x, w):
        return jax.lax.scan(lambda x, w: (matmul(x, w.mT), None), x, w)[0]

    assert not {"transpose", "pad"} & set(work(stack, Array((64, 512), BF16), w))


def test_transposed_operands_come_straight_from_the_kernel():
    def product(x, y):
        return fp8_gemm(quantize(x, COLUMN).mT, quantize(y, TILE).mT)

    assert work(product, Array((512, 256), BF16), Array((512, 384), BF16)) == ["custom-call"] * 3


def test_a_hundred_gemms_replay_in_one_cuda_graph(rng, tmp_path):
    weights = [random_quantized(rng, (136, 384), TILE) for _ in range(100)]

    def decode_step(x, weights):
        return [matmul(split(x, 1, 2), w.mT) for w in weights]

    options = {"xla_dump_to": str(tmp_path)}
    step = jax.jit(decode_step).lower(Array((1, 768), F32), weights).compile(options)
    assert top_level_thunks(tmp_path) == ["kCommandBuffer"]

    on_device = jax.device_put(weights)
    for _ in range(3):
        x = rng.standard_normal((1, 768), F32)
        expected = [decode(reference.quantize(x[:, 384:], ROW)) @ decode(w).T for w in weights]
        assert_close(np.stack(step(x, on_device)), np.stack(expected))


def test_both_passes_of_moe_replay_in_one_cuda_graph_on_new_routing(rng, tmp_path):
    case, both = mixtures.random_case(rng, 600, 9, 2), functools.partial(mixtures.passes, moe)
    step = jax.jit(both).lower(*case).compile({"xla_dump_to": str(tmp_path)})
    assert top_level_thunks(tmp_path) == ["kCommandBuffer"]
    for experts in (case.experts, case.experts // 8, case.experts - 3):
        own = case._replace(experts=experts)
        mixtures.check(step(*own), mixtures.expected_passes(own))


def test_moe_with_more_than_2_to_the_31_elements_in_its_rows(rng):
    # Only the last tokens count, and they sort behind 2^31 elements of others.
    tail, others = mixtures.random_case(rng, 64, 3, 8, 4096), 66_000
    tail.experts[:] = tail.experts % 2 + 1

    def with_others(*case):
        pad = functools.partial(jnp.pad, pad_width=((others, 0), (0, 0)))
        y, dx, *dws, d_weights = mixtures.passes(moe, *(pad(a) if a.ndim == 2 else a for a in case))
        return y[others:], dx[others:], *dws, d_weights[others:]

    mixtures.check(jax.jit(with_others)(*tail), mixtures.expected_passes(tail))


def test_a_swiglu_call_without_the_attributes_of_its_product_still_runs(rng):
    """That is how the first release exported it."""
    gate = rng.standard_normal((1, 8, 128)).astype(BF16)
    types = Array(gate.shape, E4M3), Array((1, 8, 1), F32)
    values, scales = jax.ffi.ffi_call("jaxbf16_quantize_swiglu", types)(gate, gate, **QUANTIZE)
    wide = reference.f64(gate)
    assert_close(decode(Quantized(values, scales, ROW)), wide**2 / (1 + np.exp(-wide)), 0.05)


def test_threads_share_plans_but_not_operands():
    def run(seed):
        rng = np.random.default_rng(seed)
        with jax.default_device(jax.local_devices()[seed % jax.local_device_count()]):
            for m in range(4, 44, 4):
                a, b = random_quantized(rng, (m, 384), ROW), random_quantized(rng, (264, 384), TILE)
                bias = rng.standard_normal(264).astype(BF16)
                expected = decode(a) @ decode(b).T + reference.f64(bias)
                assert_close(fp8_gemm(a, b, out_dtype=F32, bias=bias), expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(8)))


def test_more_than_2_to_the_31_elements(rng):
    rows, columns = 65536, 34816
    tail = reference.varied(rng, (128, columns))
    x = jax.jit(lambda tail: jnp.pad(tail, ((rows - 128, 0), (0, 0))))(tail)
    for block in (ROW, COLUMN):
        q = jax.jit(lambda x: quantize(x, block).mT)(x)  # noqa: B023
        last = Quantized(q.values[:, -128:], q.scales[:, -128 // block[0] :], q.block)
        reference.assert_same_quantized(last.mT, reference.quantize(tail, block))
    del q
    for nranks in (2, 2048):
        part = split(x, nranks - 1, nranks)[-128:]
        reference.assert_same_bits(part, tail[:, -columns // nranks :])

    w = random_quantized(rng, (128, columns), TILE)
    y = jax.jit(lambda x, w: matmul(x, w.mT))(x, w)
    assert_close(y[-128:], decode(reference.quantize(tail, ROW)) @ decode(w).T)
    del x
    wide = jax.jit(lambda y, w: matmul(y, w)[-128:])(y, w)
    assert_close(wide, decode(reference.quantize(y[-128:], ROW)) @ decode(w))


GEMM = {"a_blocking": np.int32(1), "b_blocking": np.int32(1), "sm_count": np.int64(0)}
GEMM |= {"has_bias": False, "accumulates": False, "gelu": False}
QUANTIZE = {"row_major": np.int32(1), "column_major": np.int32(0)}
QUANTIZE |= {"e5m2": False, "power_of_two": True}


@pytest.mark.parametrize(
    ("target", "operands", "results", "attributes", "message"),
    [
        (
            "fp8_gemm",
            [((1, 8, 256), E4M3), ((1, 8, 1), F32)] * 2,
            [((1, 8, 8), BF16), ((256,), np.uint8)],
            GEMM,
            r"b.scales must have shape \[1, 8, 2\], got \[1, 8, 1\]",
        ),
        (
            "fp8_gemm",
            [((1, 3, 128), E4M3), ((1, 3, 1), F32)] * 2,
            [((1, 3, 3), BF16), ((256,), np.uint8)],
            GEMM,
            "multiples of 4, 8 and 16, got 3, 3 and 128",
        ),
        (
            "fp8_gemm_cuda",
            [((1, 3, 100), E4M3), ((1, 3, 1), F32)] * 2,
            [((1, 3, 3), BF16)],
            GEMM,
            "K a multiple of 16, got 3, 3 and 100",
        ),
        (
            "fp8_gemm_cuda",
            [((1, 3, 128), E4M3), ((1, 3, 1), F32)] * 2,
            [((1, 3, 3), BF16)],
            GEMM | {"has_bias": True},
            "needs 1 addends, got 0",
        ),
        (
            "fp8_gemm_quantizing",
            [((1, 3, 128), np.int32), ((1, 8, 128), E4M3), ((1, 1, 1), F32)],
            [((1, 3, 8), BF16), ((1, 3, 128), E4M3), ((1, 3, 1), F32)],
            {"power_of_two": True},
            "x must have a dtype in",
        ),
        (
            "few_tokens_matmuls",
            [((1, 33, 128), BF16), ((1, 8, 128), E4M3), ((1, 1, 1), F32)],
            [((1, 33, 8), BF16)],
            {"power_of_two": True, "batch_invariant": False},
            "M must be from 1 to 32",
        ),
        (
            "few_tokens_swiglu",
            [((1, 3, 128), BF16), *[((1, 16, 128), E4M3), ((1, 1, 1), F32)] * 3],
            [((1, 3, 16), BF16)] * 2,
            {"power_of_two": True, "batch_invariant": False},
            r"w must have shape \[1, 16, 16\], got \[1, 16, 128\]",
        ),
        ("quantize", [((1, 8, 8), np.int32)], [((1,), F32)], QUANTIZE, "x must have a dtype in"),
        ("quantize", [((1, 8, 8), F32)], [((1, 8, 8), E4M3)], QUANTIZE, "needs 2 results, got 1"),
        (
            "quantize_swiglu",
            [((1, 8, 8), BF16)] * 4,
            [((1, 8, 8), E4M3), ((1, 8, 1), F32)],
            QUANTIZE | {"product": np.int32(0), "product_in_e5m2": False},
            "needs 2 or 3 operands, got 4",
        ),
        (
            "swiglu_gradient_gemm",
            [
                *[((1, 16, 128), E4M3), ((1, 16, 1), F32), ((1, 128, 128), E4M3), ((1, 1, 1), F32)],
                *[((1, 16, 128), BF16)] * 2,
            ],
            [((1, 16, 128), E4M3)],
            {"product": np.int32(0), "power_of_two": True},
            "M and N must be multiples of 128, got 16 and 128",
        ),
        (
            "measure",
            [((1, 8, 8), BF16)],
            [((5, 1, 8, 1), F32)],
            {"first": np.int32(1), "second": np.int32(0), "e5m2": False, "power_of_two": True},
            r"totals must have shape \[6, 1, 8, 1\]",
        ),
        (
            "ragged_quantize",
            [((1, 8, 8), BF16), ((1, 2), np.int32)],
            [((4, 3), np.int32), ((1, 8, 8), E4M3), ((1, 8, 1), F32)],
            QUANTIZE | {"rows": np.int64(2**63 - 1)},
            "must number from 1 to",
        ),
        (
            "split",
            [((1, 2, 8), F32), ((1,), np.int32)],
            [((1, 2, 8), F32)],
            {"nranks": np.int32(0)},
            "nranks must divide the last axis, 8, got 0",
        ),
    ],
)
def test_handlers_check_again(target, operands, results, attributes, message):
    call = jax.ffi.ffi_call(f"jaxbf16_{target}", [Array(*result) for result in results])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(call(*(jnp.zeros(*operand) for operand in operands), **attributes))
