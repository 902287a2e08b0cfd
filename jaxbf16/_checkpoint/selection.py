"""Which of a model's tensors `convert` quantizes, and what its user should know of that."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxbf16._checkpoint.folder import CONFIG
from jaxbf16._checkpoint.tensor_file import Stored
from jaxbf16._core.dtypes import FLOATS
from jaxbf16._core.quantized import BLOCK
from jaxbf16._core.weight_names import is_skipped_by_default

# Matrices that no matmul reads: per-head norms, and T5's table of position biases.
_NOT_LINEAR = re.compile(r"(norm|_bias)\.weight$")
# Transformers keeps these layers wide whatever the config says, and would drop their scales.
_ALWAYS_WIDE = re.compile(r"(DenseReluDense\.wo|indexer\.weights_proj)\.weight$")
_EXPERTS = re.compile(r"expert|moe")

_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt")
# Transformers has an FP8 form of nn.Linear only, and builds these from other modules.
_MODELS_WITHOUT_FP8 = (*_TRANSPOSED_MODELS, "falcon")


def has_partial_blocks(weight: Stored) -> bool:
    return any(side % BLOCK for side in weight.shape)


def choose_weights(
    tensors: Mapping[str, Stored], skip: str | None, skip_ragged: bool
) -> dict[str, Stored]:
    try:
        skipped = [_NOT_LINEAR, _ALWAYS_WIDE, *([re.compile(skip)] if skip else [])]
    except re.error as error:
        raise ValueError(f"--skip {skip!r} is not a regular expression: {error}") from None
    chosen = {
        name: x
        for name, x in tensors.items()
        if x.dtype in FLOATS
        and len(x.shape) == 2
        and name.endswith(".weight")
        and not is_skipped_by_default(name)
        and not any(pattern.search(name) for pattern in skipped)
        and not (skip_ragged and has_partial_blocks(x))
    }
    if not chosen:
        raise ValueError(
            f"none of the {len(tensors)} tensors is left to quantize: that takes a matrix named "
            "<module>.weight, which is not an embedding, a head or a router, and is not skipped"
        )
    return chosen


def caveats_of_weights(
    tensors: Mapping[str, Stored], chosen: Mapping[str, Stored], skip: str | None
) -> Iterator[str]:
    if skip and not any(re.search(skip, name) for name in tensors):
        yield f"--skip {skip!r} matches no tensor's name"
    if partial := [x for x in chosen.values() if has_partial_blocks(x)]:
        yield (
            f"{len(partial)} of {len(chosen)} weights are ragged, such as {partial[0].name} "
            f"{partial[0].shape}: a width is not a multiple of {BLOCK}. jaxbf16 reads them "
            "exactly, but Transformers may misread or refuse them. --skip-ragged leaves them "
            "unquantized."
        )
    if stacked := [x for x in tensors.values() if len(x.shape) > 2 and _EXPERTS.search(x.name)]:
        share = sum(x.nbytes for x in stacked) / sum(x.nbytes for x in tensors.values())
        yield (
            f"{share:.0%} of the model stays wide: it is stacked experts, such as "
            f"{stacked[0].name} {stacked[0].shape}, whose scales Transformers drops when it "
            "dequantizes. Experts that are stored one matrix at a time are quantized."
        )


def caveats_of_config(config: Mapping[str, Any] | None) -> Iterator[str]:
    if config is None:
        yield f"the source has no {CONFIG}, without which only load_checkpoint reads the result"
        return
    if (model := config.get("model_type")) in _TRANSPOSED_MODELS:
        yield f"{model} stores weights [in, out], and they stay so: use w, not w.mT"
    if model in _MODELS_WITHOUT_FP8:
        yield f"Transformers misreads {model} in FP8, unless it is loaded with dequantize=True"
