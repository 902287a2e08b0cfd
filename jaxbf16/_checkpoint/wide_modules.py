"""The list of wide modules in a config. Readers expect FP8 in every linear layer that it omits."""

import bisect
import re
from collections.abc import Collection, Iterable

from jaxbf16._checkpoint.projections import stack_of_other_tower

_PLAIN_NAME = re.compile(r"[\w.]+")
_WHOLE_NAME = "(?=[.]|$)"


def list_wide_modules(
    stored: Collection[str], matrices: list[str], quantized: list[str], listed: list[str]
) -> list[str]:
    """The modules that the tensors show to be wide, and the `listed` ones that still are."""
    # An entry covers all that is inside it, where renaming on loading may put FP8 weights.
    containers = _parents(map(_module, matrices))
    modules = {
        _module(n) for n in matrices if n.endswith(".weight") or _module(n) not in containers
    }
    # A tied head is not stored, but its bias may be.
    biased = (_module(name) for name in stored if name.endswith(".bias"))
    modules |= {"lm_head", *(module for module in biased if f"{module}.weight" not in stored)}
    # Transformers holds all of a layer's experts in one module, and looks only for that one's name.
    modules |= {module for module in _parents(matrices) if module.endswith(("experts", "moe"))}
    # It also splits the layers of some towers, so that only the tower's name finds them.
    modules |= set(map(stack_of_other_tower, matrices))
    return sorted(modules - _parents(quantized) - {""} | _still_wide(listed, stored, quantized))


def _still_wide(listed: list[str], stored: Iterable[str], quantized: list[str]) -> set[str]:
    if not listed:
        return set()
    modules, holding_fp8 = _parents(stored), _parents(quantized)
    # Readers also match a name against the end of a module's.
    holding_fp8 |= {m[end + 1 :] for m in holding_fp8 for end, dot in enumerate(m) if dot == "."}
    beside_fp8 = {_module(_module(name)) for name in quantized} - {""}

    def is_wide(entry: str) -> bool:
        if not _PLAIN_NAME.fullmatch(entry):
            # Only compressed-tensors knows "re:", and `as_patterns` adds its ending afresh.
            is_portable = not entry.startswith("re:") and not entry.endswith(_WHOLE_NAME)
            return is_portable and not matches_any(entry, map(_module, quantized))
        # A module that is not stored, such as `qkv_proj`, may be one that fuses its siblings.
        may_fuse_fp8 = entry not in modules and _module(entry) in beside_fp8
        return entry.strip(".") not in holding_fp8 and not may_fuse_fp8

    return set(filter(is_wide, set(listed)))


def matches_any(entry: str, names: Iterable[str]) -> bool:
    """Readers take an entry for a regular expression or a glob. A malformed one may match."""
    as_glob = re.sub(r"(?<!\.)\*", ".*", entry)
    try:
        return any(map(re.compile(f"{entry}|{as_glob}").search, names))
    except re.error:
        return True


def as_patterns(wide: list[str], quantized: list[str]) -> list[str]:
    """The list for Transformers, to which a plain `proj` would also mean every `q_proj`.

    To its older versions, `layers.1` would mean `layers.10` too.
    """
    forwards = sorted(map(_module, quantized))
    backwards = sorted(module[::-1] for module in forwards)
    return [
        entry + _WHOLE_NAME
        if _starts_any(entry, forwards) or _starts_any(entry[::-1], backwards)
        else entry
        for entry in wide
    ]


def _starts_any(start: str, in_order: list[str]) -> bool:
    place = bisect.bisect_left(in_order, start)
    return place < len(in_order) and in_order[place].startswith(start)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _parents(names: Iterable[str]) -> set[str]:
    return {name[:end] for name in names for end, letter in enumerate(name) if letter == "."}
