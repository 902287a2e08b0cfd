import json
import os
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
from foreign_files import INDEX, write_file, write_folder
from jax import P
from jax.sharding import NamedSharding
from meshes import AUTO, EXPLICIT, make_mesh
from reference import (
    BF16,
    F16,
    F32,
    TILE,
    assert_close,
    assert_same_bits,
    assert_same_quantized,
    decode,
    random_quantized,
)

from jaxbf16 import Quantized, load_checkpoint, matmul

pytestmark = pytest.mark.optimized

WEIGHT, SCALE = "up.weight", "up.weight_scale_inv"


@pytest.fixture
def q(rng):
    return random_quantized(rng, (200, 384), TILE)


def fp8_config(**settings):
    return {"quantization_config": {"quant_method": "fp8", **settings}}


def compressed_config(**settings):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, **settings}}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


@pytest.mark.parametrize(
    ("scale", "config"),
    [
        (SCALE, fp8_config(weight_block_size=[128, 128])),
        ("up.weight_scale", compressed_config(strategy="block", block_structure=[128, 128])),
    ],
)
def test_both_forms_load_and_multiply(tmp_path, rng, q, scale, config):
    write_folder(tmp_path, {WEIGHT: q.values, scale: q.scales}, config=config)
    ((name, w),) = load_checkpoint(str(tmp_path)).items()
    assert name == WEIGHT
    assert_same_quantized(w, q)
    x = rng.integers(-8, 8, (3, 384)).astype(F32)
    assert_close(matmul(x, w.mT), x @ decode(q).T)


@pytest.mark.parametrize("dtype", [BF16, F16, np.float64])
def test_scales_in_any_float_dtype_load_losslessly(tmp_path, q, dtype):
    scales = q.scales.astype(dtype)
    loaded = load_checkpoint(write_folder(tmp_path, {WEIGHT: q.values, SCALE: scales}))
    assert_same_quantized(loaded[WEIGHT], Quantized(q.values, scales.astype(F32), TILE))


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_e8m0_scales(tmp_path, q, dtype):
    exponents = np.array([[0, 1, 120], [127, 130, 254]])
    write_folder(tmp_path, {WEIGHT: q.values, SCALE: exponents.astype(np.uint8).view(dtype)})
    expected = np.exp2(exponents - 127.0).astype(F32)
    assert_same_bits(load_checkpoint(tmp_path)[WEIGHT].scales, expected)


def test_a_weight_and_its_scale_in_different_files(tmp_path, q):
    write_folder(tmp_path, {WEIGHT: q.values}, {SCALE: q.scales})
    assert_same_quantized(load_checkpoint(tmp_path)[WEIGHT], q)
    with pytest.raises(ValueError, match=rf"'{WEIGHT}' in .*00001-of.*'{SCALE}'.*their folder"):
        load_checkpoint(next(tmp_path.glob("model-00001-*")))


def test_other_tensors_keep_their_bytes(tmp_path, rng):
    tensors = {
        "odd": np.int8([1, -2, 3]),  # leaves all that follows unaligned
        "every_bf16": np.arange(2**16, dtype=np.uint16).view(BF16),
        "steps": np.array(2**40 + 1),
        "double": rng.standard_normal(3),
        "empty": np.zeros((0, 4), F16),
        "logit": np.float32([1]),
        "logit_scale": np.float32([2]),
    }
    write_file(tmp_path / "any.safetensors", tensors)
    loaded = load_checkpoint(tmp_path)
    write_file(tmp_path / "any.safetensors", {n: np.zeros_like(x) for n, x in tensors.items()})
    assert list(loaded) == list(tensors)
    for name, x in tensors.items():
        assert isinstance(loaded[name], jax.Array)
        assert loaded[name].shape == x.shape
        assert_same_bits(loaded[name], x)


@pytest.mark.parametrize("types", [AUTO, EXPLICIT])
@pytest.mark.parametrize(
    ("shape", "spec", "scale_spec"),
    [
        ((256, 512), P("a", "b"), P("a", "b")),
        ((256, 384), P("a", "b"), P("a", None)),
        ((1024, 72), P(("a", "b")), P(("a", "b"))),
        ((4, 200, 128), P("b", None, "a"), P("b", None, None)),
    ],
)
def test_shardings(tmp_path, rng, types, shape, spec, scale_spec):
    q, mesh, norm = random_quantized(rng, shape, TILE), make_mesh(types), np.arange(8, dtype=F32)
    write_folder(tmp_path, {WEIGHT: q.values, SCALE: q.scales, "norm": norm, "rest": norm})
    shardings = {WEIGHT: NamedSharding(mesh, spec), "norm": NamedSharding(mesh, P("b"))}
    loaded = load_checkpoint(tmp_path, shardings=shardings)
    assert loaded[WEIGHT].values.sharding == shardings[WEIGHT]
    assert loaded[WEIGHT].scales.sharding == NamedSharding(mesh, scale_spec)
    assert loaded["norm"].sharding == shardings["norm"]
    assert not loaded["rest"].committed
    assert_same_quantized(loaded[WEIGHT], q)
    assert_same_bits(loaded["norm"], norm)


def test_bad_shardings(tmp_path, q):
    write_folder(tmp_path, {WEIGHT: q.values, SCALE: q.scales, "norm": np.ones(6, F32)})
    by_four = NamedSharding(make_mesh(), P("b"))
    with pytest.raises(ValueError, match=r"'up.wieght'.*nearest is 'up.weight'"):
        load_checkpoint(tmp_path, shardings={"up.wieght": by_four})
    with pytest.raises(ValueError, match=r"does not fit 'norm' in .*model.safetensors"):
        load_checkpoint(tmp_path, shardings={"norm": by_four})
    with pytest.raises(ValueError, match="does not fit 'norm'"):
        load_checkpoint(tmp_path, shardings={"norm": by_four.update(spec=P("a", "b"))})
    with pytest.raises(TypeError, match="must be a Sharding"):
        load_checkpoint(tmp_path, shardings={WEIGHT: P("a")})
    with pytest.raises(TypeError, match="must map names"):
        load_checkpoint(tmp_path, shardings=by_four)


def test_the_host_holds_one_tensor_at_a_time(tmp_path, monkeypatch):
    write_folder(tmp_path, {str(i): np.zeros(2**18, F32) for i in range(16)})
    # A CPU device may adopt the host's buffer, so this stands in for a device with its own memory.
    placed = jax.numpy.zeros(1)
    monkeypatch.setattr(jax, "device_put", lambda x: placed)
    tracemalloc.start()
    load_checkpoint(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2**20 <= peak < 2 * 2**20


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], f"is truncated.*'{SCALE}'"),
        (lambda data: data[:1000], f"is truncated.*'{WEIGHT}'"),
        (lambda data: data[:30], "is truncated or is not"),
        (lambda data: b"", "is truncated or is not"),
        (lambda data: data + b"\0", "is truncated or is not"),
        (lambda data: b"<!doctype html>", "is truncated or is not"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_damaged_files(tmp_path, q, damage, message):
    file = write_folder(tmp_path, {WEIGHT: q.values, SCALE: q.scales}) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"model.safetensors .*{message}"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({}, f"'{WEIGHT}' in FILE is FP8, but .* neither '{SCALE}'"),
        ({SCALE: np.ones((3, 2), F32)}, rf"'{SCALE}' in FILE must have shape \(2, 3\).*\(3, 2\)"),
        ({SCALE: np.ones((4, 6), F32)}, f"'{SCALE}' in FILE.*block size of 64x64"),
        ({SCALE: np.ones((200, 3), F32)}, f"'{SCALE}' in FILE.*block size of 1x128"),
        ({SCALE: np.ones((), F32)}, f"'{SCALE}' in FILE.*per-tensor"),
        ({SCALE: np.ones((200, 1), F32)}, f"'{SCALE}' in FILE.*per-channel"),
        ({SCALE: np.ones((2, 3), np.int8)}, f"'{SCALE}' in FILE must be a float"),
        (dict.fromkeys([SCALE, "up.weight_scale"], np.ones((2, 3), F32)), "FILE has two scales"),
        (
            dict.fromkeys([SCALE, "down.weight_scale"], np.ones((2, 3), F32)),
            "FILE is a scale, but its weight 'down.weight' is missing",
        ),
        (
            {SCALE: np.ones((2, 3), F32), WEIGHT: np.ones((200, 384), np.int8)},
            f"FILE is a scale, but its weight '{WEIGHT}' is int8",
        ),
    ],
)
def test_bad_scales(tmp_path, q, scales, message):
    write_folder(tmp_path, {WEIGHT: q.values, **scales})
    with pytest.raises(ValueError, match=message.replace("FILE", r"\S*model.safetensors")):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (fp8_config(), "per-tensor FP8"),
        (fp8_config(weight_block_size=[100, 128]), r"a block size of \[100, 128\]"),
        (compressed_config(strategy="block", block_structure=[100, 128]), "a block size of"),
        (compressed_config(strategy="channel"), "per-channel FP8"),
        (compressed_config(type="int", num_bits=4), "4-bit int weights"),
        (fp8_config(quant_method="awq"), "the quantization method 'awq'"),
    ],
)
def test_other_schemes_are_refused_even_where_the_shapes_fit(tmp_path, q, config, scheme):
    write_folder(tmp_path, {WEIGHT: q.values, SCALE: q.scales}, config=config)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match=f"config.json declares {scheme}.*'{WEIGHT}' in"):
            load_checkpoint(path)


def test_missing_parts(tmp_path, q):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        load_checkpoint(tmp_path / "absent")
    write_folder(tmp_path, {WEIGHT: q.values}, {SCALE: q.scales})
    first, second = sorted(tmp_path.glob("model-*"))
    write_file(second, {"other": q.scales})
    with pytest.raises(ValueError, match=f"{second.name} does not hold '{SCALE}'"):
        load_checkpoint(tmp_path)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name} is missing.*'{SCALE}'"):
        load_checkpoint(tmp_path)
    (tmp_path / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=f"nor {INDEX}. It has {first.name}"):
        load_checkpoint(tmp_path)


def test_a_file_of_any_name_is_the_checkpoint_if_it_is_whole(tmp_path):
    write_file(tmp_path / "unet.safetensors", {"x": np.ones(2, F32)})
    (tmp_path / "._unet.safetensors").write_bytes(b"from macOS")
    assert list(load_checkpoint(tmp_path)) == ["x"]
    (tmp_path / "unet.safetensors").rename(tmp_path / "unet-00001-of-00003.safetensors")
    with pytest.raises(FileNotFoundError, match=f"nor {INDEX}. It has unet-00001-of-00003"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", INDEX, "unet.safetensors"])
def test_links_that_were_copied_without_the_cache(tmp_path, name):
    (tmp_path / name).symlink_to("../../blobs/1a2b")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(FileNotFoundError, match=f"{name} is a link to .*1a2b.*cp -rL"):
            load_checkpoint(path)


def test_a_save_during_a_load_does_not_mix_two_checkpoints(tmp_path, monkeypatch):
    old = write_folder(tmp_path / "old", dict.fromkeys("ab", np.zeros(2, F32)))
    new = write_folder(tmp_path / "new", dict.fromkeys("ab", np.ones(2, F32)))
    os.utime(old / "model.safetensors", (0, 0))

    def replace_the_file(x):
        (new / "model.safetensors").replace(old / "model.safetensors")
        return x

    monkeypatch.setattr(jax, "device_put", replace_the_file)
    with pytest.raises(OSError, match=r"'b' in \S*model.safetensors: the file changed"):
        load_checkpoint(old)


def test_loading_while_tracing(tmp_path, q):
    write_folder(tmp_path, {WEIGHT: q.values, SCALE: q.scales})
    assert_same_quantized(jax.jit(lambda: load_checkpoint(tmp_path))()[WEIGHT], q)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {', "is not valid JSON"),
        ("[]", "must hold a JSON object"),
        ("{}", "has no 'weight_map'"),
        ('{"weight_map": {}}', "has no 'weight_map'"),
        ('{"weight_map": {"x": "../x.safetensors"}}', "puts 'x' in .* no file of its folder"),
    ],
)
def test_bad_index(tmp_path, text, message):
    (tmp_path / INDEX).write_text(text)
    with pytest.raises(ValueError, match=f"{INDEX} {message}"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(tmp_path, q, encoding):
    write_folder(tmp_path, {WEIGHT: q.values, SCALE: q.scales})
    config = json.dumps(fp8_config(weight_block_size=[128, 128]))
    (tmp_path / "config.json").write_text(config, encoding)
    assert_same_quantized(load_checkpoint(tmp_path)[WEIGHT], q)
