"""The forms in which public models store blockwise FP8, and those that must be refused by name."""

import json

import ml_dtypes
import numpy as np
import pytest
from foreign_files import INDEX, write_folder
from reference import F32, TILE, assert_same_bits, assert_same_quantized, quantize

from jaxbf16 import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.optimized

KEY = "quantization_config"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MISTRAL = {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK", "block_size_out": 128}
Q = quantize(np.outer(np.arange(200), np.arange(384)).astype(F32), TILE)
E8M0 = Q.scales.astype(ml_dtypes.float8_e8m0fnu)
PACKED = {"experts.0.weight": np.ones((8, 16), np.int8), "experts.0.scale": E8M0}


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


@pytest.mark.parametrize(
    ("name", "scales", "config"),
    [
        ("scale", E8M0, {KEY: FP8 | {"scale_fmt": "ue8m0"}, "expert_dtype": "fp8"}),
        ("scale", Q.scales, None),
        ("qscale_weight", Q.scales.astype(ml_dtypes.bfloat16), None),
        ("weight_scale_inv", Q.scales, {"text_config": {KEY: FP8}}),
        (
            "weight_scale",
            Q.scales[:, None, :, None],
            {KEY: {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}},
        ),
        (
            "weight_scale",
            Q.scales,
            {KEY: quark(dtype="fp8_e4m3", qscheme="per_block", block_size=[128, 128])},
        ),
    ],
)
def test_dialects(tmp_path, name, scales, config):
    tensors = {"up.weight": Q.values, f"up.{name}": scales, "norm.scale": np.ones(2, F32)}
    loaded = load_checkpoint(write_folder(tmp_path, tensors, config=config))
    assert set(loaded) == {"up.weight", "norm.scale"}
    assert_same_quantized(loaded["up.weight"], Q)


def test_mistrals_own_files(tmp_path):
    write_folder(tmp_path, {"up.weight": Q.values}, {"up.qscale_weight": Q.scales})
    index = (tmp_path / INDEX).read_text().replace("model-", "consolidated-")
    for file in list(tmp_path.iterdir()):
        file.rename(file.with_name(file.name.replace("model", "consolidated")))
    (tmp_path / "consolidated.safetensors.index.json").write_text(index)
    params = tmp_path / "params.json"
    params.write_text(json.dumps({"quantization": MISTRAL | {"block_size_in": 128}}))
    assert_same_quantized(load_checkpoint(tmp_path)["up.weight"], Q)
    params.write_text(json.dumps({"quantization": MISTRAL | {"block_size_in": 150}}))
    with pytest.raises(ValueError, match=r"params.json declares a block size of \[128, 150\]"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("config", {KEY: FP8, "expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        ("config", {KEY: FP8 | {"expert_dtype": "fp4"}}, "expert_dtype 'fp4'"),
        ("config", {KEY: FP8 | {"store_dtype": "mxfp4"}}, "store_dtype 'mxfp4'"),
        ("config", {"text_config": {KEY: {"quant_method": "awq"}}}, ".* 'awq'"),
        ("config", {"a": {"b": {KEY: {"quant_method": "fp8"}}}}, "per-tensor FP8"),
        ("config", {"compression_config": {"quant_method": "gptq"}}, ".* 'gptq'"),
        ("config", {"quantization": {"bits": 4, "group_size": 64}}, "4-bit weights"),
        ("config", {KEY: quark(dtype="fp4", qscheme="per_group")}, "quark's fp4"),
        ("hf_quant_config", {"quantization": {"quant_algo": "NVFP4"}}, ".* 'NVFP4'"),
    ],
)
def test_other_schemes_are_named_wherever_they_are_declared(tmp_path, file, content, name):
    write_folder(tmp_path, {"up.weight": Q.values, "up.weight_scale": Q.scales})
    (tmp_path / f"{file}.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"{file}.json declares {name}"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("others", "config"), [({"up.weight": Q.values, "up.scale": E8M0}, None), ({}, {KEY: FP8})]
)
def test_packed_experts_that_no_setting_declares(tmp_path, others, config):
    with pytest.raises(ValueError, match=r"'experts\.0\.weight' in .* looks like packed FP4"):
        load_checkpoint(write_folder(tmp_path, PACKED | others, config=config))


def test_what_the_first_release_could_store_still_opens(tmp_path):
    stale = {"expert_dtype": "fp4", "text_config": {KEY: {"quant_method": "awq"}}}
    ours = FP8 | {"fmt": "e4m3", "activation_scheme": "dynamic"}
    ours |= {"modules_to_not_convert": ["lm_head"], "ignored_layers": ["lm_head"]}
    plain = {"up.scale": 3 * Q.scales, "table.weight": np.ones((8, 8), np.int8)}
    tensors = {"up.weight": Q.values, "up.weight_scale_inv": Q.scales, **plain}
    loaded = load_checkpoint(write_folder(tmp_path, tensors, config=stale | {KEY: ours}))
    assert_same_quantized(loaded.pop("up.weight"), Q)
    assert loaded.keys() == plain.keys()
    loaded = load_checkpoint(write_folder(tmp_path, {"up.weight": Q.scales}, config=stale))
    assert_same_bits(loaded["up.weight"], Q.scales)


def test_stale_settings_say_nothing_of_integers_that_are_no_weights(tmp_path):
    stale, integers = {"text_config": {KEY: {"quant_method": "awq"}}}, np.ones((4, 2), np.uint8)
    loaded = load_checkpoint(write_folder(tmp_path, {"position_ids": integers}, config=stale))
    assert_same_bits(loaded["position_ids"], integers)
    for name in ("up.qweight", "up.weight_packed"):
        with pytest.raises(ValueError, match=f"'awq' for '{name}'"):
            load_checkpoint(write_folder(tmp_path, {name: integers}, config=stale))


@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("params.json", {"qformat_weight": "fp8_e4m3"}, "consolidated.safetensors"),
        ("hf_quant_config.json", {"quant_algo": "NVFP4"}, "model.safetensors"),
    ],
)
def test_what_is_saved_beside_another_schemes_settings_opens(tmp_path, file, settings, name):
    (tmp_path / file).write_text(json.dumps({"quantization": settings}))
    save_checkpoint(tmp_path / name, {"up.weight": Q})
    assert_same_quantized(load_checkpoint(tmp_path)["up.weight"], Q)
