"""Copies between the host and an AMD GPU."""

from typing import Any

from smm._devices import transfers
from smm._devices.hip.runtime import call, hip

_COPIES = hip.hipMemcpyKind


class HipTransfers(transfers.Transfers):
    def open_channel(self) -> transfers.Channel:
        address = int(call("hipHostMalloc", transfers.CHANNEL_BYTES, hip.hipHostMallocDefault))
        stream = call("hipStreamCreateWithFlags", hip.hipStreamNonBlocking)
        return transfers.Channel(address, stream)

    def start_copy(self, to: int, origin: int, nbytes: int, stream: Any, *, upwards: bool) -> None:
        kind = _COPIES.hipMemcpyHostToDevice if upwards else _COPIES.hipMemcpyDeviceToHost
        call("hipMemcpyAsync", to, origin, nbytes, kind, stream)

    def wait(self, stream: Any) -> None:
        call("hipStreamSynchronize", stream)
