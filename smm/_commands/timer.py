"""smm-timer: check kernels against NumPy, and time them. Its first word may name a mode."""

import importlib
import sys
from collections.abc import Sequence

_MODES = {
    "once": "time_once",
    "bmm": "time_batches",
    "tasks": "time_tasks",
    "task-batches": "time_task_batches",
    "einsum": "time_contractions",
    "pack": "time_packing",
    "unpack": "time_packing",
    "matmul": "time_products",
}
"""The module of each. Only one is imported, since some import much of SciPy."""


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    mode = words.pop(0) if words and words[0] in _MODES else ""
    module = importlib.import_module(f"smm._commands.{_MODES.get(mode, 'time_stacks')}")
    module.main(words, prog_name=f"smm-timer {mode}".strip(), obj=mode)
