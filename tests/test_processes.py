"""Real processes: over gloo on CPUs, and over NCCL with the custom calls on a GPU."""

import json
import re
from pathlib import Path

import pytest
from processes import run_cluster

WORKER = Path(__file__).with_name("cluster_worker.py")


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_four_processes(platform):
    for output in run_cluster([WORKER], 4, platform):
        report = json.loads(re.search(r"^report (.*)", output, re.MULTILINE)[1])
        assert set(report["gemms"].values()) == {3 if platform == "gpu" else 0}
        assert report["jaxbf16.psum"]["missed"] < 1e-4
    print(report)
