"""Copies through page-locked memory on several threads, behind both GPU back ends."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from smm._core.errors import SmmMemoryError
from smm._devices import registry, transfers

_CARDS = pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("hip", marks=pytest.mark.hip)


@pytest.fixture(params=["driver", "stand_in", *_CARDS])
def gpu(request, monkeypatch):
    """A GPU on which a few kilobytes take several pieces."""
    request.getfixturevalue(request.param)
    if request.param in ("driver", "stand_in"):
        monkeypatch.setattr(transfers, "CHANNEL_BYTES", 1000)
    monkeypatch.setattr(transfers, "WAKING_BYTES", 50)
    monkeypatch.setattr(transfers, "worker_count", lambda: 3)
    return registry.named_device("cuda" if request.param in ("driver", "cuda") else "hip")


def random_bytes(count):
    return np.random.default_rng(count).integers(0, 256, count, np.uint8)


@pytest.mark.parametrize("count", [1, 199, 200, 301, 3000, 20_001])
def test_every_byte_goes_there_and_back(gpu, count):
    sent = random_bytes(count)
    np.testing.assert_array_equal(gpu.download(gpu.upload(sent)), sent)


def test_a_download_waits_for_the_work_of_its_queue(gpu):
    sent = random_bytes(5000)
    with gpu.matrix_queue() as queue:
        queue.copy(late := queue.empty(len(sent), np.uint8), gpu.upload(sent))
        np.testing.assert_array_equal(queue.download(late), sent)


def test_copies_work_where_no_page_can_be_locked(gpu, monkeypatch):
    def refuse(self):
        raise SmmMemoryError

    for kind in transfers.Transfers.__subclasses__():
        monkeypatch.setattr(kind, "open_channel", refuse)
    monkeypatch.setattr(transfers, "run_on_threads", lambda work, _: work())
    sent = random_bytes(5000)
    np.testing.assert_array_equal(gpu.download(gpu.upload(sent)), sent)


@pytest.mark.gpu
def test_threads_do_not_share_a_channel(cuda):
    sent = [random_bytes(5 * transfers.CHANNEL_BYTES + each) for each in range(8)]
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda each: cuda.download(cuda.upload(each)), sent)
        assert all(map(np.array_equal, found, sent))
