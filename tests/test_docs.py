"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import smm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, on_gpu):
    """Return a page's Python blocks. Those that import PyTorch need a GPU."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if ("import torch" in block) == on_gpu]


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, False)], ids=lambda p: p.name)
def test_the_examples_run(page):
    exec("\n".join(examples(page, on_gpu=False)), {})


@pytest.mark.gpu
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, True)], ids=lambda p: p.name)
def test_the_gpu_examples_run(cuda, page):
    pytest.importorskip("torch")
    exec("\n".join(examples(page, on_gpu=True)), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_names_the_whole_public_surface():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = [*smm.__all__, *(f"dbcsr.{name}" for name in smm.dbcsr.__all__)]
    assert [name for name in names if f"smm.{name}" not in reference] == []
