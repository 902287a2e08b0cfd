import errno
import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from foreign_files import INDEX, contents, read_file
from jax import P
from jax.sharding import NamedSharding
from meshes import make_mesh
from processes import WORKERS, run_cluster
from reference import BF16, E5M2, F32, ROW, TILE, assert_same_quantized, random_quantized

from jaxbf16 import Quantized, load_checkpoint, save_checkpoint
from jaxbf16._checkpoint import writer

pytestmark = pytest.mark.optimized


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 1000)


def model(shards, value):
    return {f"{i}.weight": np.full(200, value, F32) for i in range(shards)}


def summary(folder):
    return [float(x[0]) for x in load_checkpoint(folder).values()]


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def test_the_bytes_on_disk(tmp_path, rng):
    q, table = random_quantized(rng, (384, 200), TILE), rng.standard_normal((5, 8)).astype(BF16)
    tensors = {
        "up.weight": q.mT,
        "embed.weight": jax.device_put(table, NamedSharding(make_mesh(), P(None, "b"))),
        "strided": table[::2, ::-1],
        "step": np.int64(2**40),
        "mask": jnp.array([True, False]),
    }
    save_checkpoint(tmp_path / "new" / "folder", tensors)
    (file,) = (tmp_path / "new" / "folder").iterdir()
    assert file.name == "model.safetensors"
    assert read_file(file) == {
        "up.weight": ("F8_E4M3", (200, 384), q.values.T.tobytes()),
        "up.weight_scale_inv": ("F32", (2, 3), q.scales.T.tobytes()),
        "embed.weight": ("BF16", (5, 8), table.tobytes()),
        "strided": ("BF16", (3, 8), table[::2, ::-1].tobytes()),
        "step": ("I64", (), (2**40).to_bytes(8, "little")),
        "mask": ("BOOL", (2,), b"\1\0"),
    }
    save_checkpoint(tmp_path / "again.safetensors", load_checkpoint(file))
    assert read_file(tmp_path / "again.safetensors") == read_file(file)
    (tmp_path / "plain").touch()
    assert file.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_the_config_describes_the_tensors(tmp_path, rng):
    q, matrix = random_quantized(rng, (8, 8), TILE), np.ones((8, 8), F32)
    wide = {"m.embed.weight": matrix, "m.gate.weight": matrix, "m.positions": matrix}
    config = {"hidden_size": 8, "quantization_config": {"quant_method": "compressed-tensors"}}
    save_checkpoint(tmp_path, {"m.up.weight": q, "m.norm.weight": matrix[0], **wide}, config=config)
    assert config["quantization_config"] == {"quant_method": "compressed-tensors"}
    assert read_config(tmp_path) == {
        "hidden_size": 8,
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", "m.embed", "m.gate"],
            "ignored_layers": ["lm_head", "m.embed", "m.gate"],
        },
    }
    save_checkpoint(tmp_path, wide)
    assert read_config(tmp_path) == {"hidden_size": 8}
    save_checkpoint(tmp_path / "copy", {"lm_head.weight": q}, config=tmp_path / "config.json")
    assert read_config(tmp_path / "copy")["quantization_config"]["ignored_layers"] == []


def test_the_config_lists_a_layers_experts_where_all_are_wide(tmp_path, rng):
    q, matrix = random_quantized(rng, (8, 8), TILE), np.ones((8, 8), F32)
    tensors = {"0.experts.0.weight": matrix, "1.experts.0.weight": matrix, "1.experts.1.weight": q}
    save_checkpoint(tmp_path, tensors, config={})
    wide = read_config(tmp_path)["quantization_config"]["modules_to_not_convert"]
    assert wide == ["0.experts", "0.experts.0", "1.experts.0", "lm_head"]


def test_saving_one_shard_leaves_the_models_config(tmp_path, rng, small_shards):
    tensors = {"up.weight": random_quantized(rng, (130, 8), TILE), **model(1, 1)}
    save_checkpoint(tmp_path, tensors, config={})
    config = read_config(tmp_path)
    save_checkpoint(tmp_path / "model-00002-of-00002.safetensors", model(1, 2))
    assert (load_checkpoint(tmp_path)["0.weight"][0], read_config(tmp_path)) == (2, config)


def test_shards_keep_each_scale_with_its_weight(tmp_path, rng, small_shards):
    tensors = {f"{i}.weight": random_quantized(rng, (130, 8), TILE) for i in range(3)}
    save_checkpoint(tmp_path, tensors)
    files = {name: f"model-0000{i + 1}-of-00003.safetensors" for i, name in enumerate(tensors)}
    assert json.loads((tmp_path / INDEX).read_text()) == {
        "metadata": {"total_size": 3 * (130 * 8 + 2 * 4)},
        "weight_map": files | {f"{name}_scale_inv": file for name, file in files.items()},
    }
    for name, loaded in load_checkpoint(tmp_path).items():
        assert_same_quantized(loaded, tensors.pop(name))
    assert not tensors


SIZES = [(1, 1), (1, 3), (3, 1), (3, 3), (3, 2)]


@pytest.mark.parametrize(("before", "after"), SIZES)
def test_a_save_removes_stale_shards_and_nothing_else(tmp_path, small_shards, before, after):
    others = {"tokenizer.json": b"{}", "adapter_model.safetensors": b"theirs"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    save_checkpoint(tmp_path, model(before, 1))
    save_checkpoint(tmp_path, model(after, 2))
    assert summary(tmp_path) == [2] * after
    assert others.items() <= contents(tmp_path).items()
    assert len(contents(tmp_path)) == len(others) + after + (after > 1)


def test_the_new_file_is_not_taken_for_a_stale_one_by_another_spelling(tmp_path):
    save_checkpoint(tmp_path, model(1, 1))
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"0.weight": "./model.safetensors"}}))
    save_checkpoint(tmp_path, model(1, 2))
    assert summary(tmp_path) == [2]


@pytest.mark.parametrize(("before", "after"), SIZES)
def test_an_interruption_at_any_step_leaves_a_whole_checkpoint(
    tmp_path, monkeypatch, small_shards, before, after
):
    def interrupt_at(step, patch, folder):
        steps = itertools.count()

        def wrap(function):
            def wrapped(*args):
                if next(steps) == step:
                    shutil.copytree(folder, tmp_path / f"killed{step}")  # a kill undoes nothing
                    raise KeyboardInterrupt
                return function(*args)

            return wrapped

        for owner, name in [(os, "replace"), (os, "fsync"), (writer, "write_tensors")]:
            patch.setattr(owner, name, wrap(getattr(owner, name)))

    outcomes, early_configs = [], 0
    for step in itertools.count():
        folder = tmp_path / str(step)
        save_checkpoint(folder, model(before, 1), config={"version": 1})
        old = contents(folder)
        with monkeypatch.context() as patch:
            interrupt_at(step, patch, folder)
            try:
                save_checkpoint(folder, model(after, 2), config={"version": 2})
                break
            except KeyboardInterrupt:
                pass
        outcomes.append(contents(folder) == old)
        if not outcomes[-1]:
            assert (summary(folder), read_config(folder)) == ([2] * after, {"version": 2})
        killed = tmp_path / f"killed{step}"
        assert summary(killed) == summary(folder)
        early_configs += read_config(killed) != read_config(folder)
        save_checkpoint(killed, model(1, 3))
        assert set(contents(killed)) == {"config.json", "model.safetensors"}
    assert len(outcomes) > 4
    assert all(outcomes[:-1])
    assert early_configs == 1  # between the last two renames


def test_links_into_a_cache_are_replaced_and_not_written_through(tmp_path):
    save_checkpoint(tmp_path / "cache", model(1, 1), config={"version": 1})
    cached = contents(tmp_path / "cache")
    for name in cached:
        (tmp_path / name).symlink_to(tmp_path / "cache" / name)
    save_checkpoint(tmp_path, model(1, 2), config={"version": 2})
    assert (summary(tmp_path), contents(tmp_path / "cache")) == ([2], cached)


@pytest.mark.parametrize("linked", [True, False])
def test_a_model_that_the_index_reaches_in_a_subfolder_stays(tmp_path, linked):
    folder = tmp_path / "ours"
    other = tmp_path / "other" if linked else folder / "base"
    save_checkpoint(other, model(1, 1))
    if linked:
        folder.mkdir()
        (folder / "base").symlink_to(other)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"0.weight": "base/model.safetensors"}}))
    save_checkpoint(folder, model(1, 2))
    assert (summary(folder), summary(other)) == ([2], [1])


def test_a_dangling_link_does_not_hide_the_new_shards(tmp_path, small_shards):
    (tmp_path / "model.safetensors").symlink_to("missing")
    save_checkpoint(tmp_path, model(2, 1))
    assert summary(tmp_path) == [1, 1]


@pytest.mark.parametrize(("outer", "inner"), SIZES[1:4])
def test_a_save_that_starts_and_ends_while_another_writes(
    tmp_path, monkeypatch, small_shards, outer, inner
):
    def save_meanwhile(file, tensors):
        monkeypatch.setattr(writer, "write_tensors", write_tensors)
        write_tensors(file, tensors)
        save_checkpoint(tmp_path, model(inner, 1), config={"version": 1})

    write_tensors = writer.write_tensors
    monkeypatch.setattr(writer, "write_tensors", save_meanwhile)
    save_checkpoint(tmp_path, model(outer, 2), config={"version": 2})
    assert (summary(tmp_path), read_config(tmp_path)) == ([2] * outer, {"version": 2})
    assert len(contents(tmp_path)) == 1 + outer + (outer > 1)


def test_a_save_waits_while_another_switches_and_cleans_up(tmp_path, monkeypatch, small_shards):
    publish, acquire = writer.publish, filelock.FileLock.acquire
    waiting_or_done, second = threading.Event(), []

    def acquire_and_tell(lock, **options):
        try:
            return acquire(lock, blocking=False)
        except filelock.Timeout:
            waiting_or_done.set()
            return acquire(lock, **options)

    def publish_and_start_another(*args):
        monkeypatch.setattr(writer, "publish", publish)
        publish(*args)
        second.append(pool.submit(save_checkpoint, tmp_path, model(3, 2)))
        second[0].add_done_callback(lambda _: waiting_or_done.set())
        waiting_or_done.wait()
        assert summary(tmp_path) == [1]

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire_and_tell)
    monkeypatch.setattr(writer, "publish", publish_and_start_another)
    with ThreadPoolExecutor(1) as pool:
        save_checkpoint(tmp_path, model(1, 1))
        second[0].result()
    assert summary(tmp_path) == [2] * 3
    assert len(contents(tmp_path)) == 4


@pytest.mark.parametrize("code", [None, errno.ENOLCK, errno.EOPNOTSUPP])
def test_two_files_are_saved_at_once_where_locks_do_not_hold(tmp_path, monkeypatch, code):
    def flock(*_):
        if code:
            raise OSError(code, os.strerror(code))

    def save_meanwhile(file, tensors):
        monkeypatch.setattr(writer, "write_tensors", write_tensors)
        write_tensors(file, tensors)
        save_checkpoint(tmp_path / "2.safetensors", model(1, 2))

    write_tensors = writer.write_tensors
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    monkeypatch.setattr(writer, "write_tensors", save_meanwhile)
    save_checkpoint(tmp_path / "1.safetensors", model(1, 1))
    assert [summary(file) for file in sorted(tmp_path.iterdir())] == [[1], [2]]


def test_another_user_can_wait_for_the_lock(tmp_path):
    with writer.locked(tmp_path):
        assert [file.stat().st_mode & 0o666 for file in tmp_path.iterdir()] == [0o666]


def test_each_tensor_is_measured_a_fixed_number_of_times(tmp_path):
    measured = []

    class Counting(np.ndarray):
        @property
        def nbytes(self):
            measured.append(1)
            return 4

    groups = ({str(i): np.zeros(1, F32).view(Counting)} for i in range(100))
    writer.write_checkpoint(tmp_path, groups, None)
    assert 100 <= len(measured) <= 300


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://b/a.safetensors"), "cache::s3://b"])
def test_a_url_is_not_taken_for_a_local_path(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: save_checkpoint(url, model(1, 1)),
        lambda: save_checkpoint("run", model(1, 1), config=url),
        lambda: load_checkpoint(url),
    ):
        with pytest.raises(ValueError, match="must be a local path, got the URL"):
            call()
    assert not contents(tmp_path)
    save_checkpoint("run-12:30/a:b", model(1, 1))
    assert summary(tmp_path / "run-12:30" / "a:b") == [1]


def test_bad_arguments_change_nothing(tmp_path, rng):
    q, x = random_quantized(rng, (8, 256), TILE), np.ones(2, F32)
    save_checkpoint(tmp_path, {"x": x}, config={})
    old = contents(tmp_path)
    for tensors, error, message in [
        ([x], TypeError, "must map names"),
        ({}, ValueError, "is empty"),
        ({0: x}, TypeError, "string for its name"),
        ({"a": {"b": x}}, TypeError, r"\['a'\].*flatten"),
        ({"a": np.array(["text"])}, TypeError, r"\['a'\] must be bool or"),
        ({"a": q.values}, TypeError, "FP8 without scales"),
        ({"a": random_quantized(rng, (8, 256), ROW)}, ValueError, r"block must be \(128, 128\)"),
        ({"a": Quantized(q.values, q.scales.T, TILE)}, ValueError, "scales must have shape"),
        ({"a": q, "a_scale": x}, ValueError, "needs the name 'a_scale'"),
        ({"a.weight_scale_inv": x}, ValueError, "reserves"),
        ({"a": random_quantized(rng, (8, 8), TILE, E5M2)}, ValueError, "'a' is float8_e5m2"),
    ]:
        with pytest.raises(error, match=message):
            save_checkpoint(tmp_path, tensors)
    with pytest.raises(TypeError, match="config must hold only JSON"):
        save_checkpoint(tmp_path, {"x": x}, config={"dtype": F32})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: save_checkpoint(tmp_path, {"x": x}))(x)
    with pytest.raises(NotADirectoryError, match="is a file"):
        save_checkpoint(tmp_path / "config.json", {"x": x})
    assert contents(tmp_path) == old


def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINT_FOLDER", str(tmp_path))
    outputs = run_cluster([WORKERS / "checkpoint_worker.py"], 2, "cpu", 120)
    assert all("checked" in output for output in outputs)
