import json
import os
import re
import shutil
import signal
import subprocess
import sys

import finetune
import generate
import jax
import numpy as np
import pytest
from finetuning.sequences import Sequences, cut_sequences
from finetuning.trainer import Trainer
from foreign_files import contents, write_folder, write_llama, write_mixture
from inference.architecture import read_architecture
from inference.decoding import prefill
from inference.model import forward
from inference.source import read_settings, read_tokenizer
from inference.weights import load_params
from reference import BF16, assert_close, f64
from reference import decode as decode_fp8

from jaxbf16 import load_checkpoint, quantize


@pytest.fixture(autouse=True)
def standard_promotion():
    """Optax needs it."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def command(tmp_path, rng):
    write_llama(tmp_path / "model", rng)
    (tmp_path / "text").write_text(" ".join(f"w{7 * i % 64}" for i in range(1000)))
    sizes = ["--steps=6", "--batch=4", "--seq-len=32", "--learning-rate=2e-3"]
    return [str(tmp_path / "model"), "--text", str(tmp_path / "text"), *sizes]


def held_out_losses(printed):
    return list(map(float, re.findall(r"held-out loss is (\S+)", printed)))


def test_whole_sequences_give_what_decoding_does(tmp_path, rng):
    write_llama(tmp_path, rng)
    model = read_architecture(read_settings(tmp_path / "config.json"))
    params, tokens = load_params(tmp_path, model, fp8=False), rng.integers(64, size=(2, 32))
    whole = jax.jit(forward, static_argnums=0)(model, params, tokens)
    cached, _ = jax.jit(prefill, static_argnums=(0, 4))(model, params, tokens, np.full(2, 32), 32)
    assert_close(whole, f64(cached), 0.02)


def test_a_mixture_of_experts_is_refused(tmp_path, command, rng):
    write_mixture(tmp_path / "model", rng)
    with pytest.raises(SystemExit, match="'qwen3_moe' is not supported for fine-tuning"):
        finetune.main([*command, f"--out={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options",
    [
        ["--precision=fp8", "--microbatches=2", "--no-scan", "--offload"],
        ["--precision=bf16", "--scan", "--recompute", "--random-weights"],
        ["--lora=8", "--scan", "--learning-rate=1e-2"],
    ],
    ids=["FP8", "bf16", "LoRA"],
)
def test_it_learns_and_generate_scores_the_saved_model(tmp_path, command, options, capsys):
    before, out = contents(tmp_path / "model"), tmp_path / "out"
    finetune.main([*command, *options, f"--out={out}"])
    first, *_, last = held_out_losses(capsys.readouterr().out)
    assert last < first - 0.5
    assert contents(tmp_path / "model") == before
    assert {x.dtype for x in load_checkpoint(out).values()} == {BF16}

    held_out = " ".join((tmp_path / "text").read_text().split()[29 * 33 : 30 * 33])
    (tmp_path / "held out").write_text(held_out)
    options = ["--precision=bf16", "--new-tokens=0", "--prompt=w1", "--context=32"]
    generate.main([str(out), *options, f"--text={tmp_path / 'held out'}"])
    [perplexity] = re.findall(r"perplexity (\S+)", capsys.readouterr().out)
    assert np.log(float(perplexity)) == pytest.approx(last, rel=0.02)


def test_lora_changes_each_projection_by_a_low_rank_and_nothing_else(tmp_path, command):
    finetune.main([*command, "--lora=2", "--learning-rate=1e-2", f"--out={tmp_path / 'out'}"])
    before, after = (load_checkpoint(tmp_path / name) for name in ("model", "out"))
    assert set(before) == set(after)
    for name, w in before.items():
        if name.endswith("_proj.weight"):
            change = f64(after[name]) - decode_fp8(quantize(w, (128, 128)))
            strengths = np.linalg.svd(change, compute_uv=False)
            assert strengths[2] < 0.05 * strengths[0]
        else:
            np.testing.assert_array_equal(f64(after[name]), f64(w.astype(BF16)))


def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, command, monkeypatch, capsys):
    command += ["--offload", "--scan"]
    finetune.main([*command, f"--out={tmp_path / 'whole'}"])
    real_step, steps = Trainer.step, []

    def step(self, tokens):
        steps.append(tokens)
        if len(steps) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return real_step(self, tokens)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(SystemExit, match=r"Stopped after 2 steps\. The same command resumes"):
        finetune.main([*command, f"--out={tmp_path / 'parts'}"])
    finetune.main([*command, f"--out={tmp_path / 'parts'}"])
    assert len(steps) == 6
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    with pytest.raises(SystemExit, match=r"holds a run with steps 6\. Repeat that"):
        finetune.main([*command, f"--out={tmp_path / 'parts'}", "--steps=7"])


def test_a_killed_run_resumes_from_its_last_save(tmp_path, command, capsys):
    command += ["--steps=30", "--save-minutes=0", "--scan", f"--out={tmp_path / 'out'}"]
    with subprocess.Popen(
        [sys.executable, "-u", finetune.__file__, *command], stdout=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stdout if line.startswith("After 6 steps"))
        process.kill()
    finetune.main(command)
    first, *_, last = map(int, re.findall(r"After (\d+) steps", capsys.readouterr().out))
    assert 6 <= first < last == 30
    assert (tmp_path / "out" / "model.safetensors").exists()


@pytest.fixture
def quick(command, monkeypatch):
    """A command whose steps and evaluations compute nothing."""
    monkeypatch.setattr(Trainer, "step", lambda *_: 1.0)
    monkeypatch.setattr(Trainer, "evaluate", lambda *_: 1.0)
    return [*command, "--precision=bf16", "--scan"]


def test_a_run_is_saved_when_the_reader_of_its_output_ends(tmp_path, quick, monkeypatch, capsys):
    def write(line):
        if line.startswith("After 4"):
            raise BrokenPipeError

    with monkeypatch.context() as patch:
        patch.setattr(finetune.tqdm, "write", write)
        with pytest.raises(SystemExit, match="Stopped after 4 steps"):
            finetune.main([*quick, f"--out={tmp_path / 'out'}"])
    finetune.main([*quick, f"--out={tmp_path / 'out'}"])
    assert re.findall(r"After (\d+) steps", capsys.readouterr().out) == ["4", "6"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), "Try --microbatches"),
        (KeyboardInterrupt(), "Stopped"),
    ],
)
def test_a_run_that_saved_nothing_may_change_its_settings(
    tmp_path, quick, monkeypatch, error, message
):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "evaluate", fail)
        with pytest.raises(SystemExit, match=message):
            finetune.main([*quick, f"--out={tmp_path / 'out'}"])
    finetune.main([*quick, f"--out={tmp_path / 'out'}", "--microbatches=2"])
    assert read_settings(tmp_path / "out" / "run.json")["microbatches"] == 2


def test_a_finished_run_is_never_written_again(tmp_path, quick, rng, capsys):
    quick.append(f"--out={tmp_path / 'out'}")
    finetune.main(quick)
    (tmp_path / "out" / "config.json").write_text("edited")
    shutil.rmtree(tmp_path / "out" / "state")
    (tmp_path / "out" / "state").mkdir()
    before = contents(tmp_path / "out")
    moved = shutil.copytree(tmp_path / "model", tmp_path / "moved")
    finetune.main([str(moved), *quick[1:]])
    assert "already finished" in capsys.readouterr().out
    write_llama(tmp_path / "model", rng)
    with pytest.raises(SystemExit, match="holds a run with another model"):
        finetune.main(quick)
    assert contents(tmp_path / "out") == before


def test_two_runs_cannot_share_a_folder(tmp_path, quick, monkeypatch):
    quick.append(f"--out={tmp_path / 'out'}")
    monkeypatch.setattr(Trainer, "step", lambda *_: finetune.main(quick))
    with pytest.raises(SystemExit, match="another run is using"):
        finetune.main(quick)


def test_another_program_s_record_is_left_alone(tmp_path, quick):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "run.json").write_text('{"steps": 3}')
    with pytest.raises(SystemExit, match="holds no run to resume"):
        finetune.main([*quick, f"--out={tmp_path / 'out'}"])
    assert contents(tmp_path / "out") == {"run.json": b'{"steps": 3}'}


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_model_that_stores_a_head_is_saved_with_a_true_config(tmp_path, quick, factor):
    source = tmp_path / "model"
    tensors = {name: np.array(x) for name, x in load_checkpoint(source).items()}
    tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]
    write_folder(source, tensors, config=read_settings(source / "config.json"))
    finetune.main([*quick, f"--out={tmp_path / 'out'}"])
    assert read_settings(tmp_path / "out" / "config.json")["tie_word_embeddings"] == (factor == 1)
    assert ("lm_head.weight" in load_checkpoint(tmp_path / "out")) == (factor == 2)


def test_it_says_what_it_trains_and_what_it_skips(tmp_path, quick, capsys):
    (tmp_path / "notes").mkdir()
    shutil.copy(tmp_path / "text", tmp_path / "notes")
    (tmp_path / "notes" / "book.docx").write_bytes(b"PK\3\4\0\0")
    finetune.main([*quick, "--text", str(tmp_path / "notes"), "--no-save"])
    printed = capsys.readouterr().out
    assert "Files of text: 1. Skipped as hidden or not text: 1." in printed
    assert f"{tmp_path / 'model'} sees the text" in printed


def test_the_host_never_holds_a_second_copy_of_any_moments(command, monkeypatch):
    real_put, real_step, held = jax.device_put, Trainer.step, []

    def on_host():
        return sum(x.size for x in jax.live_arrays() if x.sharding.memory_kind == "pinned_host")

    def put(*arguments, **options):
        result = real_put(*arguments, **options)
        held.append(on_host())
        return result

    def step(self, tokens):
        held.append(on_host())
        monkeypatch.setattr(jax, "device_put", put)
        return real_step(self, tokens)

    monkeypatch.setattr(Trainer, "step", step)
    finetune.main([*command, "--steps=1", "--precision=bf16", "--scan", "--offload", "--no-save"])
    before, *during = held
    assert 0 < max(during) <= before


def test_each_pass_has_every_sequence_once_in_its_own_order():
    sequences = Sequences(np.arange(10)[:, None], np.zeros((1, 1)), seed=3)
    first, second = np.concatenate([sequences.batch(i, 4) for i in range(5)]).reshape(2, 10)
    assert sorted(first) == sorted(second) == list(range(10))
    assert list(first) != list(second)


def test_held_out_tokens_are_not_trained_on(tmp_path, rng):
    write_llama(tmp_path, rng)
    text = " ".join(f"w{i}" for i in range(64))
    sequences = cut_sequences(text, read_tokenizer(tmp_path), 9, 0)
    assert sequences.training.ravel().tolist() == list(range(50))
    assert sequences.held_out.ravel().tolist() == list(range(50, 60))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out={model}"], "is not empty, and holds no run to resume"),
        (["--out={model}/config.json"], "is not empty, and holds no run to resume"),
        (["--text", "{model}/.."], "is within --text"),
        (["--seq-len=600"], "too little text: 1,000 tokens"),
        (["--seq-len=5000"], "more than the model's max_position_embeddings"),
        (["--text", "{model}/model.safetensors"], "is binary"),
        (["--microbatches=3"], "--microbatches must divide the --batch of 4"),
        (["--out=gs://bucket/run"], "gs://bucket/run is a URL"),
        (["--steps=0"], "--steps must be from 1"),
        (["--learning-rate=nan"], "--learning-rate must be a positive number"),
        (["--learning-rate=1e38", "--no-save"], "is not finite"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, command, options, message, capsys):
    before = contents(tmp_path / "model")
    options = [option.format(model=tmp_path / "model") for option in options]
    with pytest.raises(SystemExit) as stop:
        finetune.main([*command, f"--out={tmp_path / 'out'}", *options])
    assert message in f"{stop.value} {capsys.readouterr().err}"
    assert contents(tmp_path / "model") == before
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [["--random-weights"], ["--lora=4"]], ids=["full", "LoRA"])
def test_transformers_loads_the_model_and_finds_its_loss(tmp_path, command, options, capsys):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    if "--random-weights" in options:  # This kind has biases.
        config = read_settings(tmp_path / "model" / "config.json") | {"model_type": "qwen2"}
        (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    finetune.main([*command, *options, f"--out={tmp_path / 'out'}"])
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True, dtype=torch.float32
    )
    assert not any(report.values())
    tokens = torch.arange(29 * 33, 30 * 33)[None] * 7 % 64
    loss = model(tokens, labels=tokens).loss.item()
    assert loss == pytest.approx(held_out_losses(capsys.readouterr().out)[-1], rel=0.02)
