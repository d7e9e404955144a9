"""Write the sample kernels into FOLDER, by default generated/samples."""

from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np

from smm._codegen.compilers import find_target
from smm._commands import generate
from smm._spgemm.tiled.kernel import tile_config, tile_kernel

_STACK_KERNELS = {
    "cuda": ("5x5x5 23x23x23 64x64x64", "23x23x23 --atomic"),
    "hip": ("23x23x23",),
    "c": ("23x23x23 --arch x86-64-v3",),
}


@click.command(help=__doc__)
@click.argument("folder", type=Path, default=Path(__file__).parents[1] / "generated" / "samples")
def main(folder: Path) -> None:
    for platform, runs in _STACK_KERNELS.items():
        for words in runs:
            with suppress(SystemExit):
                generate.main(
                    [*words.split(), "--target", platform, "--out", str(folder / platform)]
                )
    inner: Any = SimpleNamespace(mean_size=23, distinct=[23])
    config = tile_config(find_target("cuda"), np.dtype("float64"), inner)
    assert config
    (folder / "cuda" / "smm_spgemm_tiled_float64.cu").write_text(tile_kernel(config).text)


if __name__ == "__main__":
    main()
