"""Which weights stay out of FP8 by default: embeddings, output heads and routers, by name."""

import re

# Keys that say nothing of a weight's role, such as the end of `lm_head.kernel.value`.
_ANONYMOUS = re.compile(r"weights?|kernel|bias|value|raw_value|params|w|b|\d+", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_EMBEDDING_WORD = re.compile(r"(un)?emb(ed|eds|edder|eddings?)?|wte|wpe")
_HEAD_WORD = re.compile(r"(lm)?head|logits|classifier|readout")
_ATTENTION_WORD = re.compile(r"attention|attn|mha|multi|query|key")
# Deeper in a model these names mean other things, such as attention's `output` projection.
_AT_THE_TOP = re.compile(
    r"((params|model|transformer)\.)*(output|output_layer|score|shared)\.(weight|kernel)(\.value)?"
)
# A SwiGLU has a `gate` too, so only an MoE block or Transformers' spelling marks a router.
_ROUTER_GATE = re.compile(
    r"(^|\.)((mlp|ffn|feed_forward)\.gate\.(wg\.)?weight$|shared_expert_gate(\.|$)"
    r"|(\w*_)?(moe|\w*Moe|\w*MoE)(_?[Bb]lock)?(_\d+)?\.gate(\.|$))"
)


def is_skipped_by_default(path: str) -> bool:
    """Whether `path`, a leaf's keys joined by ".", names an embedding, a head or a router."""
    if _AT_THE_TOP.fullmatch(path) or _ROUTER_GATE.search(path):
        return True
    # Only the nearest names count: all of a model may sit under a key such as `text_embedder`.
    names = [key for key in path.split(".") if not _ANONYMOUS.fullmatch(key)][-2:]
    words = [word.lower() for name in names for word in _WORD.findall(name)]
    if "router" in words or any(map(_EMBEDDING_WORD.fullmatch, words)):
        return True
    in_attention = any(_ATTENTION_WORD.fullmatch(word.lower()) for word in _WORD.findall(path))
    return not in_attention and any(map(_HEAD_WORD.fullmatch, words))
