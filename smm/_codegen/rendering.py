"""Source text from the templates. Python computes every number; templates loop and substitute."""

import functools
import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from smm._codegen.source import Declarations, Source
from smm._codegen.targets import Target
from smm._core.files import DATA_ROOT

if TYPE_CHECKING:
    import jinja2


def render(
    template: str,
    name: str,
    target: Target,
    *,
    dtype: DTypeLike = "float64",
    summed: DTypeLike | None = None,
    threads: int = 1,
    shared_bytes: int = 0,
    **values: Any,
) -> Source:
    """Render templates/TEMPLATE.j2 as the kernel `name`.

    Its type `element` has the dtype, and `value` has `summed`, which is the same by default.
    """
    dtype = np.dtype(dtype)
    summed = dtype if summed is None else summed
    declare = Declarations(on_host=target.platform == "c", element=dtype, value=summed)
    text = render_text(
        template, name=name, target=target, declare=declare, threads=threads,
        shared_bytes=shared_bytes, dtype=dtype, is_complex=dtype.kind == "c", real=real_type(dtype),
        summed_real=real_type(summed), **values,
    )  # fmt: skip
    return Source(name, text, declare.declared, threads, shared_bytes)


def render_text(template: str, /, **values: Any) -> str:
    return _environment().get_template(f"{template}.j2").render(**values)


def real_type(dtype: DTypeLike) -> str:
    """Return the C type of a dtype's real part."""
    return "double" if np.dtype(dtype).char in "dD" else "float"


def digest(settings: object) -> str:
    """Return the end of a kernel's name, which tells it from its variants in a shared binary."""
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:6]


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # Here, so that `import smm` stays quick.

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(DATA_ROOT / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        cache_size=-1,  # A plain dict: the bounded cache has a lock that a fork could freeze.
    )
