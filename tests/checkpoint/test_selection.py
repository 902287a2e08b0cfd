"""Which weights `convert` quantizes, for names as public models store them."""

from pathlib import Path

import numpy as np
import pytest
from reference import BF16

from jaxbf16._checkpoint.selection import Options, reasons_to_stay_wide
from jaxbf16._checkpoint.tensor_file import Stored

KNOWN = "model.layers.9.mlp.down_proj"
FP8 = """
    model.layers.0.self_attn.q_proj model.layers.0.self_attn.kv_a_proj_with_mqa
    model.layers.0.self_attn.indexer.wq_b model.layers.0.mlp.experts.7.gate_proj
    model.layers.0.mlp.shared_experts.up_proj model.layers.0.block_sparse_moe.experts.0.w2
    model.layers.0.self_attn.1.q_b_proj model.layers.0.linear_attn.in_proj_qkv
    model.language_model.layers.0.mlp.gate_up_proj language_model.model.layers.0.self_attn.o_proj
    backbone.layers.0.mixer.in_proj backbone.layers.1.mixer.experts.0.up_proj
    layers.0.attn.wo_a layers.0.ffn.shared_experts.w3 layers.0.attention.wo layers.0.experts.3.w1
    gpt_neox.layers.0.attention.query_key_value transformer.h.0.mlp.c_fc model.decoder.layers.0.fc1
    transformer.h.0.multi_head_attention.Wq bert.encoder.layer.0.attention.output.dense
    encoder.block.0.layer.0.SelfAttention.q encoder.block.0.layer.1.DenseReluDense.wi_0
"""
WIDE = """
    backbone.layers.1.mixer.gate model.layers.0.mlp.gate layers.0.ffn.gate layers.0.gate
    model.layers.0.mlp.gate.router_mlp.fc1 model.layers.0.mlp.shared_expert_gate
    layers.2.attn.compressor.wkv layers.2.attn.indexer.compressor.wgate
    model.layers.2.self_attn.compressor.kv_proj model.layers.2.self_attn.compressor.gate_proj
    model.layers.0.self_attn.indexer.weights_proj model.layers.61.eh_proj mtp.fc
    model.layers.61.shared_head.head model.layers.61.embed_tokens
    model.layers.0.linear_attn.in_proj_a model.layers.0.linear_attn.in_proj_ba
    backbone.layers.0.mixer.dt_proj backbone.layers.0.mixer.x_proj
    model.layers.0.altup.correction_coefs model.layers.0.per_layer_input_gate
    model.visual.blocks.0.attn.qkv model.visual.merger.mlp.0 multi_modal_projector.linear_1
    vision_tower.vision_model.encoder.layers.0.self_attn.q_proj audio_tower.layers.0.fc1
    qformer.encoder.layer.0.attention.attention.query transformer.w lm_head bert.pooler.dense
    encoder.block.0.layer.1.DenseReluDense.wo model.layers.0.self_attn.q_proj.lora_A
    model.layers.0.self_attn.a_layer_of_next_year
"""


def reasons(modules, ragged=(), config=None, **options):
    names = {f"{m}.weight": (130 if m in ragged else 128, 128) for m in modules}
    tensors = {n: Stored(Path(), n, np.dtype(BF16), shape, 0, (0, 0)) for n, shape in names.items()}
    wide = reasons_to_stay_wide(tensors, config, Options(**options))
    return {name.removesuffix(".weight"): reason for name, reason in wide.items()}


def test_projections_of_the_language_model_are_quantized_and_nothing_else():
    assert set(reasons(FP8.split() + WIDE.split())) == set(WIDE.split())


@pytest.mark.parametrize(
    ("parent", "fused", "apart"),
    [
        ("self_attn", ["q_a_proj", "kv_a_proj_with_mqa"], "q_b_proj"),
        ("self_attn", ["q_proj", "k_proj", "v_proj"], "o_proj"),
        ("attn", ["wq_a", "wkv"], "wq_b"),
        ("mlp", ["gate_proj", "up_proj"], "down_proj"),
        ("feed_forward", ["w1", "w3"], "w2"),
        ("linear_attn", ["in_proj_qkv", "in_proj_z"], "out_proj"),
        ("mlp", ["experts.0.up_proj", "experts.1.down_proj"], "shared_experts.up_proj"),
    ],
)
def test_fused_weights_stay_alike(parent, fused, apart):
    modules = [f"layers.{i}.{parent}.{name}" for i in (1, 11) for name in [*fused, apart]]
    *others, last = group = modules[: len(fused)]
    for wide in (reasons(modules, [last], skip_ragged=True), reasons(modules, skip=last)):
        assert set(wide) == set(group)
        assert {name for name in wide if "fused" in wide[name]} == set(others)


def test_include_takes_a_fused_group_and_yields_to_skip():
    a, b, other = (f"layers.0.linear_attn.{name}" for name in ("in_proj_a", "in_proj_b", "mix"))
    assert set(reasons([KNOWN, a, b, other], include="in_proj_a")) == {other}
    assert set(reasons([KNOWN, a, b, other], include="linear_attn", skip="proj_b")) == {a, b}


def test_a_gate_that_stays_wide_keeps_wide_what_is_fused_with_it():
    modules = [f"layers.0.self_attn.{name}_proj" for name in "qkvbo"]
    assert set(reasons(modules)) == set(modules[:4])


def test_a_tower_is_quantized_only_if_it_is_the_whole_model():
    tower = "vit.encoder.layer.0.output.dense"
    assert set(reasons([tower, "classifier"])) == {"classifier"}
    with pytest.raises(ValueError, match=f"not part of the language model, such as {tower}"):
        reasons([tower, "layers.0.unheard_of"], config={"model_type": "new"})


def test_unknown_names_are_quantized_only_where_no_other_reader_builds_the_model():
    assert set(reasons(["first", "second", "embed"])) == {"embed"}
    with pytest.raises(ValueError, match="--include takes more"):
        reasons(["first", "second", "embed"], config={"model_type": "new"})
