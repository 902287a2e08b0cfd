import functools
import inspect
import io
import math
import os
import re
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import matplotlib
import matplotlib.image
import numpy as np
import pytest
import train_lm
from compiling import QUICK_FLAGS
from lm import presets
from lm.batches import cut_batches
from lm.experts import bf16_moe, route
from lm.mesh import Shards, make_mesh
from lm.model import (
    BF16_LAYERS,
    Model,
    bf16_linear,
    encode,
    fp8_layers,
    init_params,
    next_byte_loss,
)
from lm.report import plot_losses
from lm.text import read_paths, read_standard_library
from lm.training import Run, gradients_and_loss, make_optimizer
from mixtures import passes, random_case
from programs import equations
from reference import BF16, F32, assert_close

import jaxbf16

PROSE = "“Où est le café?” asked Zoë, who had 5 € left.\nPast the façade — señor.\n"
TINY = Model(width=32, layers=1, head_dim=16)
read_standard_library_once = functools.cache(read_standard_library)


@pytest.fixture(autouse=True)
def standard_promotion():
    # JAX's attention and Optax's Adam both mix dtypes.
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def one_device():
    with jax.set_mesh(make_mesh(Shards(1, 1), jax.devices()[:1])):
        yield


@pytest.mark.parametrize(
    "options",
    [["--width=128", "--monitor"], ["--width=64", "--experts=3", "--microbatches=2"]],
    ids=str,
)
def test_both_runs_learn_alike_and_are_plotted(options, tmp_path):
    text, plot = tmp_path / "a $_$ b.txt", tmp_path / "loss.png"
    text.write_text(PROSE * 200, encoding="utf-8")
    sizes = ["--steps=40", "--layers=1", "--batch=4", "--seq-len=32"]
    # Nearly all the time goes to compiling.
    quick_cpu = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": QUICK_FLAGS}
    result = subprocess.run(
        [sys.executable, train_lm.__file__, "--text", text, "--plot", plot, *sizes, *options],
        env=os.environ | quick_cpu,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert result.returncode == 0, result.stderr

    rows = [line.split() for line in result.stdout.splitlines() if line.startswith(("bf16", "FP8"))]
    bf16, fp8 = ([float(cell) for cell in row[1:4]] for row in rows)
    first, _, held_out = bf16
    assert first == pytest.approx(math.log(256), abs=0.1)
    assert held_out < first / 3
    assert fp8 == pytest.approx(bf16, abs=0.05)
    assert fp8 != bf16
    assert "FP8 is emulated" in result.stdout
    assert "40/40" in result.stderr
    assert ("3 experts of width 128 (2 chosen)" in result.stdout) == ("--experts=3" in options)
    image, is_monitored = matplotlib.image.imread(plot), "--monitor" in options
    assert image.std() > 0
    assert (len(image) == len(image[0])) == is_monitored  # It then has a second row of plots.
    worst = re.findall(r"^blocks\.0\.\w+/\w+/\w+ +\S+ +(\S+)%", result.stdout, re.MULTILINE)
    assert len(worst) == 10 * is_monitored
    assert all(2 < float(error) < 4 for error in worst)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--text missing.txt", "missing.txt does not exist"),
        ("--microbatches 3", "--microbatches must divide"),
        ("--experts 1", "--experts must be 2 or more"),
        ("--text empty", "empty holds no text files"),
        ("--text short.txt", "too little text"),
        ("--text weights.bin", "weights.bin is binary"),
        ("--plot missing/loss.png", "missing does not exist"),
        ("--plot empty", "empty is a folder"),
        ("--plot loss.txt", "must end in an image format"),
        ("--steps 0", "--steps must be positive"),
        ("--seq-len -4", "--seq-len must be positive"),
        ("--width 100", "--width must be a multiple of the head size"),
        ("--seed -1", "--seed must be"),
        ("--mesh 2x", "--mesh must be FSDPxTENSOR"),
        ("--mesh 0x2", "--mesh must be FSDPxTENSOR"),
        ("--mesh 7,11", "--mesh 7x11 needs a device count of 77"),
        ("--processes 2 --process-id 0", "must be given together"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:0 --processes 2 --process-id 0", "must be HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --processes 0 --process-id 0", "--processes must be positive"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 2", "must be from 0 to 1"),
    ],
)
def test_bad_input_gets_one_line_before_training(arguments, cause, tmp_path, monkeypatch, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "weights.bin").write_bytes(np.random.default_rng(0).bytes(4096))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train_lm, "read_standard_library", read_standard_library_once)
    with pytest.raises(SystemExit, match=cause) as stop:
        train_lm.main(arguments.split())
    assert "\n" not in str(stop.value)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    path = tmp_path / "prose.txt"
    path.write_text(PROSE, encoding=encoding, newline=newline)
    assert read_paths([path]).text == PROSE.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_source_code_with_few_accents_is_not_misread(encoding, tmp_path):
    source = inspect.getsource(textwrap) + "# A naïve café, for £5.\n"
    path = tmp_path / "source.py"
    path.write_text(source, encoding=encoding)
    assert read_paths([path]).text == source.encode()


@pytest.mark.parametrize("damage", [b"\xe2\x80", b"\x80\x99", b" caf\xe9 "], ids=bytes.hex)
def test_utf8_with_a_damaged_character_is_never_read_as_windows_1252(damage, tmp_path):
    source = inspect.getsource(textwrap) + "# A naïve café, for £5.\n"
    (tmp_path / "clean").write_bytes(source.encode())
    (tmp_path / "damaged").write_bytes(source.encode() + damage)
    with pytest.raises(ValueError, match="damaged is binary, or has a cut or stray character"):
        read_paths([tmp_path / "damaged"])
    corpus = read_paths([tmp_path])
    assert (corpus.text, corpus.skipped) == (source.encode(), 1)


def test_windows_1252_is_read_where_two_bytes_happen_to_be_utf8(tmp_path):
    source = inspect.getsource(textwrap) + "# “CAFÉ”\n"
    (tmp_path / "source").write_text(source, encoding="cp1252")
    assert read_paths([tmp_path]).text == source.encode()


def test_folders_are_read_in_order_without_hidden_or_binary_files(tmp_path):
    contents = {"c": b"third", "b/inner": b"second", "a": b"first", ".git/x": b"x", "z": bytes(99)}
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    corpus = read_paths([tmp_path])
    assert (corpus.text, corpus.files, corpus.skipped) == (b"first\nsecond\nthird", 3, 2)


def test_the_default_text_outlasts_the_largest_preset():
    sizes = presets.WIDE_GPU
    text = read_standard_library_once().text
    batches = cut_batches(text, batch=sizes.batch, seq_len=sizes.seq_len, seed=0)
    assert len(batches.training) >= sizes.steps


@pytest.mark.optimized
def test_batches_follow_the_seed_and_never_hold_held_out_bytes():
    def cut(seed):
        return cut_batches(bytes(range(256)), batch=2, seq_len=7, seed=seed)

    seen = np.stack(list(cut(0).cycle(40)))
    assert set(seen.flat) == set(range(256)) - set(cut(0).held_out.flat)
    np.testing.assert_array_equal(np.diff(seen), 1)
    assert not np.array_equal(cut(0).training, cut(1).training)


@pytest.mark.usefixtures("one_device")
def test_predictions_do_not_see_later_bytes():
    params = init_params(jax.random.key(0), TINY)
    tokens = np.array([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 5, 6]], np.int32)
    features, _ = jax.jit(lambda params: encode(params, tokens, TINY, BF16_LAYERS))(params)
    original, edited = np.asarray(features)
    assert (original != edited).any(axis=-1).tolist() == [False] * 3 + [True] * 3


def test_the_baseline_multiplies_in_bf16_both_ways():
    x, w = jnp.ones((2, 4, 8), jnp.bfloat16), jnp.ones((8, 8), jnp.float32)
    both_ways = jax.make_jaxpr(lambda x, w: jax.vjp(bf16_linear, x, w)[1](x))(x, w)
    products = [eqn for eqn in both_ways.eqns if eqn.primitive.name == "dot_general"]
    assert [var.aval.dtype for eqn in products for var in eqn.invars] == [jnp.bfloat16] * 6


def test_the_router_weighs_the_best_experts_and_counts_their_imbalance():
    # In bf16, the first token's two best logits would tie.
    logits = np.float32([[9, 9.01, 0, 0], [0, 0, 10, 9]])
    routed = jax.jit(lambda x: route(x, logits, 2))
    experts, weights, even = routed(np.eye(2, dtype=jnp.bfloat16))
    assert experts.tolist() == [[1, 0], [2, 3]]
    np.testing.assert_allclose(weights, [[0.5025, 0.4975], [0.7311, 0.2689]], atol=1e-4)
    *_, skewed = routed(np.array([[1, 0], [1, 0]], jnp.bfloat16))
    assert (even, skewed) == pytest.approx((1, 2), abs=1e-3)


@pytest.mark.usefixtures("one_device")
def test_the_baseline_mixture_drops_no_token_however_they_are_routed(rng):
    def masked(x, w_gate, w_up, w_down, experts, weights):
        gate, up = (jnp.einsum("btd,edh->bteh", x.astype(F32), w) for w in (w_gate, w_up))
        shares = jnp.einsum("btk,btke->bte", weights, jax.nn.one_hot(experts, len(w_gate)))
        return jnp.einsum("bte,bteh,ehd->btd", shares, jax.nn.silu(gate) * up, w_down).astype(BF16)

    case = random_case(rng, (2, 12), count=5, k=2, width=16, hidden=8, w_dtype=F32)
    both = jax.jit(lambda case: [passes(layer, *case) for layer in (bf16_moe, masked)])
    # A piece has five rows, so the last of these routings needs the most pieces.
    for sizes in [(10, 10, 10, 9, 9), (0, 0, 0, 48, 0), (1, 1, 0, 0, 46), (6, 6, 6, 11, 19)]:
        experts = rng.permutation(np.repeat(np.arange(5), sizes)).reshape(2, 12, 2)
        for actual, expected in zip(*both(case._replace(experts=experts)), strict=True):
            assert_close(actual, expected, 2e-2)


@pytest.mark.parametrize(
    ("width", "experts", "tensor_shards", "chosen", "hidden"),
    [
        (4096, 64, 1, 8, 1408),
        (4096, 256, 4, 8, 1536),
        (4096, 32, 1, 4, 2816),
        (4096, 2, 1, 2, 5632),
        (128, 16, 1, 2, 128),
        (256, 64, 2, 8, 256),
        (64, 3, 2, 2, 96),
    ],
)
def test_the_chosen_experts_share_the_dense_width(width, experts, tensor_shards, chosen, hidden):
    model = Model(width, layers=1, head_dim=32, experts=experts, tensor_shards=tensor_shards)
    assert (model.chosen, model.hidden) == (chosen, hidden)


@pytest.mark.usefixtures("one_device")
def test_microbatches_give_the_whole_gradient_and_quantize_each_weight_once(rng):
    model, batch = Model(width=128, layers=1, head_dim=64), rng.integers(0, 256, (4, 65), np.uint8)
    params = init_params(jax.random.key(0), model)
    layers = fp8_layers(jaxbf16.Recipe())
    whole, in_parts = (
        jax.jit(lambda p, n=n: gradients_and_loss(p, batch, model, layers, n)[0]) for n in (1, 2)
    )
    # Other tokens share the blocks of dw, so its FP8 rounding may differ.
    jax.tree.map(lambda a, b: assert_close(a, b, 3e-2), in_parts(params), whole(params))
    traced = list(equations(in_parts.trace(params).jaxpr.jaxpr))
    [loop] = (eqn for eqn in traced if eqn.primitive.name == "scan")

    def quantized_weights(eqns):
        return sum(getattr(eqn.params.get("op"), "row_major", None) == (128, 128) for eqn in eqns)

    assert quantized_weights(traced) == 5
    assert quantized_weights(equations(loop.params["jaxpr"].jaxpr)) == 0


@pytest.mark.usefixtures("one_device")
def test_only_the_blocks_use_the_given_layers():
    weights = []

    def recording_linear(x, w):
        assert (x.dtype, w.dtype) == (jnp.bfloat16, jnp.float32)
        weights.append(w.shape)
        return bf16_linear(x, w)

    def recording_swiglu(x, *own):
        weights.extend(w.shape for w in own)
        return x

    def loss(key):
        model = Model(width=4096, layers=1, head_dim=128)
        batch = jnp.zeros((1, 9), jnp.uint8)
        layers = BF16_LAYERS._replace(linear=recording_linear, swiglu=recording_swiglu)
        return next_byte_loss(init_params(key, model), batch, model, layers)

    jax.eval_shape(loss, jax.random.key(0))
    assert weights == [(4096, 3 * 4096), (4096, 4096), *[(4096, 11264)] * 2, (11264, 4096)]


def test_wider_models_take_smaller_steps_in_their_matmul_weights():
    def first_update(width):
        params = {"embedding": jnp.ones((2, 2)), "head": jnp.ones((2, 2))}
        optimizer = make_optimizer(Model(width, layers=1, head_dim=128), steps=10)
        return optimizer.update(params, optimizer.init(params), params)[0]

    narrow, wide = first_update(128), first_update(4096)
    np.testing.assert_allclose(wide["head"] / narrow["head"], 1 / 32)
    np.testing.assert_allclose(wide["embedding"] / narrow["embedding"], 1)


@pytest.mark.parametrize(
    ("kind", "capability", "gibibytes", "sizes", "attention", "experts"),
    [
        ("NVIDIA H100 80GB HBM3", "9.0", 59, presets.WIDE_GPU, "cudnn", 64),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "9.0", 29, presets.WIDE_GPU, "cudnn", 4),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "9.0", 7, presets.SMALL_GPU, "cudnn", 16),
        ("NVIDIA A100-SXM4-80GB", "8.0", 60, presets.SMALL_GPU, "cudnn", 16),
        ("NVIDIA GeForce RTX 2080", "7.5", 6, presets.SMALL_GPU, "xla", 16),
    ],
)
def test_gpus_get_a_model_that_suits_them(kind, capability, gibibytes, sizes, attention, experts):
    device = SimpleNamespace(
        platform="gpu",
        device_kind=kind,
        compute_capability=capability,
        memory_stats=lambda: {"bytes_limit": gibibytes * 2**30},
    )
    assert presets.choose_sizes(device, fast_fp8=capability == "9.0") == sizes
    assert presets.choose_attention(device) == attention
    assert presets.choose_experts(device, sizes) == experts


def test_the_plot_holds_both_curves_and_the_title_as_typed():
    runs = [Run("bf16", [5.0, 3.0], 3.1, 100.0), Run("FP8", [5.0, 2.9], 3.0, 130.0)]
    figure = plot_losses(runs, title="from $5 to $6.txt")
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[5.0, 3.0], [5.0, 2.9]]
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert ">from $5 to $6.txt</text>" in svg.getvalue()
