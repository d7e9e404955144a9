"""Source text from the templates. Python computes every number; templates loop and substitute."""

import functools
import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from smm._codegen.targets import Target
from smm._core.checks import BLAS_LETTERS
from smm._core.files import DATA_ROOT
from smm._stacks.kernels.family import Kernel, Layout
from smm._stacks.kernels.gpu import real_type
from smm._stacks.problem import Problem

if TYPE_CHECKING:
    import jinja2


@dataclass(frozen=True)
class Source:
    """A self-contained source file, and the name of the function to call in it."""

    name: str
    text: str


def render_kernel(kernel: Kernel) -> Source:
    """Render a stack kernel."""
    family = kernel.parameters.family
    return _render_kernel(family, kernel.problem, kernel.target, kernel.layout, kernel.hinted)


def render(template: str, name: str, target: Target, **values: Any) -> Source:
    """Render templates/c/TEMPLATE.j2 or gpu/TEMPLATE.j2, or FOLDER/TEMPLATE.j2, as `name`."""
    folder = "" if "/" in template else "c/" if target.platform == "c" else "gpu/"
    text = _environment().get_template(f"{folder}{template}.j2")
    return Source(name, text.render(name=name, target=target, **values))


def number_settings(dtype: Any) -> dict[str, Any]:
    """Return what a template that serves every dtype must know of one."""
    dtype = np.dtype(dtype)
    return {"is_complex": dtype.kind == "c", "real": real_type(dtype.char in "dD")}


def kernel_stem(problem: Problem) -> str:
    """Return a name for a problem, such as smm_d_23x23x23_nn_atomic."""
    triplet, letter = problem.users_triplet, BLAS_LETTERS[problem.dtype]
    if problem.dbcsr:
        return f"smm_{letter}_{triplet}_dbcsr"
    return f"smm_{letter}_{triplet}_{problem.op_a}{problem.op_b}_{problem.schedule}".lower()


@functools.lru_cache(maxsize=2048)
def _render_kernel(
    family: str, problem: Problem, target: Target, layout: Layout, hinted: bool
) -> Source:
    # The digest tells a problem's candidates apart when they share one binary.
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()[:6]
    name = f"{kernel_stem(problem)}_{digest}" + "_hinted" * hinted
    return render(family, name, target, problem=problem, layout=layout, hinted=hinted)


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
