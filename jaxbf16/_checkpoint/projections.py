"""What is known of public models' names: the projections of a block, and which of them are fused.

A name is listed only if Transformers builds it as a plain linear layer, and reads its scale.
"""

import re
from collections.abc import Mapping
from typing import Any

from jaxbf16._checkpoint.schemes import sections
from jaxbf16._core.leaves import words_in


def _any_of(names: str) -> str:
    return f"(?:{'|'.join(names.split())})"


_ATTENTION = _any_of(r"""
    (self_|cross_|encoder_|multi_head_|encoder_decoder_)?(attn|attention) crossattention
    (Local|TransientGlobal)?SelfAttention EncDecAttention self_att\.self_attention
    (first|second)_sub_layer
""")
_ATTENTION_PROJECTION = _any_of("""
    [qkvo] [qkvo]_proj [qkv]_lin [Ww][qkvo] (query|key|value)(_proj|_net)? project_[qkv]
    qkv qkv_proj gqkv_proj kv_proj [Ww]qkv query_key_value W_pack c_attn att_proj
    out out_proj out_lin out_projection output dense proj c_proj attn_out attention_out
    q_[ab]_proj kv_a_proj_with_mqa kv_b_proj wq_[ab] wkv wkv_a wkv_a_with_mqa wkv_b wo_[ab]
    g_proj gate_proj output_gate(_proj)? o_gate_proj index_[qk]_proj receptance
    to_[qkv] to_out linear_gate wo_ud
""")
_FEED_FORWARD = _any_of(r"""
    mlps? mlp_block ffn ff feed_forward moe block_sparse_moe DenseReluDense mixer third_sub_layer
    experts(\.expert_\d+)? shared?_experts? shared_mlp
""")
# T5 and its kin cast their activations to the dtype of `wo`, so that one is not here.
_FEED_FORWARD_PROJECTION = _any_of("""
    (gate|up|down|gate_up|up_gate)_proj up down w[123] wi wi_[01] Wi Wo fc[123] fc1[12] fc_in fc_out
    c_fc(_[01])? c_proj dense_h_to_4h dense_4h_to_h dense_in dense_out lin[12] linear_?[12]
    linear_fc[12] layer_[12] ff_proj ff_out input_linear output_linear proj_(up|down|up_gate)
    linear_gate intermediate(_dense)? output(_dense)? key value receptance
""")
# State-space layers and linear attention. Their small projections make gates and decay rates.
_RECURRENT = _any_of("mixer mamba conv linear_attn temporal_block mlstm_layer")
_RECURRENT_PROJECTION = _any_of("""
    in_proj in_proj_(qkv|z|qkvz) out_proj [qkv] [qkvog]_proj Wqkv linear_(x|y|out)
""")
_BARE_PROJECTION = _any_of(r"""
    fc[12] [qkvo]_proj (gate|up|down)_proj (q|k|v|out)_lin lin[12] att_proj attn_out ff_proj ff_out
    (intermediate|output)\.dense ffn ffn_output
""")
_WRAPPER = _any_of("layer albert_layers shared_transf shared_transformer mamba_decoder")
_INNER_ATTENTION = _any_of("self attention attn output longformer_self_attn")

# This is matched against the path within a block, without its numbers. A `linear_attn.in_proj` is
# left out, for it holds the rows of the gates too.
_PROJECTION = re.compile(
    rf"""({_WRAPPER}\.)?(
        {_ATTENTION}\.({_INNER_ATTENTION}\.)?{_ATTENTION_PROJECTION}
        | {_ATTENTION}\.indexer\.(wq_b|wk)
        | ({_FEED_FORWARD}\.)+{_FEED_FORWARD_PROJECTION}
        | (?!linear_attn\.in_proj$){_RECURRENT}\.{_RECURRENT_PROJECTION}
        | {_BARE_PROJECTION}
    )""",
    re.VERBOSE,
)
_IN_BLOCK = re.compile(r"(?:(?P<stack>.*?)\.)??\d+\.(?P<path>.+)\.weight")
_OTHER_TOWER_WORD = re.compile(
    _any_of("""
    vision visual vit image img video sam audio speech acoustic semantic codec perception protein
    token2wav code2wav vocoder diffusion vqmodel tokenizer qformer resampler projector connector
    mergers? adapter heads? timestamp
    """)
)

# Readers hold all of a layer's experts in one module.
EXPERTS = re.compile(r"(^|\.)experts(?=\.)")
# vLLM holds the siblings on each line in one module.
_FUSED = [
    "q_proj k_proj v_proj b_proj f_a_proj index_q_proj index_k_proj output_gate_proj o_gate_proj",
    *("wq wk wv", "q k v", "query key value", "query_net key_net value_net"),
    *("to_q to_k to_v", "wq_du wk_dv wv_dv wr_du"),
    "q_a_proj kv_a_proj_with_mqa",
    "wq_a wkv wkv_a wkv_a_with_mqa wgate",
    *("gate_proj linear_gate up_proj dense_h_to_4h", "w1 w3", "fc1 fc3", "c_fc_0 c_fc_1"),
    *("in_proj_qkv in_proj_z", "in_proj_a in_proj_b"),
]
_FIRST_OF_FUSED = {name: line.split()[0] for line in _FUSED for name in line.split()}

TRANSPOSED_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")
# These give the usual names to layers of which Transformers has no FP8 form, or bypass the layers.
_MODELS_WITHOUT_FP8 = (
    *TRANSPOSED_MODELS,
    *("falcon", "ibert", "nllb-moe", "reformer", "seamless_m4t", "seamless_m4t_v2", "wavlm"),
    # These share a weight between layers, or split it on loading, and its scale does not follow.
    *("diffusion_gemma", "lara_mini", "zamba", "zamba2"),
    # It cannot build the experts of these in FP8.
    *("ergo", "ernie4_5_vl_moe"),
)
# Transformers' names for wide layers that are tied, or that it does not find by their stored names.
_UNSTORED_MODULES = {
    "proj_out": "whisper moonshine canary cohere_asr_v2",
    "output_projection": "biogpt trocr",
    "embed_out": "gpt_neox_japanese",
    "unembedding_projection": "neomme",
    "f_a_proj f_b_proj": "kimi_linear glm5_next glm5_next_text",
    "decoder.proj subsampling.linear": "cohere_asr",
    "model.multi_modal_projector": "deepseek_ocr2 minimax_m3_vl qianfan_ocr step3p7 unlimited_ocr",
    "model.vision_tower": "qianfan_ocr",
    "mlp.experts model.vision_model": "step3p7",
}


def is_in_block(name: str) -> bool:
    return bool(_IN_BLOCK.fullmatch(name))


def is_projection(name: str) -> bool:
    found = _IN_BLOCK.fullmatch(name)
    parts = [part for part in found["path"].split(".") if not part.isdigit()] if found else []
    return bool(_PROJECTION.fullmatch(".".join(parts)))


def is_in_other_tower(name: str) -> bool:
    """Whether it is in a part that handles images, sound or the like, and not text."""
    found = _IN_BLOCK.fullmatch(name)
    outside = (found["stack"] or "") if found else name
    return any(map(_OTHER_TOWER_WORD.fullmatch, [*words_in(outside), *outside.split(".")]))


def stack_of_other_tower(name: str) -> str:
    found = _IN_BLOCK.fullmatch(name)
    return (found["stack"] or "") if found and is_in_other_tower(name) else ""


def fused_group(name: str) -> str:
    """A key that is the same for all the weights that some reader holds in one module."""
    if experts := EXPERTS.search(name):
        return name[: experts.end()]
    parent, _, module = name.removesuffix(".weight").rpartition(".")
    return f"{parent}.{_FIRST_OF_FUSED.get(module, module)}"


def needs_dequantizing(config: Mapping[str, Any]) -> bool:
    return any(section.get("model_type") in _MODELS_WITHOUT_FP8 for section in sections(config))


def unstored_modules(config: Mapping[str, Any]) -> list[str]:
    model = config.get("model_type")
    found = (names for names, models in _UNSTORED_MODULES.items() if model in models.split())
    return " ".join(found).split()
