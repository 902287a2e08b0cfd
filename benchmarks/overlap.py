"""Reads the schedule of a program that is compiled for GPUs: what runs beside each collective."""

import math
import re
from typing import NamedTuple

from traffic import numbers

COMPUTATION = re.compile(r"^(?:ENTRY )?(%\S+) [^\n]*\{$(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*)", re.MULTILINE)
COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-start|-done)?"
)
GEMM = re.compile(r'custom_call_target="(jaxbf16_\w*gemm|__cublas)')


class Transfer(NamedTuple):
    kind: str
    size: int  # The bytes of its result.
    is_asynchronous: bool
    gemms: int  # Between its start and its end.


def transfers(program: str) -> list[Transfer]:
    """Every collective in a compiled program's `as_text()`. One in a loop is listed once."""
    found, gemms_in, gemms_at_start = [], dict[str, int](), {}
    for computation, body in COMPUTATION.findall(program):
        gemms = 0
        for name, types, opcode, rest in INSTRUCTION.findall(body):
            if callee := re.search(r"calls=(%[\w.-]+)", rest):  # A fusion can hold a GEMM.
                gemms += gemms_in[callee[1]]
            gemms += opcode == "dot" or bool(GEMM.search(rest))
            if not (collective := COLLECTIVE.fullmatch(opcode)):
                continue
            kind, phase = collective.groups()
            if phase == "-start":
                gemms_at_start[name] = gemms
            elif phase == "-done":
                beside = gemms - gemms_at_start[rest.partition(")")[0]]
                found.append(Transfer(kind, _bytes(types), True, beside))
            else:
                found.append(Transfer(kind, _bytes(types), False, 0))
        gemms_in[computation] = gemms
    return found


def _bytes(types: str) -> int:
    arrays = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", types)
    return sum(int(bits or 8) // 8 * math.prod(numbers(shape)) for bits, shape in arrays)
