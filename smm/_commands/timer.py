"""smm-timer: check kernels against NumPy, and time them. Its first word may name a mode."""

import sys
from collections.abc import Sequence

from smm._commands import time_packing, time_stacks


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] in (["pack"], ["unpack"]):
        time_packing.main(words[1:], prog_name=f"smm-timer {words[0]}", obj=words[0])
    elif words[:1] == ["matmul"]:
        from smm._commands import time_products  # Here, since it imports much of SciPy.

        time_products.main(words[1:], prog_name="smm-timer matmul")
    else:
        time_stacks.main(words, prog_name="smm-timer")
