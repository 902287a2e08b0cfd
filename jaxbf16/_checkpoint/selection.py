"""Which of a model's tensors `convert` quantizes, and what its user should know of that."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxbf16._checkpoint.folder import CONFIG
from jaxbf16._checkpoint.projections import (
    TRANSPOSED_MODELS,
    fused_group,
    is_in_block,
    is_in_other_tower,
    is_projection,
    needs_dequantizing,
)
from jaxbf16._checkpoint.tensor_file import Stored
from jaxbf16._core.dtypes import FLOATS
from jaxbf16._core.quantized import BLOCK
from jaxbf16._core.weight_names import is_skipped_by_default

# No matmul reads these matrices: per-head norms, and T5's table of position biases.
_NOT_LINEAR = re.compile(r"(norm|_bias)\.weight$")
# Transformers keeps these layers wide whatever the config says, and would drop their scales.
_ALWAYS_WIDE = re.compile(
    r"(DenseReluDense\.wo|indexer\.weights_proj|compressor\.(wkv|wgate)|mixer\.gate)\.weight$"
)
_MAY_BE_EXPERTS = re.compile(r"expert|moe")

_NOT_A_MATRIX = "not a bf16, f16 or f32 matrix named <module>.weight"
_SENSITIVE = "an embedding, head, router, norm or other layer that readers keep wide"
_OTHER_TOWER = "not part of the language model"
_UNKNOWN = "not a known projection of a block"


@dataclasses.dataclass(frozen=True)
class Options:
    skip: str | None = None
    include: str | None = None
    skip_ragged: bool = False

    def __post_init__(self) -> None:
        for flag, pattern in (("--skip", self.skip), ("--include", self.include)):
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise ValueError(
                    f"{flag} {pattern!r} is not a regular expression: {error}"
                ) from None


def has_partial_blocks(weight: Stored) -> bool:
    return any(side % BLOCK for side in weight.shape)


def reasons_to_stay_wide(
    tensors: Mapping[str, Stored], config: Mapping[str, Any] | None, options: Options
) -> dict[str, str]:
    """Says why, for each tensor that is not to be quantized."""
    wide = {name: _NOT_A_MATRIX for name, x in tensors.items() if not _is_matrix(x)}
    matrices = [name for name in tensors if name not in wide]
    by_default = _wide_by_default(matrices, config)
    for name in matrices:  # PyTorch's MultiheadAttention bypasses its own `out_proj` layer.
        if name.replace("out_proj.weight", "in_proj_weight") in wide:
            by_default[name] = _SENSITIVE
    groups = collections.defaultdict(list)
    for name in matrices:
        groups[fused_group(name)].append(name)
    for group in groups.values():
        reasons = {}
        is_included = any(_matches(options.include, name) for name in group)
        for name in group:
            if _matches(options.skip, name):
                reasons[name] = "matches --skip"
            elif name in by_default and not is_included:
                reasons[name] = by_default[name]
            elif options.skip_ragged and has_partial_blocks(tensors[name]):
                reasons[name] = "ragged"
        if reasons:
            wide |= dict.fromkeys(group, "fused with a weight that stays wide") | reasons
    if len(wide) == len(tensors):
        raise ValueError(
            f"none of the {len(tensors)} tensors is left to quantize, and --include takes more "
            "matrices. They are:\n" + "\n".join(summarize(tensors, wide))
        )
    return wide


def _is_matrix(x: Stored) -> bool:
    return x.dtype in FLOATS and len(x.shape) == 2 and x.name.endswith(".weight")


def _matches(pattern: str | None, name: str) -> bool:
    return bool(pattern and re.search(pattern, name))


def _is_sensitive(name: str) -> bool:
    return is_skipped_by_default(name) or bool(
        _NOT_LINEAR.search(name) or _ALWAYS_WIDE.search(name)
    )


def _is_unknown_model(names: Collection[str], config: Mapping[str, Any] | None) -> bool:
    """Whether it has no type and no known name, so that only its author's program can build it."""
    return "model_type" not in (config or {}) and not any(map(is_projection, names))


def _wide_by_default(matrices: list[str], config: Mapping[str, Any] | None) -> dict[str, str]:
    wide = dict.fromkeys(filter(_is_sensitive, matrices), _SENSITIVE)
    if _is_unknown_model(matrices, config):
        return wide
    rest = [name for name in matrices if name not in wide]
    # Where an image or audio tower is the whole model, it is what the user means to convert.
    if not all(map(is_in_other_tower, filter(is_in_block, rest))):
        wide |= dict.fromkeys(filter(is_in_other_tower, rest), _OTHER_TOWER)
    return {name: _UNKNOWN for name in rest if not is_projection(name)} | wide


def summarize(tensors: Mapping[str, Stored], wide: Mapping[str, str]) -> Iterator[str]:
    """A line for each reason, with its share of the source's bytes."""
    total = sum(x.nbytes for x in tensors.values()) or 1
    by_reason = collections.defaultdict(list)
    for name in filter(wide.__contains__, tensors):
        by_reason[wide[name]].append(tensors[name])
    for reason, held in by_reason.items():
        share, largest = sum(x.nbytes for x in held) / total, max(held, key=lambda x: x.nbytes)
        yield f"{len(held):>7} ({share:5.1%} of the bytes)  {reason}, such as {largest.name}"


def caveats_of_weights(
    tensors: Mapping[str, Stored], wide: Mapping[str, str], options: Options
) -> Iterator[str]:
    chosen = {name: x for name, x in tensors.items() if name not in wide}
    if options.skip and not any(_matches(options.skip, name) for name in tensors):
        yield f"--skip {options.skip!r} matches no tensor's name"
    if options.include and not any(_matches(options.include, name) for name in chosen):
        yield f"--include {options.include!r} matches no weight that can be quantized"
    if risky := list(filter(_is_sensitive, chosen)):
        yield f"--include takes {risky[0]}, {_SENSITIVE}. They may drop its scale."
    if partial := [x for x in chosen.values() if has_partial_blocks(x)]:
        yield (
            f"{len(partial)} of {len(chosen)} weights are ragged, such as {partial[0].name} "
            f"{partial[0].shape}: a width is not a multiple of {BLOCK}. jaxbf16 reads them "
            "exactly, but Transformers may misread or refuse them. --skip-ragged leaves them "
            "unquantized."
        )
    if stacked := [
        x for x in tensors.values() if len(x.shape) > 2 and _MAY_BE_EXPERTS.search(x.name)
    ]:
        share = sum(x.nbytes for x in stacked) / sum(x.nbytes for x in tensors.values())
        yield (
            f"{share:.0%} of the model stays wide: it is stacked experts, such as "
            f"{stacked[0].name} {stacked[0].shape}, whose scales Transformers drops when it "
            "dequantizes. Experts that are stored one matrix at a time are quantized."
        )


def caveats_of_model(names: Collection[str], config: Mapping[str, Any] | None) -> Iterator[str]:
    if _is_unknown_model(names, config):
        yield "no name is known, so all but embeddings, heads, routers and norms are quantized"
    if config is None:
        yield f"the source has no {CONFIG}, without which only load_checkpoint reads the result"
        return
    if (model := config.get("model_type")) in TRANSPOSED_MODELS:
        yield f"{model} stores weights [in, out], and they stay so: use w, not w.mT"
    if needs_dequantizing(config):
        yield f"Transformers misreads {model} in FP8, so {CONFIG} tells it to dequantize on loading"
