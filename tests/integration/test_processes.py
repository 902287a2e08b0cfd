"""Real processes: over gloo on CPUs, and over NCCL with the custom calls on a GPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from overlap import Transfer
from processes import WORKERS, run_cluster


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_four_processes(platform):
    for output in run_cluster([WORKERS / "cluster_worker.py"], 4, platform):
        report = json.loads(re.search(r"^report (.*)", output, re.MULTILINE)[1])
        assert set(report["gemms"].values()) == {3 if platform == "gpu" else 0}
        assert report["jaxbf16.psum"]["missed"] < 1e-4
    print(report)


def test_the_worker_for_gpus_finds_its_modules():
    [output] = run_cluster([WORKERS / "overlap_worker.py", "--help"], 1, "cpu")
    assert "--coordinator" in output


@pytest.mark.gpu
def test_our_collectives_overlap_gemms_as_those_of_bf16_do():
    output = run_cluster([WORKERS / "overlap_worker.py"], 4, "gpu", timeout=120)[0]
    report = json.loads(re.search(r"^report (.*)", output, re.MULTILINE)[1])
    print(report)
    bf16, ours = ([Transfer(*fields) for fields in report[name]] for name in ("bf16", "ours"))

    def share_beside_gemms(transfers, kind):
        own = [transfer for transfer in transfers if transfer.kind == kind]
        return sum(t.size for t in own if t.gemms) / sum(t.size for t in own)

    for their_kind, our_kind in [("all-gather", "all-gather"), ("reduce-scatter", "all-to-all")]:
        theirs, own = share_beside_gemms(bf16, their_kind), share_beside_gemms(ours, our_kind)
        print(f"Beside a GEMM: {theirs:.0%} of bf16's {their_kind}, {own:.0%} of our {our_kind}")
        # One weight is 8% of the bytes. Our first GEMM needs two weights, where bf16's needs one.
        assert own > max(theirs - 0.12, 0.5)
    assert len(ours) <= len(bf16), "scales travel with other gathers"


@pytest.mark.optimized
@pytest.mark.parametrize("count", [2, 4])
def test_bf16_collectives_over_gloo(count):
    outputs = run_cluster([WORKERS / "gloo_worker.py"], count, "cpu")
    assert all("checked" in output for output in outputs)


@pytest.mark.parametrize("count", [2, 4])
def test_the_data_parallel_example_learns_and_keeps_its_replicas_identical(count):
    example = Path(__file__).parents[2] / "examples" / "data_parallel.py"
    command = [sys.executable, example, f"--processes={count}", "--steps=100"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 4
    assert f"The {count} replicas had the same parameters" in output
