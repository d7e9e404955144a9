"""Time stacks that are used once, and `bmm`, beside PyTorch on an NVIDIA GPU."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch

import smm

_BLOCKS, _ENTRIES_A_RUN = 10_000, 16
_BATCH_BYTES, _IN_A_ROW = 10**9, 4


def milliseconds(call: Callable[[], object], repeat: int, in_a_row: int = 1) -> float:
    """Return a call's median time by the wall clock, with a wait before and after."""
    times = []
    for _ in range(1 + repeat):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(in_a_row):
            call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e3 / in_a_row


def random(*shape: int) -> Any:
    return torch.rand(shape, dtype=torch.float64, device="cuda")


def report_stack(size: int, entries: int) -> None:
    counts = _BLOCKS, _BLOCKS, entries // _ENTRIES_A_RUN
    a, b, c = (random(count, size, size) for count in counts)
    stack = torch.stack([torch.randint(x, (entries,), device="cuda") for x in counts], 1)

    def by_torch(c: Any) -> Any:
        return c.index_add_(0, stack[:, 2], torch.bmm(a[stack[:, 0]], b[stack[:, 1]]))

    torch.testing.assert_close(smm.multiply_stack(a, b, c.clone(), stack), by_torch(c.clone()))
    calls: dict[str, Callable[[], object]] = {
        "checked": partial(smm.multiply_stack, a, b, c, stack),
        "unchecked": partial(smm.multiply_stack, a, b, c, stack, check=False),
        "planned": partial(smm.plan_stack(a, b, c, stack), a, b, c),
        "PyTorch": partial(by_torch, c),
    }
    times = (f"{name} {milliseconds(call, 41):.3f}" for name, call in calls.items())
    click.echo(f"cube {size}, {entries:,} entries, ms: {', '.join(times)}")


def report_batch(size: int) -> None:
    a, b, c = random(3, _BATCH_BYTES // (24 * size**2), size, size)
    ours, theirs = (partial(bmm, a, b, out=c) for bmm in (smm.bmm, torch.bmm))
    torch.testing.assert_close(ours().clone(), theirs())
    rates = (_BATCH_BYTES / 1e9 / milliseconds(call, 3, _IN_A_ROW) for call in (ours, theirs))
    click.echo("bmm of cube {}, TB/s: {:.2f}, PyTorch {:.2f}".format(size, *rates))


@click.command()
def main() -> None:
    """Check each result against PyTorch's, and print the times."""
    for size, entries in (5, 16_005), (23, 16_005), (13, 1_000_000):
        report_stack(size, entries)
    for size in range(2, 65):
        report_batch(size)


if __name__ == "__main__":
    main()
