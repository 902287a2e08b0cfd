import errno
import json
import os
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import reference
from foreign_files import contents, read_file, write_folder
from reference import BF16, F32, TILE, assert_same_bits, assert_same_quantized, decode, f64

from jaxbf16 import Quantized, load_checkpoint
from jaxbf16.__main__ import main
from jaxbf16._checkpoint import writer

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
    assert re.search(r"mlp.gate.weight +8 x 128 +stays bfloat16: an embedding, head, router", out)
    assert re.search(r"\n +5 \(47.9% of the bytes\) +an embedding, head, router", out)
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
        ("conv.weight", {}, ["--include=conv"], "'conv' matches no weight that can be"),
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


def test_refusals_change_nothing(tmp_path, source, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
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
        ([source, done, "--overwrite", "--include=("], "--include .* not a regular expression"),
        ([source, done, "--overwrite", "--to=bf16"], "has no FP8 weight"),
        ([done, tmp_path / "new", "--to=bf16", "--skip=proj"], "go with --to fp8"),
        (["hf://owner/model", done], "the source must be a local path"),
        ([source, "gs://bucket/model"], "the destination must be a local path"),
        ([broken, done, "--overwrite"], f"'{ALIGNED}' in .* holds inf or NaN"),
    ]:
        capsys.readouterr()
        assert convert(*arguments) == 1
        assert re.search(f"error: .*{message}", capsys.readouterr().err)
    assert (contents(source), contents(done)) == before


def test_include(tmp_path, source, capsys):
    assert convert(source, tmp_path / "fp8", "--include=lm_head") == 0
    assert quantized_names(tmp_path / "fp8") == {ALIGNED, RAGGED, "lm_head.weight"}
    assert "warning: --include takes lm_head.weight" in capsys.readouterr().err


def link_each(folder, target):
    folder.mkdir()
    for file in target.iterdir():
        (folder / file.name).symlink_to(Path("..", target.name, file.name))
    return folder


def test_a_source_that_links_into_the_destination_is_refused(tmp_path, source, capsys):
    links = link_each(tmp_path / "links", source)
    further = link_each(tmp_path / "further", links)
    config_only = shutil.copytree(source, tmp_path / "copy", ignore=lambda *_: ["config.json"])
    (config_only / "config.json").symlink_to(source / "config.json")
    (tmp_path / "alias").symlink_to(source)
    before = contents(source)
    shard = next(config_only.glob("model-*"))
    pairs = [(links, source), (further, links), (links, "alias"), (config_only, source)]
    for pair in [*pairs, (shard, source)]:
        assert convert(pair[0], tmp_path / pair[1], "--overwrite") == 1
        assert "would be lost" in capsys.readouterr().err
    assert contents(further) == before
    assert convert(source, links, "--overwrite") == 0
    assert contents(source) == before


def test_a_volumes_lost_and_found_is_no_part_of_the_model(tmp_path, source):
    (source / "lost+found").mkdir()
    (source / "lost+found" / "#12").touch()
    assert convert(source, tmp_path / "fp8") == 0
    assert set(contents(tmp_path / "fp8")) == {"config.json", "model.safetensors"}


def test_a_linked_subfolder_is_copied_but_never_written_through(tmp_path, source, capsys):
    shared, result = tmp_path / "shared", tmp_path / "fp8"
    shared.mkdir()
    (shared / "tools.jinja").write_text("ours")
    (source / "templates").symlink_to(shared)
    assert convert(source, result) == 0
    assert not (result / "templates").is_symlink()
    theirs = (result / "templates").rename(tmp_path / "theirs")
    assert contents(theirs) == {"tools.jinja": b"ours"}
    (theirs / "tools.jinja").write_text("theirs")
    (result / "templates").symlink_to(theirs)
    assert convert(source, result, "--overwrite") == 1
    assert "templates is a link" in capsys.readouterr().err
    assert contents(theirs) == {"tools.jinja": b"theirs"}


@pytest.mark.parametrize(("target", "message"), [("gone", "is missing"), ("..", "holds it")])
def test_a_link_that_cannot_be_copied_stops_it(tmp_path, source, capsys, target, message):
    (source / "tokenizer.json").symlink_to(target)
    assert convert(source, tmp_path / "fp8") == 1
    assert re.search(f"error: .*tokenizer.json.* which {message}", capsys.readouterr().err)
    assert not (tmp_path / "fp8").exists()


def test_without_overwrite_nothing_is_replaced(tmp_path, source, monkeypatch, capsys):
    result = tmp_path / "fp8"
    result.mkdir()
    for folder in (source, result):
        (folder / ".gitattributes").write_text(folder.name)
    assert convert(source, result) == 0
    assert (result / ".gitattributes").read_text() == "fp8"

    def write_while_another_arrives(file, tensors):
        write_tensors(file, tensors)
        (tmp_path / "late" / "config.json").write_text("theirs")

    write_tensors = writer.write_tensors
    monkeypatch.setattr(writer, "write_tensors", write_while_another_arrives)
    assert convert(source, tmp_path / "late") == 1
    assert contents(tmp_path / "late") == {"config.json": b"theirs"}


@pytest.mark.parametrize(("owner", "function"), [(shutil, "copyfile"), (os, "replace")])
def test_a_full_disk_leaves_the_destination_as_it_was(
    tmp_path, source, monkeypatch, owner, function
):
    (source / "tokenizer.json").write_text("old")
    convert(source, tmp_path / "fp8")
    before, real = contents(tmp_path / "fp8"), getattr(owner, function)
    for name in ("tokenizer.json", "templates/tools.jinja", "vocab.txt"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("new")

    def fail_on_the_last(file, target, **options):
        if target.name == "vocab.txt":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(file, target, **options)

    monkeypatch.setattr(owner, function, fail_on_the_last)
    assert convert(source, tmp_path / "fp8", "--overwrite", "--skip-ragged") == 1
    assert contents(tmp_path / "fp8") == before


def nearest_bf16(x):
    """Rounds float64 once, with ties to even."""
    _, exponent = np.frexp(x)
    step = np.exp2(np.maximum(exponent, -125) - 8.0)
    return (np.rint(x / step) * step).astype(BF16)


def test_to_bf16(tmp_path, rng, capsys):
    full = reference.random_quantized(rng, (2, 200, 130), TILE)
    exponents = np.uint8([[0, 120], [127, 200]])
    exact = Quantized(full.values[0], np.exp2(exponents - 127.0), TILE)
    tensors = {
        "experts.up": full.values,
        "experts.up_scale_inv": full.scales,
        "q.weight": exact.values,
        "q.scale": exponents,
        "q.input_scale": np.ones((), F32),
        "norm.scale": np.float32([0.1]),
    }
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    config = {"text_config": {"width": 130, **fp8}, "expert_dtype": "fp8", **fp8}
    source, result = write_folder(tmp_path / "fp8", tensors, config=config), tmp_path / "wide"
    (source / "params.json").write_text(json.dumps({"dim": 130, **fp8}))
    (source / "hf_quant_config.json").write_text("{}")
    assert convert(source, result, "--to", "bf16") == 0
    assert read_file(result / "model.safetensors") == {
        "experts.up": ("BF16", (2, 200, 130), nearest_bf16(decode(full)).tobytes()),
        "q.weight": ("BF16", (200, 130), nearest_bf16(decode(exact)).tobytes()),
        "norm.scale": ("F32", (1,), tensors["norm.scale"].tobytes()),
    }
    settings = {file.name: json.loads(file.read_text()) for file in result.glob("*.json")}
    assert settings == {"config.json": {"text_config": {"width": 130}}, "params.json": {"dim": 130}}
    printed = capsys.readouterr()
    assert re.search("experts.up .* rounded", printed.out)
    assert "describes another model" not in printed.err

    (result / "hf_quant_config.json").write_text("{}")
    assert convert(source, result, "--to", "bf16", "--overwrite") == 0
    assert "hf_quant_config.json describes another model" in capsys.readouterr().err
    assert (result / "hf_quant_config.json").exists()


def test_to_bf16_holds_one_shard_at_a_time(tmp_path, monkeypatch):
    q = reference.quantize(np.ones((1024, 256), F32), TILE)
    pair = {"weight": q.values, "weight_scale": q.scales}
    write_folder(tmp_path / "fp8", {f"{i}.{name}": pair[name] for i in range(16) for name in pair})
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 2**19)
    tracemalloc.start()
    assert convert(tmp_path / "fp8", tmp_path / "wide", "--to=bf16") == 0
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 2**19  # The result has sixteen such shards.


def test_to_bf16_refuses_what_does_not_fit(tmp_path, capsys):
    q = reference.quantize(np.ones((8, 8), F32), TILE)
    write_folder(tmp_path / "fp8", {"a.weight": q.values, "a.scale": np.uint8([[254]])})
    assert convert(tmp_path / "fp8", tmp_path / "wide", "--to=bf16") == 1
    assert re.search("error: 'a.weight' in .* too large for bf16", capsys.readouterr().err)
    assert not contents(tmp_path / "wide")
