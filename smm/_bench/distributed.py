"""Checking and timing a product of distributed matrices. All ranks take part."""

import statistics
import time
from typing import Any

import numpy as np

from smm._bench.patterns import BlockPattern
from smm._bench.product_check import HostBlocks, ProductCheck
from smm._devices.device import Device
from smm._distributed.communicator import Communicator, Traffic
from smm._matrix.matrix import BlockMatrix
from smm._matrix.products import matmul
from smm.distributed import DistributedMatrix


def measure(
    ranks: Communicator,
    device: Device,
    pattern: BlockPattern,
    dtype: str,
    eps: float,
    *,
    seed: int,
    repeat: int,
) -> dict[str, Any]:
    """Return the results for A @ B, with those of each rank. Rank 0 fills them, and checks."""
    with ranks.together("the timer's filling"):
        arrays = [] if ranks.rank else [pattern.filled(dtype, seed + offset) for offset in (0, 1)]
        wholes = [BlockMatrix.from_blocks(*each, device="cpu") for each in arrays]
    a, b = (
        DistributedMatrix.scatter(each, ranks.users_comm, device=device.name)
        for each in wholes or (None, None)
    )
    del wholes
    found = matmul(a, b, eps=eps).gather(device="cpu")

    def fault() -> str | None:
        assert found is not None
        check = ProductCheck(HostBlocks(arrays[0]), HostBlocks(arrays[1]), seed)
        result, sizes = found._values, found.row_sizes  # `to_blocks` would copy all the data.
        indices = result.pattern.host_indptr, result.pattern.host_indices
        return check.fault(HostBlocks((sizes, sizes, *indices, result.data.owner)), eps)

    with ranks.together("the timer's check"):
        if failure := ranks.from_first(fault):
            return {"failure": failure}
        found = None
        is_own = a.owners == ranks.rank
        flops = int(pattern.row_flops(dtype)[is_own].sum())

    def timed() -> tuple[float, Traffic]:
        with ranks.together("the timer's product"):
            device.synchronize()
            ranks.collect(None)
            ranks.traffic, start = Traffic(), time.perf_counter()
            matmul(a, b, eps=eps)
            device.synchronize()
            ranks.collect(None)
            return time.perf_counter() - start, ranks.traffic

    seconds, traffics = zip(*(timed() for _ in range(repeat)), strict=True)
    waited = [traffic.waited_seconds for traffic in traffics]
    own = {
        "rank": ranks.rank,
        "device": device.name,
        "rows": int(is_own.sum()),
        "flops": flops,
        "busy_ms": statistics.median(np.subtract(seconds, waited).tolist()) * 1e3,
        "waiting_ms": statistics.median(waited) * 1e3,
        "sent_bytes": traffics[0].sent_bytes,
        "received_bytes": traffics[0].received_bytes,
    }
    with ranks.together("the timer's report"):
        shares, times = zip(*ranks.collect((own, statistics.median(seconds))), strict=True)
    work = [each["flops"] for each in shares]
    return {
        "ok": True,
        "gflops": sum(work) / max(times) / 1e9,
        "whole_ms": max(times) * 1e3,
        "ranks": ranks.size,
        "balance": max(work) / statistics.fmean(work) if any(work) else 1.0,
        "sent_bytes": sum(each["sent_bytes"] for each in shares),
        "by_rank": shares,
    }
