"""Reads what `explain` prints."""

import itertools
import re

from jaxbf16 import explain


def rows_of(fn, *args):
    """The table's cells, by the rule under its headers."""
    _, rule, *lines, _ = explain(fn, *args).splitlines()
    starts = [0, *(i + 1 for i in range(len(rule) - 1) if rule[i : i + 2] == " -"), None]
    return [[line[a:b].strip() for a, b in itertools.pairwise(starts)] for line in lines]


def fp8_paths(fn, *args):
    return [path for path, _, precision, *_ in rows_of(fn, *args) if precision == "FP8"]


def precisions(fn, *args):
    return {path: precision for path, _, precision, *_ in rows_of(fn, *args)}


def fp8_share(fn, *args):
    return float(re.search(r"([\d.]+)%", explain(fn, *args).splitlines()[-1])[1]) / 100
