"""Reads the collectives of a compiled program, and counts the bytes that each device sends."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

INSTRUCTION = re.compile(
    r"(?P<name>%\S+) = (?P<dtype>\w+)\[(?P<shape>[\d,]*)\]\S* "
    r"(?P<kind>all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\((?P<rest>.*)"
)


class Collective(NamedTuple):
    kind: str
    dtype: str
    size: int  # The elements of the larger side: a gather's result, or a scatter's operand.
    devices: int

    @property
    def itemsize(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) // 8 if bits else 1

    @property
    def bytes_sent(self) -> float:
        """By each device, on a ring."""
        share = 1 if self.kind == "collective-permute" else 1 - 1 / self.devices
        return self.size * self.itemsize * share * (2 if self.kind == "all-reduce" else 1)


def compile_and_list(lowered: Any) -> tuple[Any, list[Collective]]:
    """Lists them as XLA's partitioner leaves them, before a CPU back end widens their dtypes."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        compiled = lowered.compile(options)
        [dump] = Path(folder).glob("*after_spmd-partitioning*.txt")
        text = dump.read_text()
    return compiled, [_collective(match, text) for match in INSTRUCTION.finditer(text)]


def _collective(match: re.Match[str], text: str) -> Collective:
    kind, size = match["kind"], math.prod(map(int, re.findall(r"\d+", match["shape"])))
    devices = 2 if kind == "collective-permute" else _group_size(match["rest"])
    if kind == "reduce-scatter":
        size *= devices
    elif kind == "all-reduce" and f"dynamic-slice({match['name']}," in text:
        kind = "reduce-scatter"  # What a GPU back end makes of the pair.
    return Collective(kind, match["dtype"], size, devices)


def _group_size(attributes: str) -> int:
    groups = attributes.split("replica_groups=")[1]
    if on_mesh := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", on_mesh[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", on_mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    if shaped := re.match(r"\[\d+,(\d+)\]", groups):
        return int(shaped[1])
    return groups.split("}")[0].count(",") + 1
