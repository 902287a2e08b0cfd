import functools
import json
import re
import shutil
from types import SimpleNamespace

import generate as example
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from foreign_files import contents, write_folder, write_llama
from inference.architecture import read_architecture
from inference.model import decode, empty_cache, linear, to_logits
from inference.source import (
    encode_prompt,
    find_folder,
    read_settings,
    read_stop_tokens,
    read_tokenizer,
)
from inference.tasks import generate, perplexity
from inference.weights import load_params
from reference import assert_same_bits, f64

from jaxbf16 import Quantized, quantize
from jaxbf16.__main__ import main as command_line


@pytest.fixture
def folder(tmp_path, rng):
    write_llama(tmp_path / "wide", rng)
    return tmp_path / "wide"


def architecture(folder):
    return read_architecture(read_settings(folder / "config.json"))


@functools.partial(jax.jit, static_argnames="model")
def all_logits(model, params, tokens):
    hidden, _ = decode(model, params, tokens, empty_cache(model, params, len(tokens)))
    return to_logits(params, hidden)


def test_generating_and_scoring_agree_with_one_pass_over_the_text(folder):
    model, prompt = architecture(folder), [5, 9, 2, 40, 17, 33]
    params = load_params(folder, model, fp8=False, dtype=jnp.float32)
    params = params._replace(head=params.embedding[::-1])  # a tied head would repeat its input
    with jax.default_matmul_precision("highest"):
        new = list(generate(model, params, prompt, 8))
        assert list(generate(model, params, prompt, 8, stop={new[3]})) == new[: new.index(new[3])]
        logits = f64(all_logits(model, params, np.int32(prompt + new)))[:-1]
        scored = perplexity(model, params, prompt + new, context=16)
    assert new == logits[5:].argmax(axis=-1).tolist()
    assert len(set(new)) > 2
    surprise = np.log(np.exp(logits).sum(axis=-1)) - logits[range(13), (prompt + new)[1:]]
    assert scored == pytest.approx(np.exp(surprise.mean()), rel=1e-4)


@pytest.mark.optimized
def test_an_fp8_checkpoint_equals_a_wide_one_quantized_on_load(tmp_path, folder):
    command_line(["convert", str(folder), str(tmp_path / "fp8")])
    ours, stored = (load_params(f, architecture(f), fp8=True) for f in (folder, tmp_path / "fp8"))
    assert sum(isinstance(x, Quantized) for x in stored.layers[0].values()) == 7
    jax.tree.map(assert_same_bits, ours, stored)


def test_an_outlier_in_the_inputs_loses_nothing_to_fp8(rng):
    x = rng.normal(size=(32, 128)).astype(np.float32)
    x[:, 7] = rng.uniform(100, 1000, size=32)
    y = linear(jnp.asarray(x), quantize(jnp.eye(128), (128, 128)))
    np.testing.assert_allclose(f64(y)[:, 7], x[:, 7], rtol=2**-8)


def test_the_program_on_a_checkpoint_with_one_wide_layer(tmp_path, folder, rng, capsys):
    command_line(["convert", str(folder), str(tmp_path / "fp8"), "--skip=layers.0"])
    (tmp_path / "text").write_text(" ".join(f"w{i}" for i in rng.integers(64, size=65)))
    capsys.readouterr()
    options = ["--prompt=w1", "--new-tokens=4", "--temperature=1", "--context=32"]
    example.main([str(tmp_path / "fp8"), f"--text={tmp_path / 'text'}", *options])
    out = capsys.readouterr().out
    assert len(re.findall(r"w\d+", out)) == 8
    wide, narrow = map(float, re.findall(r"perplexity (\S+) on 64 tokens, in windows of 32", out))
    assert 0 < abs(narrow / wide - 1) < 0.03


def test_settings_with_a_decimal_point_or_null(tmp_path, rng, folder):
    write_llama(tmp_path, rng, hidden_size=192.0, head_dim=None, rope_theta=None, eos_token_id=2.0)
    assert repr(architecture(tmp_path)) == repr(architecture(folder))
    assert (read_stop_tokens(folder), read_stop_tokens(tmp_path)) == (set(), {2})
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 5]}')
    assert read_stop_tokens(tmp_path) == {0, 2, 5}


def test_chat_templates(folder):
    def encode(chat=True):
        return encode_prompt(folder, read_tokenizer(folder), "w7 w8", chat=chat)

    assert encode() == [7, 8]
    template = "{{ bos_token }} {{ messages[0].content }}{{ ' w3' if add_generation_prompt }}"
    settings = {"chat_template": template, "bos_token": {"content": "w1"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert (encode(), encode(chat=False)) == ([1, 7, 8, 3], [7, 8])
    (folder / "chat_template.jinja").write_text("{{ raise_exception('no system turn') }}")
    with pytest.raises(ValueError, match="no system turn"):
        encode()


def test_a_tokenizer_and_a_template_saved_by_a_windows_editor(folder):
    tokenizer, template = folder / "tokenizer.json", folder / "chat_template.jinja"
    tokenizer.write_text(tokenizer.read_text(), "utf-8-sig")
    template.write_text("w1 {{ messages[0].content }}", "utf-8-sig")
    assert encode_prompt(folder, read_tokenizer(folder), "w7", chat=True) == [1, 7]
    template.write_text("w1", "utf-16")
    with pytest.raises(ValueError, match=r"chat_template\.jinja must be saved as UTF-8"):
        encode_prompt(folder, read_tokenizer(folder), "w7", chat=True)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_only_the_start_of_a_text_is_encoded_however_it_was_saved(tmp_path, encoding, newline):
    def encode(text):
        assert len(text) < 10_000
        return SimpleNamespace(ids=list(text))

    line = "Zoë's café is open.\n"
    (tmp_path / "text").write_text(line * 1000, encoding, newline=newline)
    tokens = example.tokens_to_score(tmp_path / "text", SimpleNamespace(encode=encode), 39)
    assert "".join(tokens) == line * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "model_type 'gemma' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type 'yarn' is not supported"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "lacks 'factor'"),
        ({"hidden_size": "192"}, "hidden_size must be a positive number, got '192'"),
        ({"rope_theta": float("nan")}, "rope_theta must be a positive number, got nan"),
        ({"num_hidden_layers": 1.5}, "num_hidden_layers must be a whole number"),
        ({"sliding_window": 16}, "sliding_window of 16"),
        ({"tie_word_embeddings": False}, "lacks the tensor 'lm_head.weight'"),
        ({"intermediate_size": 128}, r"gate_proj.weight' has shape \(256, 192\)"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, rng, settings, message):
    write_llama(tmp_path, rng, **settings)
    with pytest.raises(SystemExit, match=message):
        example.main([str(tmp_path)])


def test_no_tensor_is_ignored(tmp_path, rng):
    write_folder(tmp_path, write_llama(tmp_path, rng) | {"model.norm.bias": np.ones(192)})
    with pytest.raises(SystemExit, match=r"not supported, such as 'model\.norm\.bias'"):
        example.main([str(tmp_path)])


@pytest.mark.parametrize("shards", [1, 2])
def test_a_hub_that_serves_files_but_lists_none(tmp_path, monkeypatch, shards):
    tensors = [{f"{i}.weight": np.ones(2, np.float32)} for i in range(shards)]
    hub, cache = write_folder(tmp_path / "hub", *tensors, config={}), tmp_path / "cache"
    (hub / "tokenizer.json").write_text("{}")
    cache.mkdir()

    def download(repository, file):
        assert repository == "owner/model"
        if not (hub / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return shutil.copy(hub / file, cache)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert contents(find_folder("owner/model")) == contents(hub)
    with pytest.raises(ValueError, match="is a URL"):
        find_folder("gs://bucket/model")
