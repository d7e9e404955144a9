"""The manual's examples run, its links lead somewhere, and its layers are the package's."""

import ast
import re
from pathlib import Path

import pytest
from programs import on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, on_gpu):
    """Return a page's Python blocks. Those that put something on "cuda" need a GPU."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if ('device="cuda"' in block) == on_gpu]


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, False)], ids=lambda p: p.name)
def test_the_examples_run(page):
    program = "\n".join(examples(page, on_gpu=False))
    if "import torch" in program:
        pytest.importorskip("torch")
    if "mpi4py" in program:
        on_ranks(2, "-m", "mpi4py", "-c", program)
    else:
        exec(program, {})


@pytest.mark.gpu
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, True)], ids=lambda p: p.name)
def test_the_gpu_examples_run(cuda, page):
    pytest.importorskip("torch")
    exec("\n".join(examples(page, on_gpu=True)), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_links_lead_to_headings():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)\)", page.read_text()):
            text = (page.parent / file if file else page).read_text().lower()
            headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{page.name} links to {file}#{anchor}"


def imported_parts(path):
    """Yield the first name below `smm` of each import in a file."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{module}{alias.name}.".split(".")
                if package == "smm":
                    yield part


def test_imports_point_the_way_that_the_architecture_page_says():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("\n## ")[0]
    cells = " ".join(re.findall(r"^\| (`[^|]+)", table, re.MULTILINE))
    order = re.findall(r"`(\w+)(?:/|\.py)`", cells)
    files = {
        path: path.relative_to(ROOT).parts[1].removesuffix(".py")
        for path in ROOT.glob("smm/**/*.py")
        if path.parent != ROOT / "smm" or not path.name.startswith("__")
    }
    assert sorted(order) == sorted(set(files.values()))
    for path, part in files.items():
        assert set(imported_parts(path)) <= set(order[: order.index(part) + 1]), path
