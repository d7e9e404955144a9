"""Checking and timing a product of distributed matrices. All ranks take part."""

import statistics
import time
from typing import Any

import numpy as np

from smm._bench.patterns import BlockPattern
from smm._bench.product_check import HostBlocks, ProductCheck
from smm._devices.device import Backend
from smm._distributed.communicator import Peers, Traffic
from smm._matrix.matrix import BlockMatrix
from smm._matrix.products import matmul
from smm.distributed import DistributedMatrix


def measure(
    peers: Peers,
    backend: Backend,
    pattern: BlockPattern,
    dtype: str,
    eps: float,
    *,
    seed: int,
    repeat: int,
) -> dict[str, Any]:
    """Return the results for A @ B, with those of each rank. Rank 0 fills them, and checks."""
    with peers.together("the timer's filling"):
        arrays = [] if peers.rank else [pattern.filled(dtype, seed + offset) for offset in (0, 1)]
        wholes = [BlockMatrix.from_blocks(*each, device="cpu") for each in arrays]
    a, b = (
        DistributedMatrix.scatter(each, peers.users_comm, device=backend.name)
        for each in wholes or (None, None)
    )
    del wholes
    found = matmul(a, b, eps=eps).gather(device="cpu")

    def fault() -> str | None:
        assert found is not None
        check = ProductCheck(HostBlocks(arrays[0]), HostBlocks(arrays[1]), seed)
        result, sizes = found._values, found.row_sizes  # `to_blocks` would copy all the data.
        indices = result.pattern.host_indptr, result.pattern.host_indices
        return check.fault(HostBlocks((sizes, sizes, *indices, result.data)), eps)

    with peers.together("the timer's check"):
        if failure := peers.from_first(fault):
            return {"failure": failure}
        found = None
        is_own = a.owners == peers.rank
        flops = int(pattern.row_flops(dtype)[is_own].sum())

    def timed() -> tuple[float, Traffic]:
        with peers.together("the timer's product"):
            backend.synchronize()
            peers.collect(None)
            peers.traffic, start = Traffic(), time.perf_counter()
            matmul(a, b, eps=eps)
            backend.synchronize()
            peers.collect(None)
            return time.perf_counter() - start, peers.traffic

    seconds, traffics = zip(*(timed() for _ in range(repeat)), strict=True)
    waited = [traffic.waited_seconds for traffic in traffics]
    own = {
        "rank": peers.rank,
        "device": backend.name,
        "rows": int(is_own.sum()),
        "flops": flops,
        "busy_ms": statistics.median(np.subtract(seconds, waited).tolist()) * 1e3,
        "waiting_ms": statistics.median(waited) * 1e3,
        "sent_bytes": traffics[0].sent_bytes,
        "received_bytes": traffics[0].received_bytes,
    }
    with peers.together("the timer's report"):
        ranks, times = zip(*peers.collect((own, statistics.median(seconds))), strict=True)
    work = [each["flops"] for each in ranks]
    return {
        "ok": True,
        "gflops": sum(work) / max(times) / 1e9,
        "whole_ms": max(times) * 1e3,
        "ranks": peers.size,
        "balance": max(work) / statistics.fmean(work) if any(work) else 1.0,
        "sent_bytes": sum(each["sent_bytes"] for each in ranks),
        "by_rank": ranks,
    }
