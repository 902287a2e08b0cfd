"""Reads a partitioned program, and counts the bytes that each device sends, and its FLOPs."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

INSTRUCTION = re.compile(
    r"(?P<name>%\S+) = (?P<dtype>\w+)\[(?P<shape>[\d,]*)\]\S* "
    r"(?P<kind>all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\((?P<rest>.*)"
)
ARRAY = re.compile(r"(%\S+) = \w+\[([\d,]*)\]")
DOT = re.compile(r"(%\S+) = \S+ dot\((%\S+), .*?lhs_contracting_dims=\{([\d,]*)\}")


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
    compiled, text = partitioned(lowered)
    return compiled, collectives_in(text)


def partitioned(lowered: Any, **more: Any) -> tuple[Any, str]:
    """Gives the text as XLA's partitioner leaves it, before a CPU back end widens its dtypes."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        compiled = lowered.compile(options | more)
        [dump] = Path(folder).glob("*after_spmd-partitioning*.txt")
        return compiled, dump.read_text()


def collectives_in(text: str) -> list[Collective]:
    return [_collective(match, text) for match in INSTRUCTION.finditer(text)]


def flops_in(text: str) -> int:
    """Those of its products, for a program that has no loop around any."""
    shapes = {name: numbers(shape) for name, shape in ARRAY.findall(text)}
    return sum(
        2 * math.prod(shapes[name]) * math.prod(shapes[lhs][axis] for axis in numbers(contracted))
        for name, lhs, contracted in DOT.findall(text)
    )


def numbers(listed: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", listed)))


def _collective(match: re.Match[str], text: str) -> Collective:
    kind, size = match["kind"], math.prod(numbers(match["shape"]))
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
