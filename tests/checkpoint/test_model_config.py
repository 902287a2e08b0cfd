"""What a saved config keeps of the one that was given."""

import json

import numpy as np
import pytest
from reference import F32, TILE, quantize, random_quantized

from jaxbf16 import load_checkpoint, save_checkpoint

KEY = "quantization_config"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MATRIX = np.ones((8, 8), F32)
Q = quantize(MATRIX, TILE)


@pytest.fixture
def saved(tmp_path):
    def saved(tensors, config):
        save_checkpoint(tmp_path, tensors, config=config)
        assert load_checkpoint(tmp_path).keys() == tensors.keys()
        return json.loads((tmp_path / "config.json").read_text())

    return saved


def test_ue8m0_is_kept_while_every_scale_is_a_power_of_two(saved, rng):
    settings = saved({"a.weight": Q}, {KEY: FP8 | {"scale_fmt": "ue8m0", "note": 1}})[KEY]
    assert (settings["scale_fmt"], settings["note"]) == ("ue8m0", 1)
    assert saved({"b.weight": Q, "wide": 3 * MATRIX}, None)[KEY]["scale_fmt"] == "ue8m0"
    full = random_quantized(rng, (8, 8), TILE)
    assert "scale_fmt" not in saved({"a.weight": full, "b.weight": Q}, None)[KEY]


def test_the_settings_of_another_scheme_are_dropped(saved):
    for old in ({"quant_method": "awq"}, {"quant_method": "fp8"}):
        assert "per_tensor" not in saved({"a.weight": Q}, {KEY: old | {"per_tensor": True}})[KEY]


def test_static_activations_are_kept_while_they_have_their_scales(saved):
    tensors, config = {"a.weight": Q, "a.input_scale": F32.type(1)}, {"activation_scheme": "static"}
    assert saved(tensors, {KEY: FP8 | config})[KEY]["activation_scheme"] == "static"
    assert saved(tensors | {"b.weight": Q}, None)[KEY]["activation_scheme"] == "dynamic"


def test_listed_modules_are_kept_while_they_are_wide(saved):
    tensors = {"m.0.attn.q_proj.weight": Q, "m.1.attn.q_proj.weight": MATRIX}
    true = ["proj_out", "m.1", "m.1.attn.qkv_proj", "visual.*"]
    false = ["m.0", "q_proj", "m.0.attn.qkv_proj", "m.*.attn", "*visual*", "m.1*"]
    old = FP8 | {"modules_to_not_convert": true + false, "modules_to_convert": ["q_proj", "ngram"]}
    settings = saved(tensors, {KEY: old})[KEY]
    assert set(settings["ignored_layers"]) == {*true, "lm_head", "m.1.attn.q_proj"}
    assert settings["modules_to_convert"] == ["q_proj"]


def test_nested_settings_follow_the_tensors(saved):
    codec = {KEY: {"codebooks": 4}}
    config = {"text_config": {KEY: FP8 | {"scale_fmt": "ue8m0"}, "width": 8}, "codec": codec}
    config = saved({"a.weight": Q}, config | {"compression_config": {"quant_method": "awq"}})
    assert config[KEY]["scale_fmt"] == "ue8m0"
    assert config == {
        "text_config": {KEY: config[KEY], "width": 8},
        "codec": codec,
        KEY: config[KEY],
    }
    assert saved({"a.weight": MATRIX}, None) == {"text_config": {"width": 8}, "codec": codec}


def test_the_format_of_experts_follows_the_tensors(saved):
    expert, old = "0.experts.0.w1.weight", {"expert_dtype": "fp4"}
    config = saved({expert: Q}, old | {KEY: FP8 | old})
    assert config["expert_dtype"] == config[KEY]["expert_dtype"] == "fp8"
    assert "expert_dtype" not in json.dumps(saved({expert: MATRIX, "a.weight": Q}, None))


@pytest.mark.parametrize(("model", "expected"), [("gpt2", True), ("falcon", True), ("llama", None)])
def test_transformers_is_told_to_dequantize_what_it_cannot_hold_in_fp8(saved, model, expected):
    assert saved({"a.weight": Q}, {"model_type": model})[KEY].get("dequantize") is expected


@pytest.mark.parametrize(
    ("model", "wide", "quantized", "expected"),
    [
        ("llama", "proj.weight", "0.q_proj.weight", ["lm_head", "proj(?=[.]|$)"]),
        ("llama", "0.wkv.weight", "0.wkv_b.weight", ["0.wkv(?=[.]|$)", "lm_head"]),
        ("llama", "vit.h.0.qkv.weight", "0.up.weight", ["lm_head", "vit.h", "vit.h.0.qkv"]),
        ("bert", "cls.predictions.bias", "0.up.weight", ["cls.predictions", "lm_head"]),
        ("whisper", "positions", "0.up.weight", ["lm_head", "proj_out"]),
    ],
)
def test_transformers_list_covers_just_the_wide_layers(saved, model, wide, quantized, expected):
    tensors = {wide: MATRIX[0] if "bias" in wide else MATRIX, quantized: Q}
    for config in ({"model_type": model}, None):
        assert saved(tensors, config)[KEY]["modules_to_not_convert"] == expected


def test_a_module_that_holds_others_is_not_listed_for_a_table_of_its_own(saved):
    tensors = {"compressor.ape": MATRIX, "compressor.wkv.weight": MATRIX, "up.weight": Q}
    assert saved(tensors, {})[KEY]["modules_to_not_convert"] == ["compressor.wkv", "lm_head"]


@pytest.mark.parametrize("weight", [Q, MATRIX], ids=["fp8", "wide"])
def test_other_settings_with_like_names_are_kept(saved, weight):
    config = {
        "optimizer": {"store_dtype": "int8"},
        "cache": {"quantization": {"bits": 8}},
        "text_config": {KEY: None},
        "quantization": {"quant_method": None},
        "expert_dtype": "bf16",
    }
    assert config.items() <= saved({"a.weight": weight}, config).items()
