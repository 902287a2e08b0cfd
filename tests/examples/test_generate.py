import itertools
import json
import os
import re
import shutil
import weakref
from types import SimpleNamespace

import generate as example
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoded import logits_of_steps
from foreign_files import contents, write_folder, write_llama, write_mixture
from inference import attention, speed, tasks
from inference.architecture import Mixture, read_architecture
from inference.experts import route
from inference.layers import feed_forward, linear
from inference.source import (
    encode_prompt,
    find_folder,
    read_settings,
    read_stop_tokens,
    read_tokenizer,
)
from inference.tasks import generate, perplexity
from inference.weights import load_params, random_params, stacked, to_params
from reference import assert_close, assert_same_bits, f64
from reference import decode as decode_fp8

from jaxbf16 import Quantized, load_checkpoint, quantize, save_checkpoint
from jaxbf16.__main__ import main as command_line


@pytest.fixture
def folder(tmp_path, rng):
    write_llama(tmp_path / "wide", rng)
    return tmp_path / "wide"


def architecture(folder):
    return read_architecture(read_settings(folder / "config.json"))


def in_float32(folder):
    model = architecture(folder)
    params = load_params(folder, model, fp8=False, dtype=jnp.float32)
    return model, params._replace(head=params.embedding[::-1])  # a tied head would repeat its input


def texts(model, params, prompts, count, **options):
    with jax.default_matmul_precision("highest"):
        steps = list(generate(model, params, prompts, count, **options))
    return [[new[i] for new in steps if i in new] for i in range(len(prompts))]


def test_generating_and_scoring_agree_with_one_pass_over_the_text(folder):
    (model, params), prompt = in_float32(folder), [5, 9, 2, 40, 17, 33]
    [new] = texts(model, params, [prompt], 8)
    assert texts(model, params, [prompt], 8, stop={new[3]}) == [new[: new.index(new[3])]]
    [logits] = logits_of_steps(model, params, np.array([prompt + new]), [13], 0)
    with jax.default_matmul_precision("highest"):
        scored = perplexity(model, params, prompt + new, context=16)
    assert new == logits[5:].argmax(axis=-1).tolist()
    assert len(set(new)) > 2
    surprise = np.log(np.exp(logits).sum(axis=-1)) - logits[range(13), (prompt + new)[1:]]
    assert scored == pytest.approx(np.exp(surprise.mean()), rel=1e-4)


PROMPTS = [[5, 9, 2], [40], [17, 33, 8, 61, 20, 3, 11]]


@pytest.mark.parametrize(
    ("write", "scan", "temperature"),
    [(write_llama, False, 0), (write_llama, True, 1), (write_mixture, False, 0)],
)
def test_a_batch_gives_each_prompt_what_it_gets_alone(tmp_path, rng, write, scan, temperature):
    write(tmp_path, rng)
    model, params = in_float32(tmp_path)
    params = stacked(params) if scan else params
    together = texts(model, params, PROMPTS, 6, temperature=temperature, seed=4)
    assert len(set(map(tuple, together))) == 3
    for i, prompt in enumerate(PROMPTS):
        assert texts(model, params, [prompt], 6, temperature=temperature, seed=4 + i) == [
            together[i]
        ]


@pytest.mark.parametrize("write", [write_llama, write_mixture])
def test_padding_changes_no_bit_in_fp8(tmp_path, rng, write):
    write(tmp_path, rng)
    model, tokens = architecture(tmp_path), rng.integers(64, size=(2, 12))
    params = load_params(tmp_path, model, fp8=True)
    other = np.concatenate([tokens[:, :5], 63 - tokens[:, 5:]], axis=1)
    first, second = (logits_of_steps(model, params, own, [3, 10], 2) for own in (tokens, other))
    np.testing.assert_array_equal(first[0], second[0])
    assert not np.array_equal(first[1], second[1])


def test_each_sequence_stops_by_itself(folder):
    model, params = in_float32(folder)
    whole = texts(model, params, PROMPTS, 8, temperature=2)
    stop = {whole[0][2], whole[1][0]}
    expected = [list(itertools.takewhile(lambda token: token not in stop, own)) for own in whole]
    assert len(set(map(len, expected))) == 3
    assert texts(model, params, PROMPTS, 8, temperature=2, stop=stop) == expected


def test_steps_are_launched_ahead_until_all_have_stopped(folder, monkeypatch):
    (model, params), compile_steps, launches = in_float32(folder), tasks.compile_steps, []

    def counted(*arguments):
        steps = compile_steps(*arguments)
        return lambda *operands: launches.append(1) or steps(*operands)

    monkeypatch.setattr(tasks, "compile_steps", counted)
    monkeypatch.setattr(tasks, "steps_per_launch", lambda: 2)
    seen = [(new[0], len(launches)) for new in generate(model, params, [[5]], 8, temperature=2)]
    tokens, launched = zip(*seen, strict=True)
    assert launched == (1, 3, 3, 4, 4, 5, 5, 5)  # The first launch only warms up.
    launches.clear()
    assert len(list(generate(model, params, [[5]], 60, temperature=2, stop={tokens[1]}))) == 1
    assert len(launches) == 3


@pytest.mark.parametrize("count", [1, 2, 9, 10])
def test_the_steps_in_a_launch_do_not_change_the_text(folder, monkeypatch, count):
    model, params = in_float32(folder)

    def in_launches_of(steps):
        monkeypatch.setattr(tasks, "steps_per_launch", lambda: steps)
        return texts(model, params, PROMPTS, count, temperature=2)

    together = in_launches_of(8)
    assert together == in_launches_of(1)
    assert set(map(len, together)) == {count}


def test_the_speed_leaves_out_the_first_tokens_and_stopped_sequences(monkeypatch):
    now = [0.0]

    def steps():
        for now[0], running in [(100.0, 3), (100.25, 3), (100.5, 1)]:
            yield dict.fromkeys(range(running), 0)
        now[0] = 200.0

    monkeypatch.setattr(speed.time, "perf_counter", lambda: now[0])
    stopwatch = speed.Stopwatch()
    assert list(map(len, stopwatch.timed(steps()))) == [3, 3, 1]
    assert str(stopwatch) == "decoded 8.0 tokens a second, in 2 steps of 250.00 ms"


def test_the_program_prints_a_batch_as_it_does_each_prompt(folder, capsys):
    def lines(*options):
        example.main(
            [str(folder), "--precision=bf16", "--score-tokens=0", "--new-tokens=5", *options]
        )
        return capsys.readouterr().out.splitlines()[1:]

    first, second, rate = lines("--prompt=w1 w2 w3", "--prompt=w9", "--no-scan")
    assert first == f"[1] {lines('--prompt=w1 w2 w3')[0]}"
    assert second == f"[2] {lines('--prompt=w9')[0]}"
    assert re.fullmatch(r"decoded \S+ tokens a second, in 4 steps of \S+ ms", rate)


def test_random_weights_are_timed_from_a_config_and_never_stop(tmp_path, rng, capsys):
    write_mixture(tmp_path, rng, eos_token_id=list(range(64)))
    (tmp_path / "model.safetensors").unlink()
    options = ["--random-weights", "--precision=fp8", "--cached=20", "--batch=3", "--new-tokens=3"]
    example.main([str(tmp_path), *options])
    [(rate, time)] = re.findall(r"decoded (\S+) .* in 2 steps of (\S+) ms", capsys.readouterr().out)
    assert float(rate.replace(",", "")) * float(time.replace(",", "")) == pytest.approx(
        3000, rel=0.1
    )


@pytest.mark.parametrize("fp8", [False, True])
def test_random_weights_are_laid_out_as_loaded_ones(tmp_path, rng, fp8):
    write_mixture(tmp_path, rng)
    model = architecture(tmp_path)
    both = random_params(model, 0, fp8=fp8), load_params(tmp_path, model, fp8=fp8)
    drawn, loaded = (jax.tree.map(lambda x: (x.shape, x.dtype), params) for params in both)
    assert repr(drawn) == repr(loaded)


@pytest.mark.parametrize("normalized", [False, True])
def test_the_router_takes_the_likeliest_and_the_first_of_equals(rng, normalized):
    logits = rng.integers(-3, 3, size=(2, 5, 16)).astype(np.float32)
    experts, weights = route(Mixture(16, 4, 1, normalized, ()), jnp.asarray(logits), jnp.eye(16))
    order = np.argsort(-logits, kind="stable")[..., :4]
    top = np.exp(np.take_along_axis(logits, order, -1))
    np.testing.assert_array_equal(experts, order)
    assert_close(
        weights, top / (top if normalized else np.exp(logits)).sum(-1, keepdims=True), 1e-6
    )


@pytest.mark.parametrize("fp8", [False, True])
def test_a_nan_in_the_router_reaches_the_result(tmp_path, rng, fp8):
    write_mixture(tmp_path, rng, num_experts_per_tok=1)
    model = architecture(tmp_path)
    layer = load_params(tmp_path, model, fp8=fp8).layers[1]
    layer["mlp.gate.weight"] = layer["mlp.gate.weight"].at[7, 0].set(jnp.nan)
    x = jnp.asarray(rng.normal(size=(1, 3, 192)), jnp.bfloat16)
    assert np.isnan(f64(jax.jit(feed_forward, static_argnums=0)(model, layer, x))).all()


@pytest.mark.parametrize("tokens", [1, 600])
@pytest.mark.parametrize(("fp8", "bound"), [(False, 1e-5), (True, 0.06)])
def test_a_layer_of_experts_against_numpy(tmp_path, rng, tokens, fp8, bound):
    tensors, x = write_mixture(tmp_path, rng), rng.normal(size=(tokens, 192)).astype(np.float32)

    def weight(name):
        w = tensors[f"model.layers.1.mlp.{name}.weight"]
        return decode_fp8(quantize(w, (128, 128))) if fp8 and "_proj" in name else f64(w)

    shares = np.exp(x @ weight("gate").T)
    shares *= shares >= np.sort(shares)[:, -2:-1]
    expected = np.zeros(x.shape)
    for i, share in enumerate(shares.T / shares.sum(axis=1)):
        gate, up, down = (weight(f"experts.{i}.{name}_proj").T for name in ("gate", "up", "down"))
        expected += share[:, None] * ((x @ gate) / (1 + np.exp(-x @ gate)) * (x @ up) @ down)
    model = architecture(tmp_path)
    layer = load_params(tmp_path, model, fp8=fp8, dtype=jnp.float32).layers[1]
    assert isinstance(layer["mlp.experts.up_proj.weight"], Quantized) == fp8
    with jax.default_matmul_precision("highest"):
        found = jax.jit(feed_forward, static_argnums=0)(model, layer, x[None])
    assert_close(found[0], expected, bound)


def fused(tensors, module="model.layers.1.mlp.experts"):
    """With the experts as Transformers 5 holds them."""
    gate, up, down = (
        np.stack([tensors[f"{module}.{i}.{name}_proj.weight"] for i in range(8)])
        for name in ("gate", "up", "down")
    )
    stacks = {"gate_up_proj": np.concatenate([gate, up], axis=1), "down_proj": down}
    others = {name: jnp.asarray(x) for name, x in tensors.items() if module not in name}
    return others | {f"{module}.{name}": quantize(w, (128, 128)) for name, w in stacks.items()}


@pytest.mark.optimized
def test_fused_fp8_experts_equal_separate_ones(tmp_path, rng):
    save_checkpoint(tmp_path / "fused", fused(write_mixture(tmp_path, rng)))
    model = architecture(tmp_path)
    ours, theirs = (
        load_params(f, model, fp8=True).layers[1] for f in (tmp_path, tmp_path / "fused")
    )
    for name in ("gate", "up", "down"):
        jax.tree.map(
            assert_same_bits, *(own[f"mlp.experts.{name}_proj.weight"] for own in (ours, theirs))
        )

    tensors = fused(write_mixture(tmp_path, rng, hidden=64))
    with pytest.raises(ValueError, match="FP8 blocks that span gate and up"):
        to_params(tensors, architecture(tmp_path), fp8=True)


def test_loading_frees_each_layer_s_experts_before_the_next(tmp_path, rng):
    write_mixture(tmp_path, rng)
    tensors = load_checkpoint(tmp_path)
    parts, alive = [weakref.ref(x) for name, x in tensors.items() if ".experts." in name], []

    class Watched(dict):
        def pop(self, name, *default):
            if name == "model.layers.1.input_layernorm.weight":
                alive.extend(part() is not None for part in parts)
            return super().pop(name, *default)

    tensors = Watched(tensors)
    to_params(tensors, architecture(tmp_path), fp8=True)
    assert alive == [False] * 24


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: None, r"lacks the tensor 'model.layers.1.mlp.experts.5.up_proj.weight'"),
        (lambda w: w.T, r"experts.5.up_proj.weight' has shape \(192, 128\)"),
        (lambda w: quantize(w, (128, 128)), "experts' mixes float32 and float8_e4m3fn"),
    ],
)
def test_a_bad_expert_is_named(tmp_path, rng, change, message):
    write_mixture(tmp_path, rng)
    tensors, name = load_checkpoint(tmp_path), "model.layers.1.mlp.experts.5.up_proj.weight"
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed
    with pytest.raises(ValueError, match=message):
        to_params(tensors, architecture(tmp_path), fp8=True)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"num_experts": None}, [], "lacks 'num_experts'"),
        ({"num_local_experts": 1}, [], "num_experts_per_tok 2 exceeds num_local_experts 1"),
        ({"num_experts": 4}, [], "has shape (8, 192), but config.json implies (4, 192)"),
        ({"mlp_only_layers": "0"}, [], "mlp_only_layers must list layers' numbers, got '0'"),
        ({"decoder_sparse_step": 0}, [], "decoder_sparse_step must be a positive number"),
        ({"num_key_value_heads": 4}, [], "num_key_value_heads 4 must divide num_attention_heads 6"),
        ({}, ["--prompt=w1", "--prompt="], "prompt 2 is empty"),
        ({}, ["--prompt="], "the prompt is empty"),
        ({}, ["--prompt=w1", "--prompt=" + "w1 " * 2040], "2072 tokens are more than the model's"),
        ({}, ["--cached=2040"], "2072 tokens are more than the model's"),
        ({}, ["--cached=0"], "--cached must be at least 1"),
        ({}, ["--cached=8", "--batch=0"], "--batch must be at least 1"),
        ({}, ["--cached=8", "--new-tokens=1"], "--new-tokens must be at least 2"),
        ({}, ["--cached=8", "--prompt=w1"], "takes no --prompt"),
        ({}, ["--batch=2"], "--batch goes with --cached"),
    ],
)
def test_bad_input_is_named(tmp_path, rng, settings, options, message, capsys):
    write_mixture(tmp_path, rng, **settings)
    with pytest.raises(SystemExit) as stop:
        example.main([str(tmp_path), *options])
    assert message in f"{stop.value} {capsys.readouterr().err}"


@pytest.mark.parametrize(
    ("kind", "capability", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "9.0", True),
        ("NVIDIA B200", "10.0", True),
        ("NVIDIA GeForce RTX 2080 Ti", "7.5", False),
        ("AMD Instinct MI300X", "gfx942", False),
    ],
)
def test_only_gpus_that_have_cudnn_s_attention_take_it(monkeypatch, kind, capability, expected):
    q, device = jnp.zeros(64, jnp.bfloat16), SimpleNamespace(device_kind=kind)
    device.compute_capability = capability
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: [device])
    assert attention._has_cudnn(q) == expected


@pytest.mark.parametrize("platform", ["any", pytest.param("cudnn", marks=pytest.mark.gpu)])
def test_cudnn_s_form_of_attention_agrees_with_the_products(rng, monkeypatch, platform):
    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape), jnp.bfloat16)

    lengths, q = jnp.asarray(rng.integers(127, size=32), jnp.int32), normal(32, 1, 8, 128)
    past = attention.Past(normal(32, 2, 128, 128), normal(32, 2, 128, 128))
    operands = lengths, q, normal(32, 1, 2, 128), normal(32, 1, 2, 128), past, ()
    real, kernels = jax.nn.dot_product_attention, []

    def noted(*arguments, implementation, **options):
        kernels.append(implementation)
        with jax.numpy_dtype_promotion("standard"):
            return real(
                *arguments, implementation=None if platform == "any" else implementation, **options
            )

    monkeypatch.setattr(jax.nn, "dot_product_attention", noted)
    monkeypatch.setattr(attention, "_has_cudnn", lambda _: False)
    expected, _ = attention.attend_to_past(*operands)
    monkeypatch.setattr(attention, "_has_cudnn", lambda _: True)
    found, _ = attention.attend_to_past(*operands)
    assert kernels == ["cudnn"]
    assert_close(found, f64(expected), 0.01)


@pytest.mark.optimized
@pytest.mark.parametrize("write", [write_llama, write_mixture])
def test_an_fp8_checkpoint_equals_a_wide_one_quantized_on_load(tmp_path, rng, write):
    write(folder := tmp_path / "wide", rng)
    command_line(["convert", str(folder), str(tmp_path / "fp8")])
    ours, stored = (load_params(f, architecture(f), fp8=True) for f in (folder, tmp_path / "fp8"))
    assert sum(isinstance(x, Quantized) for layer in stored.layers for x in layer.values()) == 14
    jax.tree.map(assert_same_bits, ours, stored)


def test_layers_that_differ_in_their_fp8_dtype_are_scanned_apart(folder):
    tensors, name = load_checkpoint(folder), "model.layers.{}.self_attn.o_proj.weight".format
    for i, dtype in enumerate([jnp.float8_e4m3fn, jnp.float8_e5m2]):
        tensors[name(i)] = quantize(tensors[name(i)], (128, 128), dtype=dtype)
    stacks = stacked(to_params(tensors, architecture(folder), fp8=True)).layers
    dtypes = [stack["self_attn.o_proj.weight"].values.dtype for stack in stacks]
    assert dtypes == [jnp.float8_e4m3fn, jnp.float8_e5m2]


def test_an_outlier_in_the_inputs_loses_nothing_to_fp8(folder, rng):
    x = rng.normal(size=(32, 128)).astype(np.float32)
    x[:, 7] = rng.uniform(100, 1000, size=32)
    y = linear(architecture(folder), jnp.asarray(x), quantize(jnp.eye(128), (128, 128)))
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


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_user_s_share_of_memory_is_the_only_one(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: "0.5"})
    monkeypatch.setattr(example, "run", lambda _: None)
    monkeypatch.setattr(example, "parse_arguments", lambda _: None)
    example.main([])
    assert os.environ == {name: "0.5"}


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
