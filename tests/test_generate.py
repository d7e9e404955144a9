"""smm-generate writes self-contained kernels and their manifest, with no GPU."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from cases import compiler_or_skip

import smm
from smm._codegen.compilers import CCompiler, Nvcc, find_target
from smm._core.errors import CompileError

ROOT = Path(__file__).parents[1]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_one_file_a_triplet_with_its_name_and_launch_geometry(command, tmp_path):
    status, _, _ = command("generate", "--sizes '5 64' 5x5x5 --dtype float32 --op-b T --atomic")
    kernels = manifest(tmp_path / "generated")["kernels"]
    assert (status, len(kernels), len(list(tmp_path.glob("generated/*.cu")))) == (0, 8, 8)
    for kernel in kernels:
        text, launch = (tmp_path / "generated" / kernel["file"]).read_text(), kernel["launch"]
        options = {"dtype": "float32", "op_b": "T", "deterministic": False}
        assert text == smm.render(kernel["m"], kernel["n"], kernel["k"], **options)
        assert f"\n{kernel['name']}(" in text
        assert f"of {launch['threads']} threads, with {launch['shared_bytes']} bytes" in text
        assert "#include" not in text


@pytest.mark.parametrize("target", ["cuda", "hip", "c"])
def test_compile_builds_each_file(command, tmp_path, target):
    compiler_or_skip(find_target(target))
    status, _, _ = command("generate", f"5x7x3 --target {target} --compile --out 'my kernels'")
    (kernel,) = manifest(tmp_path / "my kernels")["kernels"]
    binary = (tmp_path / "my kernels" / kernel["binary"]).read_bytes()
    assert status == 0
    assert binary.startswith(b"\x7fELF")
    assert kernel["name"].encode() in binary


def test_without_nvcc_only_compiling_fails(command, monkeypatch):
    monkeypatch.setenv("SMM_NVCC", "no-such-nvcc")
    assert command("generate", "5x5x5")[0] == 0
    status, _, message = command("generate", "5x5x5 --compile")
    assert status == 255
    assert "install the CUDA toolkit" in message


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_nvcc_that_refuses_names_the_remedy_and_nothing_is_cached(monkeypatch):
    source = smm.render(2, 2, 2)
    with pytest.raises(CompileError, match=r"(?s)nvcc failed.*sm_999.*\$SMM_NVCC"):
        Nvcc("sm_999").build(source)
    with monkeypatch.context() as patch:
        patch.setenv("NVCC_CCBIN", "/no/such/compiler")
        with pytest.raises(CompileError, match=r"(?s)nvcc failed.*\$NVCC_CCBIN"):
            Nvcc("sm_90").build(source)
    assert Nvcc("sm_90").build(source).startswith(b"\x7fELF")


@pytest.mark.parametrize(("release", "has_it"), [("12.3.107", False), ("12.10.1", True)])
def test_only_an_nvcc_that_knows_jump_tables_is_asked_for_them(monkeypatch, release, has_it):
    monkeypatch.setenv("SMM_NVCC", f"sh -c 'echo V{release}'")
    assert ("--jump-table-density=0" in Nvcc("sm_90").identity) == has_it


def test_the_samples_are_what_smm_generates_today(tmp_path):
    """To renew them, run tools/samples.py."""
    subprocess.run([sys.executable, ROOT / "tools" / "samples.py", tmp_path], check=True)
    fresh, kept = (
        {str(path.relative_to(root)): path.read_text() for path in root.glob("*/*")}
        for root in (tmp_path, ROOT / "generated" / "samples")
    )
    assert fresh == kept
    kernels = manifest(tmp_path / "cuda")["kernels"]
    kinds = {(kernel["parameters"]["family"], kernel["schedule"]) for kernel in kernels}
    assert kinds == {("direct", "deterministic"), ("direct", "atomic"), ("staged", "deterministic")}


def test_no_line_of_a_template_passes_120_columns():
    lines = (
        (path, line)
        for path in ROOT.glob("templates/*/**/*.j2")
        for line in path.read_text().splitlines()
    )
    assert [path.name for path, line in lines if len(line) > 120] == []


def test_the_manifest_lists_the_kernels_of_every_run_and_replaces_no_other_file(command, tmp_path):
    for arguments in ("5x5x5 6x6x6", "5x5x5 --target c", "5x5x5 --arch sm_80"):
        command("generate", arguments)
    kernels = manifest(tmp_path / "generated")["kernels"]
    assert [(k["m"], k["arch"]) for k in kernels] == [(5, "sm_80"), (6, "sm_90"), (5, "native")]

    (tmp_path / "manifest.json").write_text('{"name": "mine"}')
    assert command("generate", "5x5x5 --out .")[0] == 255
    assert manifest(tmp_path) == {"name": "mine"}


def test_a_source_that_is_replaced_takes_its_binary_along(command, tmp_path):
    assert command("generate", "5x5x5 6x6x6 --target c --compile --out .")[0] == 0
    assert command("generate", "5x5x5 --target c --out .")[0] == 0
    kept = "smm_d_6x6x6_nn_deterministic.so"
    assert [kernel.get("binary") for kernel in manifest(tmp_path)["kernels"]] == [None, kept]
    assert [path.name for path in tmp_path.glob("*.so")] == [kept]


def test_after_a_failed_compilation_the_manifest_describes_the_files(
    command, tmp_path, monkeypatch
):
    assert command("generate", "5x5x5 --target c --out .")[0] == 0
    earlier, later_one_began = tmp_path / "smm_d_5x5x5_nn_deterministic.c", threading.Event()
    earlier.write_text("earlier")

    def refuse_the_first(compiler, source):
        if "smm_d_5x5x5" in source:
            later_one_began.wait(60)
            raise CompileError("refused")
        later_one_began.set()
        return b"binary"

    monkeypatch.setattr(CCompiler, "compile", refuse_the_first)
    monkeypatch.setattr("smm._commands.generate.worker_count", lambda: 2)
    assert command("generate", "5x5x5 6x6x6 --target c --compile --out .")[0] == 255
    assert earlier.read_text() == "earlier"
    listed = [(kernel["m"], "binary" in kernel) for kernel in manifest(tmp_path)["kernels"]]
    assert listed == [(5, False), (6, True)]


def test_a_replaced_source_keeps_its_permissions_and_a_loop_of_links_is_named(command, tmp_path):
    source = tmp_path / "smm_d_5x5x5_nn_deterministic.c"
    source.touch(0o600)
    assert command("generate", "5x5x5 --target c --out .")[0] == 0
    assert ("5x5x5" in source.read_text(), source.stat().st_mode & 0o777) == (True, 0o600)
    (tmp_path / "loop").symlink_to("loop")
    status, _, message = command("generate", "5x5x5 --target c --out loop")
    assert (status, "cannot write loop" in message) == (255, True)
