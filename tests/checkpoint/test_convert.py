import json
import re

import numpy as np
import pytest
import reference
from foreign_files import contents, write_folder
from reference import BF16, F32, TILE, assert_same_bits, assert_same_quantized, decode, f64

from jaxbf16 import Quantized, load_checkpoint
from jaxbf16.__main__ import main

pytestmark = pytest.mark.optimized

ALIGNED, RAGGED = "layers.2.mlp.gate_proj.weight", "layers.10.self_attn.o_proj.weight"
WIDE = {
    "embed_tokens.weight": (256, 128),
    "lm_head.weight": (256, 128),
    "layers.2.mlp.gate.weight": (8, 128),
    "layers.2.input_layernorm.weight": (128,),
    "layers.2.self_attn.q_norm.weight": (4, 32),
    "layers.2.mlp.gate_proj.bias": (256,),
    "block.0.DenseReluDense.wo.weight": (128, 128),
}


@pytest.fixture
def tensors(rng):
    shapes = {RAGGED: (192, 128), ALIGNED: (256, 128), **WIDE}
    return {name: rng.standard_normal(shape).astype(BF16) for name, shape in shapes.items()}


@pytest.fixture
def source(tmp_path, tensors):
    first = {ALIGNED: tensors[ALIGNED].astype(F32)}
    rest = {name: x for name, x in tensors.items() if name != ALIGNED}
    return write_folder(tmp_path / "wide", rest, first, config={"model_type": "llama"})


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def quantized_names(folder):
    return {name for name, x in load_checkpoint(folder).items() if isinstance(x, Quantized)}


def test_projections_are_quantized_and_the_rest_is_kept(tmp_path, source, tensors, capsys):
    assert convert(source, tmp_path / "fp8") == 0
    loaded, (out, err) = load_checkpoint(tmp_path / "fp8"), capsys.readouterr()
    assert loaded.keys() == tensors.keys()
    for name in WIDE:
        assert_same_bits(loaded[name], tensors[name])
    for name in (ALIGNED, RAGGED):
        assert_same_quantized(loaded[name], reference.quantize(tensors[name], TILE))
        wide = f64(tensors[name])
        error = np.linalg.norm(decode(loaded[name]) - wide) / np.linalg.norm(wide)
        shown = float(re.search(rf"{name}.*error (\S+)%", out)[1])
        assert shown == pytest.approx(100 * error, abs=0.006)
    assert out.index(ALIGNED) < out.index(RAGGED)
    assert f"1 of 2 weights are ragged, such as {RAGGED}" in err
    assert "100%" in err
    config = json.loads((tmp_path / "fp8" / "config.json").read_text())
    assert (config["model_type"], config["quantization_config"]["quant_method"]) == ("llama", "fp8")


@pytest.mark.parametrize("option", ["--skip-ragged", "--skip=o_proj"])
def test_skipping(tmp_path, source, capsys, option):
    assert convert(source, tmp_path / "fp8", option) == 0
    assert quantized_names(tmp_path / "fp8") == {ALIGNED}
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "config", "options", "warning"),
    [
        ("mlp.experts.down_proj", {}, [], "67% of the model stays wide: it is stacked experts"),
        ("block_sparse_moe.input_linear.weight", {}, [], "it is stacked experts"),
        ("conv.weight", {}, ["--skip=gate-proj"], "'gate-proj' matches no tensor"),
        ("conv.weight", {"model_type": "gpt2"}, [], "use w, not w.mT"),
        ("conv.weight", {"model_type": "falcon"}, [], "Transformers misreads falcon"),
        ("conv.weight", None, [], "has no config.json"),
    ],
)
def test_warnings(tmp_path, tensors, capsys, extra, config, options, warning):
    stack = np.stack([tensors[ALIGNED]] * 2)
    write_folder(tmp_path / "wide", {ALIGNED: tensors[ALIGNED], extra: stack}, config=config)
    assert convert(tmp_path / "wide", tmp_path / "fp8", *options) == 0
    assert re.search(f"warning: .*{warning}", capsys.readouterr().err)
    assert_same_bits(load_checkpoint(tmp_path / "fp8")[extra], stack)


def test_a_config_that_stays_in_the_destination_is_brought_up_to_date(tmp_path, source):
    convert(source, tmp_path / "fp8")
    (source / "config.json").unlink()
    assert convert(source, tmp_path / "fp8", "--overwrite", "--skip-ragged") == 0
    assert RAGGED.removesuffix(".weight") in (tmp_path / "fp8" / "config.json").read_text()


def test_paths_that_no_shell_expanded(tmp_path, source, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert convert("~/wide", "~/fp8") == 0
    assert set(contents(tmp_path / "fp8")) == {"config.json", "model.safetensors"}


def test_other_files_come_along_but_no_other_weights(tmp_path, source, capsys):
    kept = ["LICENSE", "tokenizer.model", "templates/tools.jinja"]
    weights = ["pytorch_model.bin", "model.fp16.safetensors", "original/consolidated.00.pth"]
    for name in [*kept, *weights, ".git/HEAD"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (tmp_path / "blob").write_text("tokenizer.json")
    (source / "tokenizer.json").symlink_to(tmp_path / "blob")
    result = source / "fp8"
    assert convert(source, result) == convert(source, result, "--overwrite") == 0
    files = {file.relative_to(result).as_posix() for file in result.rglob("*") if file.is_file()}
    assert files == {*kept, "tokenizer.json", "config.json", "model.safetensors"}
    assert set(re.findall(r"(\S+) holds weights", capsys.readouterr().out)) == set(weights)
    (tmp_path / "blob").unlink()
    assert all((result / name).read_text() == name for name in [*kept, "tokenizer.json"])


def test_refusals_change_nothing(tmp_path, source, capsys):
    done = tmp_path / "fp8"
    convert(source, done)
    broken = write_folder(tmp_path / "nan", {ALIGNED: np.full((2, 2), np.nan, F32)})
    before = contents(source), contents(done)
    for arguments, message in [
        ([source, source, "--overwrite"], "would be lost"),
        ([source, done], "is not empty"),
        ([done, source], "is quantized already"),
        ([tmp_path / "absent", done], "does not exist"),
        ([source, tmp_path / "a.safetensors"], "must be a folder"),
        ([source, done, "--overwrite", "--skip=("], "not a regular expression"),
        ([source, done, "--overwrite", "--skip=proj"], "is left to quantize"),
        ([broken, done, "--overwrite"], f"'{ALIGNED}' in .* holds inf or NaN"),
    ]:
        capsys.readouterr()
        assert convert(*arguments) == 1
        assert re.search(f"error: .*{message}", capsys.readouterr().err)
    assert (contents(source), contents(done)) == before
