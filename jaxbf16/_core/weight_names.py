"""Which weights stay out of FP8 by default: embeddings, output heads, routers and caches."""

import re

from jaxbf16._core.leaves import words_in

# Keys that say nothing of a weight's role, such as the end of `lm_head.kernel.value`.
_ANONYMOUS = re.compile(r"weights?|kernel|bias|value|raw_value|params|w|b|\d+", re.IGNORECASE)

_EMBEDDING_WORD = re.compile(r"(un)?emb(ed|eds|edder|eddings?)?|wte|wpe")
_HEAD_WORD = re.compile(r"(lm)?head|logits|classifier|readout")
_ATTENTION_WORD = re.compile(r"attention|attn|mha|multi|query|key")
# Deeper in a model these names mean other things, such as attention's `output` projection.
_AT_THE_TOP = re.compile(
    r"((params|model|transformer)\.)*(output|output_layer|score|shared)\.(weight|kernel)(\.value)?"
)
# A SwiGLU has a `gate` too, so only an MoE block marks a router.
_ROUTER_GATE = re.compile(
    r"(^|\.)(shared_expert_gate|(\w*_)?(moe|\w*Moe|\w*MoE)(_?[Bb]lock)?(_\d+)?\.gate)(\.|$)"
)
_GATE = re.compile(r"(^|\.)(mlp|ffn|feed_forward)\.gate\.(wg\.)?weight$")
# Flax keeps attention's keys and values among a model's variables.
_CACHE = re.compile(r"(^|\.)(cache|cached_key|cached_value)(\.|$)")


def is_skipped_by_default(path: str) -> bool:
    """Goes by `path` alone: a leaf's keys, joined by "."."""
    if is_router(path) or may_be_router(path) or _AT_THE_TOP.fullmatch(path) or _CACHE.search(path):
        return True
    words = _nearest_words(path)
    if any(map(_EMBEDDING_WORD.fullmatch, words)):
        return True
    in_attention = any(map(_ATTENTION_WORD.fullmatch, words_in(path)))
    return not in_attention and any(map(_HEAD_WORD.fullmatch, words))


def is_router(path: str) -> bool:
    return "router" in _nearest_words(path) or bool(_ROUTER_GATE.search(path))


def may_be_router(path: str) -> bool:
    """Whether it is Transformers' name for a router, which other models give to a SwiGLU's gate."""
    return bool(_GATE.search(path)) and not is_router(path)


def _nearest_words(path: str) -> list[str]:
    """Only the nearest names count: all of a model may sit under a key such as `text_embedder`."""
    return words_in(*[key for key in path.split(".") if not _ANONYMOUS.fullmatch(key)][-2:])
