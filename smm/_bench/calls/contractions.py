"""Contractions of tensors: a plan, and `einsum`. The baselines get the tasks of fused blocks."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._bench.calls import tasks
from smm._bench.calls.contests import Entrant, Mode, Rival
from smm._bench.calls.setting import Setting
from smm._bench.inputs.contractions import Contraction
from smm._bench.inputs.tasks import TaskList, fused_orders
from smm._bench.trials import Contender
from smm._core.errors import SmmError
from smm._core.integers import starts_of
from smm._tensor.einsum import einsum, plan_einsum
from smm._tensor.tensor import BlockTensor


class EinsumContest(tasks.TaskContest):
    """NumPy permutes the tasks' blocks into tensors, and their result back."""

    def __init__(self, setting: Setting, contraction: Contraction, listed: TaskList) -> None:
        super().__init__(setting, listed, deterministic=True)
        self._contraction, self._orders = contraction, fused_orders(contraction)

    def own_calls(self) -> Mapping[str, Contender]:
        given = self._contraction
        A = self._tensor(0, given.modes_a, given.coords_a)
        B = self._tensor(1, given.modes_b, given.coords_b)
        calls: dict[str, Callable[[], BlockTensor]] = {
            "planned": partial(plan_einsum(given.subscripts, A, B), A, B),
            "once": partial(einsum, given.subscripts, A, B),
        }
        return {name: Contender(call, partial(self._fused, call)) for name, call in calls.items()}

    def _tensor(self, which: int, modes: str, coords: NDArray[Any]) -> BlockTensor:
        """The tasks' buffer ends with the last block that they read, so it is padded."""
        device, order = self.setting.device, self._orders[which]
        extents = self._extents(order, modes, coords)
        data = device.download(self._arrays[which])
        data = np.pad(data, (0, extents.prod(axis=1).sum() - len(data)))
        blocks = [*_permuted(data, extents, order, modes)]
        sizes = [self._contraction.sizes[mode] for mode in modes]
        return BlockTensor.from_blocks(
            sizes, coords, np.concatenate(blocks, axis=None), device=device.name
        )

    def _fused(self, call: Callable[[], BlockTensor]) -> NDArray[Any]:
        """Return a call's result as the tasks' buffer c."""
        modes, order = self._contraction.modes_c, self._orders[2]
        _, coords, data = call().to_blocks()
        if data.shape != self._arrays[2].shape:
            raise SmmError(f"the result has {len(data)} elements, not {self._arrays[2].shape[0]}")
        blocks = [*_permuted(data, self._extents(modes, modes, coords), modes, order)]
        keys = coords[:, [modes.index(mode) for mode in order]].tolist()
        places = sorted(range(len(keys)), key=keys.__getitem__)
        return np.concatenate([blocks[place] for place in places], axis=None)

    def _extents(self, order: str, modes: str, coords: NDArray[Any]) -> NDArray[Any]:
        """Return each block's shape with its modes in an order."""
        sizes = self._contraction.sizes
        columns = [sizes[mode][coords[:, modes.index(mode)]] for mode in order]
        return np.array(columns, np.int64).reshape(len(order), len(coords)).T


def _permuted(
    data: NDArray[Any], extents: NDArray[Any], old: str, new: str
) -> Iterator[NDArray[Any]]:
    blocks = np.split(data, starts_of(extents.prod(axis=1))[1:-1])
    axes = [old.index(mode) for mode in new]
    return (x.reshape(shape).transpose(axes) for x, shape in zip(blocks, extents, strict=True))


def entrant(setting: Setting, name: str, contraction: Contraction, listed: TaskList) -> Entrant:
    description = {
        "case": name,
        "subscripts": contraction.subscripts,
        "dtype": setting.dtype,
        "tasks": len(listed.tasks),
        "shapes": listed.shapes,
    }
    return Entrant(name, description, partial(EinsumContest, setting, contraction, listed))


MODE = Mode(
    name="einsum",
    things="contractions",
    counts=("subscripts", "tasks", "shapes"),
    calls=("planned", "once"),
    unit="GFlop/s",
    rivals={
        name: Rival(rival.contender, f"{rival.about}; permutations are left out")
        for name, rival in tasks.MODE.rivals.items()
    },
)
