"""Copies between the host and an NVIDIA GPU."""

from cuda.bindings import driver as cu

from smm._devices import transfers
from smm._devices.cuda.driver import call, new_stream


class CudaTransfers(transfers.Transfers):
    def open_channel(self) -> transfers.Channel:
        address = int(call(cu.cuMemHostAlloc, transfers.CHANNEL_BYTES, 0))
        return transfers.Channel(address, new_stream())

    def start_copy(self, to: int, origin: int, nbytes: int, stream: int, *, upwards: bool) -> None:
        call(cu.cuMemcpyAsync, to, origin, nbytes, stream)

    def wait(self, stream: int) -> None:
        call(cu.cuStreamSynchronize, stream)
