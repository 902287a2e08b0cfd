"""What a checkpoint holds, and whether it can be read, from its headers and settings alone."""

from collections.abc import Mapping
from pathlib import Path

from jaxbf16._checkpoint.folder import find_config, find_side_configs, find_tensors, read_json
from jaxbf16._checkpoint.model_config import is_our_description
from jaxbf16._checkpoint.scales import (
    Pair,
    check_no_integer_weights,
    find_integer_weight,
    looks_quantized,
    pair_with_scales,
    scale_names,
)
from jaxbf16._checkpoint.schemes import KEY, find_settings, unsupported, unsupported_anywhere
from jaxbf16._checkpoint.tensor_file import Stored
from jaxbf16._core.dtypes import FP8S


def survey(path: Path) -> dict[str, Pair]:
    """Each tensor with its scale, if it has one. This finds every fault, and reads no tensor."""
    tensors = find_tensors(path)
    _check_scheme(path, tensors)
    return pair_with_scales(tensors)


def _check_scheme(path: Path, tensors: Mapping[str, Stored]) -> None:
    """Refuses a checkpoint whose settings declare anything but FP8 in 128x128 blocks.

    The top-level `quantization_config` always counts. Settings elsewhere are often left over from
    before a model was widened or saved again, so they count only if they may still apply.
    """
    file = find_config(path)
    config = read_json(file) if file else {}
    quantized = [x for x in tensors.values() if looks_quantized(x)]

    def refuse(declaring: Path | None, scheme: str | None) -> None:
        if scheme:
            example = min(quantized, key=lambda x: x.dtype not in FP8S, default=None)
            raise ValueError(
                f"{declaring} declares {scheme}{f' for {example}' if example else ''}. Only FP8 "
                "in 128x128 blocks is supported: convert the wide model with "
                "`python -m jaxbf16 convert`."
            )

    refuse(file, unsupported(config.get(KEY)))
    if not quantized:
        return
    if is_our_description(config):
        # We quantized the FP8 weights, so other settings can only describe integer ones.
        if find_integer_weight(tensors):
            refuse(file, unsupported_anywhere(config))
        return

    refuse(file, unsupported_anywhere(config))
    if find_settings(config):
        check_no_integer_weights(tensors)
        return
    # Saving leaves the side files as they are, so they do not describe scales named as ours are.
    if not all(scale_names(x.name)[0] in tensors for x in quantized):
        for side_config in find_side_configs(path, tensors):
            refuse(side_config, unsupported_anywhere(read_json(side_config)))
