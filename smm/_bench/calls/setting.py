"""What all cases of a run share: the device, the kind of data, and the baselines' libraries."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from smm._bench.baselines import as_tensor, import_torch, open_cublas
from smm._core.arrays import Array
from smm._core.errors import SmmError
from smm._core.threads import thread_count
from smm._devices.device import Device


@dataclass(frozen=True)
class Setting:
    device: Device
    dtype: str
    seed: int
    libraries: Mapping[str, Any]
    """For each baseline that could be opened, what `LIBRARIES` gave."""

    @property
    def arrays(self) -> str:
        """Whose arrays smm is given, on which the host's share of a call depends."""
        if self.device.is_host:
            return "numpy"
        return "torch" if "torch" in self.libraries else "smm"

    def held(self, array: Array) -> Any:
        """Return an array as a user would hold it."""
        return self.tensor(array) if self.arrays == "torch" else array.exported()

    def tensor(self, array: Array) -> Any:
        return as_tensor(self.libraries["torch"], self.device, array.exported())


def _open_torch(device: Device) -> Any:
    torch = import_torch(device)
    if device.is_host:
        torch.set_num_threads(thread_count())
    # A PyTorch that cannot take smm's memory must fail here, and not in smm's own turn.
    as_tensor(torch, device, device.empty(1, np.float64).exported())
    return torch


LIBRARIES: dict[str, tuple[tuple[str, ...], Callable[[Device], Any]]] = {
    "numpy": (("c",), lambda device: np),
    "torch": (("c", "cuda", "hip"), _open_torch),
    "blas": (("cuda",), open_cublas),
}
"""For each baseline, the platforms that it runs on, and what opens its library."""


def runs_on(name: str, device: Device) -> bool:
    return device.target.platform in LIBRARIES[name][0]


def open_library(name: str, device: Device) -> Any:
    if not runs_on(name, device):
        raise SmmError(f"it does not run on {device.name}")
    return LIBRARIES[name][1](device)
