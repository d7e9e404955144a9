"""Saved matrices open whole, and a file that cannot be opened is named with its fault."""

import gzip
import itertools
import os
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy
from programs import run, start

import smm
from smm import BlockMatrix
from smm._core import files

FORMAT_1 = Path(__file__).parent / "data" / "matrix-format-1.npz"
"""As it was released. Never write it anew."""
DENSE = np.array([[0, 0, 0], [1, 2, 5], [3, 4, 6]]) + 0.5j * np.array([[0, 0, 1], [1] * 3, [1] * 3])


def test_a_file_that_was_compressed_or_written_elsewhere_opens_alike(tmp_path):
    with np.load(FORMAT_1) as arrays:
        swapped = {key: x.astype(x.dtype.newbyteorder()) for key, x in arrays.items()}
    np.savez_compressed(tmp_path / "other.npz", **swapped)
    np.testing.assert_array_equal(BlockMatrix.load(tmp_path / "other.npz").to_dense(), DENSE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version 2.*upgrade smm"),
        ({"format": None}, "not a saved BlockMatrix"),
        ({"indptr": None}, "'indptr' is missing"),
        ({"indices": [1, 0, 2]}, r"inconsistent: indices\[2\] is 2"),
        ({"data": np.ones(6)}, "inconsistent: data has shape"),
        ({"data": np.array([{}], object)}, "plain arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, changes, message):
    with np.load(FORMAT_1) as arrays:
        kept = {key: x for key, x in (dict(arrays) | changes).items() if x is not None}
    np.savez(tmp_path / "wrong.npz", **kept)
    with pytest.raises(smm.SmmError, match=f"wrong.npz.*{message}"):
        BlockMatrix.load(tmp_path / "wrong.npz")


@pytest.mark.parametrize("shape", [(2**40,), (2**70,), (0, 2**70), (-1,), (3,), "(("], ids=str)
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_header_that_declares_other_than_the_file_holds(tmp_path, shape, compression):
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': {shape}}}".encode()
    data = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header
    path = tmp_path / "false.npz"
    with zipfile.ZipFile(FORMAT_1) as good, zipfile.ZipFile(path, "w", compression) as false:
        for name in good.namelist():
            false.writestr(name, data if name == "data.npy" else good.read(name))
    with pytest.raises(ValueError, match=r"false\.npz is .*damaged"):
        BlockMatrix.load(path, device="cpu")


def write_packed(path, matrix):
    with gzip.open(path, "wb") as file:
        scipy.io.mmwrite(file, matrix)


@pytest.mark.parametrize(
    ("name", "write", "matrix"),
    [
        ("a.mtx", scipy.io.mmwrite, scipy.sparse.coo_array(DENSE)),
        ("a.mtx", scipy.io.mmwrite, DENSE),
        ("a.mtx.gz", write_packed, scipy.sparse.coo_array(DENSE)),
        ("a.npz", scipy.sparse.save_npz, scipy.sparse.csr_array(DENSE)),
        ("a.npz", scipy.sparse.save_npz, scipy.sparse.coo_array(DENSE)),
        ("a.npy", np.save, DENSE),
    ],
)
@pytest.mark.filterwarnings("ignore:.*spmatrix")
def test_the_advice_for_another_format_works(tmp_path, name, write, matrix):
    write(path := tmp_path / name, matrix)
    with pytest.raises(ValueError, match=f"{name} is .*; use BlockMatrix") as caught:
        BlockMatrix.load(path)
    names = {"BlockMatrix": BlockMatrix, "scipy": scipy, "numpy": np, "path": path}
    found = eval(str(caught.value).partition("; use ")[2], names | {"row_sizes": [1, 2]})
    np.testing.assert_array_equal(found.to_dense(), DENSE)


def test_a_file_that_is_cut_or_changed_anywhere_is_refused_or_still_right(tmp_path):
    whole, path = FORMAT_1.read_bytes(), tmp_path / "harmed.npz"
    for place in range(0, len(whole), 3):
        for harmed in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :],
        ):
            path.write_bytes(harmed)
            try:
                np.testing.assert_array_equal(
                    BlockMatrix.load(path, device="cpu").to_dense(), DENSE
                )
            except smm.SmmError as error:
                assert "harmed.npz" in str(error)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    A = BlockMatrix.load(FORMAT_1)
    A.save(tmp_path / "a.npz")
    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(smm.SmmError, match="No space left"):
        (2 * A).save(tmp_path / "a.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]
    np.testing.assert_array_equal(BlockMatrix.load(tmp_path / "a.npz").to_dense(), DENSE)


def test_a_damaged_header_of_a_large_array_is_refused(tmp_path):
    """NumPy may then stop before the array's end, where the checksum is compared."""
    path = tmp_path / "harmed.npz"
    BlockMatrix.from_dense(np.ones((100, 100)), [50, 50], device="cpu").save(path)
    whole = path.read_bytes()
    header = whole.index(b"\x93NUMPY", whole.index(b"data.npy"))
    for place, bit in itertools.product(range(header, header + 128), (1, 16, 64)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
        with pytest.raises(smm.SmmError, match=r"harmed\.npz.*damaged"):
            BlockMatrix.load(path, device="cpu")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_permissions_and_links(tmp_path, mode):
    path, link = tmp_path / ("a" * 250), tmp_path / "link"
    path.touch()
    path.chmod(mode)
    link.symlink_to(path)
    BlockMatrix.load(FORMAT_1).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, mode)
    np.testing.assert_array_equal(BlockMatrix.load(path).to_dense(), DENSE)


@pytest.mark.parametrize("name", ["pipe", "loop", ".", "null\0"], ids=repr)
def test_only_a_regular_file_is_replaced(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(smm.SmmError, match=r"cannot write|null character"):
        BlockMatrix.load(FORMAT_1).save(tmp_path / name)
    assert [path.is_file() for path in tmp_path.iterdir()] == [False, False]


def test_a_read_only_file_is_not_replaced():
    program = f"""
        import os, pathlib, tempfile
        from smm._commands.running import check_outputs
        A = smm.BlockMatrix.load({str(FORMAT_1)!r}, device="cpu")
        with tempfile.TemporaryDirectory() as folder:
            A.save(path := pathlib.Path(folder, "a.npz"))
            path.write_text("precious")
            path.chmod(0o444)
            if not os.getuid():  # Root may write anything.
                for each in (folder, path):
                    os.chown(each, 65534, -1)
                os.setuid(65534)
            for write in (A.save, lambda path: check_outputs([path], [])):
                try:
                    write(path)
                except smm.SmmError as error:
                    print(str(error).split(": ")[1].split(";")[0])
            print(path.read_bytes(), os.listdir(folder))
    """
    assert run(program) == "Permission denied\nit is read-only\nb'precious' ['a.npz']\n"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_save_removes_what_a_dead_writer_left(tmp_path, monkeypatch, stop, is_elsewhere):
    def left_after_a_save():
        BlockMatrix.load(FORMAT_1, device="cpu").save(tmp_path / "b.npz")
        return set(tmp_path.glob(".*"))

    def age():
        for path in partial:
            os.utime(path, (0, 0))

    program = f"""
        import time
        np.savez = lambda file, **arrays: (print("writing", flush=True), time.sleep(240))
        smm.BlockMatrix.load({str(FORMAT_1)!r}, device="cpu").save({str(tmp_path / "a.npz")!r})
    """
    if is_elsewhere:
        monkeypatch.setattr(files, "_host", lambda: "0" * 16)
    with start(program) as writer:
        try:
            assert writer.stdout.readline() == "writing\n"
            partial = set(tmp_path.iterdir())
            age()
            assert left_after_a_save() == partial != set()
        finally:
            writer.send_signal(stop)
    for path in partial:
        path.touch()
    if is_elsewhere:  # There, a free lock proves nothing.
        assert left_after_a_save() == partial
        age()
    assert not left_after_a_save()
