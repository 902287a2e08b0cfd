"""Several processes that train one model, under `jax.distributed`."""

import re
import zlib

import jax
import numpy as np
from jax.experimental import multihost_utils

_LOOPBACK = ("127.0.0.1", "[::1]", "localhost")


def join_cluster(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Waits for the other processes, if there are any. Call it before JAX starts a device."""
    if coordinator is None and processes is None and process_id is None:
        return
    if coordinator is None or processes is None or process_id is None:
        raise ValueError("--coordinator, --processes and --process-id must be given together")
    address = re.fullmatch(r"(\S+):([0-9]+)", coordinator)
    if not address or not 0 < int(address[2]) < 2**16:
        raise ValueError(f"--coordinator must be HOST:PORT, but is {coordinator!r}")
    if processes < 1:
        raise ValueError(f"--processes must be positive, but is {processes}")
    if not 0 <= process_id < processes:
        raise ValueError(f"--process-id must be from 0 to {processes - 1}, but is {process_id}")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        # The default listens on every interface, which a cluster on one host does not need.
        coordinator_bind_address=coordinator if address[1] in _LOOPBACK else None,
    )


def check_processes_agree(settings: object, text: bytes) -> None:
    """Processes that differ would train on mixed batches, or wait for each other for ever."""
    if jax.process_count() == 1:
        return
    checksum = np.uint32(zlib.crc32(repr(settings).encode() + text))
    if len(np.unique(multihost_utils.process_allgather(checksum))) > 1:
        raise ValueError("every process needs the same text and flags, apart from --process-id")
