"""The examples for TeNPy and PySCF agree with those libraries, and notice if they do not."""

import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

import smm

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "library", "arguments", "complaint"),
    [
        ("tenpy_dmrg", "tenpy", "--sites 6 --bond 64 --sweeps 4", "energies differ"),
        ("ri_exchange", "pyscf", "--molecules 2", "more than eps explains"),
    ],
)
def test_an_example_checks_itself(monkeypatch, name, library, arguments, complaint):
    pytest.importorskip(library)
    main, einsum = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"], smm.einsum
    result = CliRunner().invoke(main, f"{arguments} --device cpu", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    monkeypatch.setattr(smm, "einsum", lambda *given, **options: -einsum(*given, **options))
    assert complaint in CliRunner().invoke(main, f"{arguments} --device cpu").output
