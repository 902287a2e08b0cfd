"""Runs one Python command in several processes that form a `jax.distributed` cluster."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKERS = Path(__file__).parent
BENCHMARKS = WORKERS.parents[1] / "benchmarks"


def environment(platform, index):
    if platform == "cpu":
        return {"JAX_PLATFORMS": "cpu"}
    # NCCL refuses two ranks on one GPU, unless each believes that it is on a host of its own.
    return {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "NCCL_HOSTID": f"host{index}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def run_cluster(arguments, count, platform, timeout=600):
    """Appends `--coordinator`, `--processes` and `--process-id`. Returns each process's output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", f"--processes={count}"]
    # pytest's own `pythonpath` does not reach a subprocess.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(BENCHMARKS)]))
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(index)) for index in range(count)]
        processes = []
        try:
            for index, log in enumerate(logs):
                command = [sys.executable, *map(str, arguments), *cluster, f"--process-id={index}"]
                env = os.environ | environment(platform, index) | {"PYTHONPATH": path}
                with open(log, "w") as file:
                    processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
            deadline = time.monotonic() + timeout
            # When one process fails, the others would wait for it.
            while None in (codes := [p.poll() for p in processes]) and not any(codes):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        outputs = [log.read_text() for log in logs]
    assert codes == [0] * count, "\n".join(
        f"exit {c}:\n{o[-3000:]}" for c, o in zip(codes, outputs, strict=True)
    )
    return outputs
