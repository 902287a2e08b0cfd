import pytest

from jaxbf16._core.weight_names import is_skipped_by_default

WIDE = """
    model.embed_tokens.weight transformer.wte.weight wpe lm_head.weight head head.kernel unembed
    params.Embed_0.embedding token_embedder.embedding pos_emb tok_embeddings.weight output.weight
    bert.embeddings.word_embeddings.weight embed_out.weight shared.weight patch_embed.proj.weight
    params.decoder.logits_dense.kernel lm_head.kernel.value LMHead_0.Dense_0.kernel score.weight
    classifier.weight layers.3.router layers.3.mlp.router.layer.weight layers.1.moe.gate.kernel
    model.layers.3.mlp.gate.weight model.layers.0.block_sparse_moe.gate.weight
    model.layers.0.mlp.shared_expert_gate.weight params.MoeBlock_0.gate.kernel
    cache.layers_0.attention.k layers.0.attention.cached_key.value
"""
NARROW = """
    model.layers.0.mlp.gate_proj.weight gate layers.0.gate layers.0.mlp.gate mlp.gate.kernel
    layers.0.mlp.gate.kernel.value attention.heads heads.0.weight multi_head_attention.query.kernel
    params.MultiHeadDotProductAttention_0.out.kernel layers.0.attention.output.weight
    encoder.layer.0.attention.output.dense.weight layers.0.output.kernel Head_0.query.kernel
    model.layers.3.mlp.shared_experts.up_proj.weight layers.1.moe.experts.0.gate.kernel
    layers.1.moe.gate_proj.kernel text_embedder.layers.0.mlp.up.weight member.weight w 0.weight
    cache_proj.weight
"""


@pytest.mark.parametrize("path", WIDE.split())
def test_embeddings_heads_routers_and_caches_are_skipped(path):
    assert is_skipped_by_default(path)


@pytest.mark.parametrize("path", NARROW.split())
def test_other_weights_are_not(path):
    assert not is_skipped_by_default(path)
