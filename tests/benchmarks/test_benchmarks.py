import functools
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import jax
import overview
import pytest
import report
import suites
import timer
import whole_decoding
import wire
from case import Sizes
from frameworks import needs_nnx
from inference import tasks
from inference.decoding import empty_cache
from inference.weights import random_params
from transformer import Architecture

import jaxbf16

RUN = Path(suites.__file__).with_name("run.py")


def test_contenders_take_turns_and_are_timed_by_the_run(monkeypatch):
    queued, finished = [], [0]  # A simulated device, in milliseconds.

    def contender(milliseconds, runs):
        def launch():
            queued.append(milliseconds)
            return sum(queued)

        return timer.Contender("", launch, 1, runs, wait=finished.append)

    monkeypatch.setattr(timer.time, "perf_counter", lambda: finished[-1] / 1000)
    timings = timer.time_sustained([contender(50, 1), contender(20, 4)], seconds=0.2, turn=0.1)
    assert [timing.seconds for timing in timings] == pytest.approx([0.05, 0.005])
    slow, fast = [50] * 3, [20] * 6
    assert queued[-18:] in (slow + fast + fast + slow, fast + slow + slow + fast)


def test_a_launch_that_waits_for_the_device_is_timed_whole(monkeypatch):
    queued, now = [], [0]

    def launch():
        queued.append(100)
        now.append(max(now[-1], sum(queued) - 30))  # The queue holds 30 ms of work.
        return sum(queued)

    monkeypatch.setattr(timer.time, "perf_counter", lambda: max(now) / 1000)
    contender = timer.Contender("", launch, 1, wait=now.append, fills_queue=True)
    assert timer.seconds_per_launch(contender, 4) == pytest.approx(0.1)


def test_each_burst_follows_a_rest_and_is_timed_by_the_run(monkeypatch):
    queued, finished, rests = [], [0], []

    def launch():
        queued.append(2)
        return sum(queued)

    monkeypatch.setattr(timer.time, "perf_counter", lambda: finished[-1] / 1000)
    monkeypatch.setattr(timer.time, "sleep", lambda _: rests.append(sum(queued) == finished[-1]))
    [timing] = timer.time_bursts([timer.Contender("", launch, 1, 4, wait=finished.append)])
    assert timing.seconds == pytest.approx(0.0005)
    assert rests == [True] * timer.BURSTS


@pytest.mark.parametrize(
    "suite", [pytest.param(s, marks=[needs_nnx] * (s == "fp8_autocast")) for s in suites.SUITES]
)
def test_every_contender_runs(suite, monkeypatch):
    monkeypatch.setattr("steps.BLOCKS", 1)
    monkeypatch.setattr("models.LAYERS", 2)
    monkeypatch.setattr("sharded.local_devices", lambda: jax.local_devices()[:2])
    shrunk = Architecture.shrunk
    monkeypatch.setattr(Architecture, "shrunk", lambda *args: shrunk(*args)._replace(layers=1))
    with jax.numpy_dtype_promotion("standard"):  # Optax needs it.
        case = next(suites.SUITES[suite](Sizes(128)))
    assert len(case.contenders) > 1
    for contender in case.contenders:
        assert timer.seconds_per_launch(contender, 1) > 0


@pytest.mark.parametrize(
    ("name", "batch", "weights", "of_token"),
    [
        ("Llama-3-8B", 32, 32 * 218_103_808 + 2 * 128_256 * 4096, 131_072),
        ("Qwen3-30B-A3B", 1, 48 * (18_874_368 + 37_748_736 + 2**20) + 2 * 151_936 * 2048, 98_304),
    ],
)
def test_decoding_counts_the_bytes_that_a_step_must_read(name, batch, weights, of_token):
    model = whole_decoding.shrunk(whole_decoding.CONFIGS[name], Sizes())
    params = jax.eval_shape(lambda: random_params(model, 0, fp8=True))
    found = whole_decoding.bytes_read(model, params, batch, 1024)
    # Scales and norms add a little.
    assert found == pytest.approx(weights + batch * 1024 * of_token, rel=1e-3)


@pytest.mark.parametrize("name", whole_decoding.CONFIGS)
def test_both_ways_to_decode_have_the_same_weights_in_fp8(name):
    model = whole_decoding.shrunk(whole_decoding.CONFIGS[name], Sizes(128))
    params, keys = random_params(model, 0, fp8=True), jax.random.split(jax.random.key(0), 1)
    state = tasks.State(jax.numpy.array([3]), empty_cache(model, params, 1, 8), keys)
    for step in whole_decoding.ways(model).values():
        products = jaxbf16.explain(step, params, state)
        assert len(re.findall(r"\] +FP8 ", products)) == 7 * model.layers
        assert "quantized again" not in products
        assert jax.jit(step)(params, state).cache.lengths.tolist() == [0]


@pytest.mark.parametrize(("count", "meshes"), [(1, [(1, 1)]), (6, [(6, 1), (3, 2)])])
def test_a_sharded_step_uses_every_device_and_cuts_no_block(count, meshes, monkeypatch):
    devices, found = jax.devices("cpu")[:count], []
    monkeypatch.setattr("sharded.local_devices", lambda: devices)

    def training(models, params, x, target, flops):
        found.append(x.sharding.mesh.axis_sizes)
        weights = [w for w in jax.tree.leaves(params) if w.ndim > 1]
        shards = [w.sharding.shard_shape(w.shape) for w in weights]
        assert all(size % 128 == 0 for shape in shards for size in shape)
        assert [math.prod(shape) * count for shape in shards] == [w.size for w in weights]

    monkeypatch.setattr("steps.training", training)
    with jax.numpy_dtype_promotion("standard"):
        list(suites.SUITES["sharded_step"](Sizes(128)))
    assert found == meshes


def test_one_command_gives_a_table_json_and_a_plot(tmp_path):
    command = [
        sys.executable,
        RUN,
        "quantize",
        "--shrink=128",
        "--seconds=0.01",
        f"--out={tmp_path}",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    copy, *others = json.loads((tmp_path / "results.json").read_text())["suites"][
        "quantize, sustained"
    ]
    assert (copy["contender"], copy["relative"]) == ("copy", 1)
    assert all(row["contender"] in printed for row in others)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_overview_draws_the_saved_results(tmp_path, monkeypatch, capsys):
    def rows(speeds):
        cases = {"Small, unrolled": 1, "Small, scanned": 1000, "Wide, unrolled": 10}
        return [
            report.Row(case, contender, 1, 0, 1, "tokens/s", speed * factor, None)
            for case, factor in cases.items()
            for contender, speed in speeds.items()
        ]

    float32 = {overview.FLOAT32: rows({"torchao": 2, "bf16": 1, "autocast": 3, "our layers": 4})}
    adamw = {overview.ADAMW: rows({"torchao": 7, "autocast": 6, "our layers": 5})}
    paths = [tmp_path / "float32.json", tmp_path / "adamw.json"]
    for own, path in zip((float32, adamw), paths, strict=True):
        report.write_results(own, "a device", path)
    drawn = []
    monkeypatch.setattr(overview.Figure, "savefig", lambda figure, _: drawn.extend(figure.axes))
    overview.main([*map(str, paths), "--out=unused.png"])
    widths = [bar.get_width() for axes in drawn for bar in axes.patches]
    assert widths == [1, 2, 3, 4, 5, 10, 20, 30, 40, 50]

    with pytest.raises(SystemExit):
        overview.main([str(paths[0]), "--out=unused.png"])
    assert "lack our layers in whole_model_adamw" in capsys.readouterr().err


def test_the_experts_bytes_are_counted_on_each_mesh(monkeypatch, capsys):
    monkeypatch.setattr(wire, "EXPERT_DEVICES", (2, 4))
    monkeypatch.setattr(jax, "devices", functools.partial(jax.devices, "cpu"))
    wire.report_experts()
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [int(row[0]) for row in rows] == [2, 4]
    assert all(0.75 < float(ratio) < 0.8 for row in rows for ratio in row[2:])
