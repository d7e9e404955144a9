"""The generated bindings, built without CMake, and called through ctypes from this Python."""

import ctypes
from types import SimpleNamespace

import numpy as np
from cases import get, put
from libraries import run

from smm._bindings import environment, project
from smm._bindings.interface import FUNCTIONS
from smm._bindings.kinds import FLAGS
from smm._commands.running import write_output
from smm._core.checks import DTYPES
from smm._core.libraries import operand

BAD_HANDLE, BAD_ARGUMENT, NO_MEMORY, NO_PYTHON, COMPILE_ERROR, DEVICE_ERROR = range(-101, -107, -1)


def compile_bindings(folder):
    """Write the project, and return what GCC needs to link its C library."""
    project.write_bindings(folder, write_output)
    library = folder / "libsmm_matrices.so"
    run(
        *("gcc", "-shared", "-fPIC", f"-I{environment.this_environment().headers}"),
        *(f"-I{folder}/include", *folder.glob("src/*.c"), "-lm", "-o", library),
    )
    return f"-I{folder}/include", library, "-lm"


class Handle(ctypes.c_int64):
    """It is passed as an smm_matrix is."""


class _Factor(ctypes.Structure):
    _fields_ = ("real", ctypes.c_double), ("imaginary", ctypes.c_double)


class Failure(Exception):
    """Its arguments are the status and the message."""


class Bindings:
    """Its methods are the C functions, with arguments by name. One that is left out is 0."""

    def __init__(self, path, backend):
        self.backend, self._binary = backend, ctypes.CDLL(str(path))
        self._binary.smm_matrix_message.restype = ctypes.c_char_p

    def __getattr__(self, name):
        def call(flags="", **given):
            given["flags"] = sum(FLAGS.get(each, 1 << 30) for each in flags.split())
            arguments = [_plain(x, given.get(x.name, 0)) for x in FUNCTIONS[name].arguments]
            if status := getattr(self._binary, f"smm_matrix_{name}")(*arguments):
                raise Failure(status, self._binary.smm_matrix_message().decode())

        return call

    def result(self, name, **given):
        getattr(self, name)(c=(c := Handle()), **given)
        return c

    def numbers(self, name, outputs, form=ctypes.c_double, **given):
        found = {each: form() for each in outputs.split()}
        getattr(self, name)(**given, **found)
        return [each.value for each in found.values()]

    def csr(self, dense, rows, columns=None, flags=""):
        """Return the arguments of from_blocks, with each row's blocks from right to left."""
        columns, base = columns or rows, "one_based" in flags
        indptr, indices, blocks = [0], [], [np.empty(0, dense.dtype)]
        for strip in np.split(dense, np.cumsum(rows)[:-1]):
            for j, block in reversed(list(enumerate(np.split(strip, np.cumsum(columns)[:-1], 1)))):
                if block.any():
                    indices.append(j)
                    blocks.append(block.ravel("F" if "column_major" in flags else "C"))
            indptr.append(len(indices))
        data = np.concatenate(blocks)
        return {
            "block_rows": len(rows), "row_sizes": np.int32(rows), "indptr": np.int32(indptr) + base,
            "block_cols": len(columns), "col_sizes": np.int32(columns), "flags": flags,
            "blocks": len(indices), "indices": np.int32(indices) + base,
            "type": DTYPES.index(data.dtype.name), "elements": len(data),
            "data": put(self.backend, data) if "on_device" in flags else data,
            "device": np.frombuffer(f"{self.backend.name}\0".encode(), np.uint8),
        }  # fmt: skip

    def matrix(self, *arguments):
        self.from_blocks(a=(a := Handle()), **self.csr(*arguments))
        return a

    def described(self, a):
        names = "type block_rows block_cols blocks elements gpu ranks"
        found = {x: ctypes.c_int64() if x == "elements" else ctypes.c_int() for x in names.split()}
        self.info(a=a, **found)
        return SimpleNamespace(**{name: each.value for name, each in found.items()})

    def dense(self, a, flags=""):
        """Read a matrix back, knowing nothing but its handle."""
        about, base = self.described(a), "one_based" in flags
        lengths = about.block_rows, about.block_cols, about.block_rows + 1, about.blocks
        rows, columns, indptr, indices = (np.empty(each, np.int32) for each in lengths)
        self.sizes(a=a, row_sizes=rows, col_sizes=columns, **vars(about))
        data = np.empty(about.elements, DTYPES[about.type])
        data = put(self.backend, data) if "on_device" in flags else data
        self.to_blocks(a=a, indptr=indptr, indices=indices, data=data, flags=flags, **vars(about))
        data = get(self.backend, data) if "on_device" in flags else data
        grid = [[np.zeros((m, n), data.dtype) for n in columns] for m in rows]
        for i, j in zip(np.repeat(range(len(rows)), np.diff(indptr)), indices - base, strict=True):
            block, data = np.split(data, [grid[i][j].size])
            order = "F" if "column_major" in flags else "C"
            grid[i][j] = block.reshape(grid[i][j].shape, order=order)
        assert (indptr[0], len(data)) == (base, 0)
        return np.block(grid)


def _plain(argument, value):
    if argument.code == "P":
        if isinstance(value, ctypes._SimpleCData):
            return ctypes.byref(value)
        if hasattr(value, "shape"):
            value = operand(argument.name, value).pointer
        return value if callable(value) else ctypes.c_void_p(value)
    if isinstance(value, Handle):
        return value
    if argument.code == "c":
        return ctypes.c_char((value or "N").encode())
    forms = {"i": ctypes.c_int, "q": ctypes.c_int64, "d": ctypes.c_double}
    return forms.get(argument.code, lambda x: _Factor(x.real, x.imag))(value)
