"""What the stand-ins for the GPUs' runtimes share: C functions in Python, and lazy streams.

Kernels run on the emulator. Work runs only once the host waits for it, or for other work that waits
for it. So a missing event gives a wrong answer, as it may on a card.
"""

import ctypes
import functools
import itertools
import struct
import time
from collections import deque
from ctypes import c_int, c_size_t, c_uint, c_void_p

from .compiler import HostCompiler, load_library

_TYPES = {"p": c_size_t, "i": c_int, "u": c_uint}
_LAUNCH_FAILURE = 719

# Every argument of every function is a whole number or a pointer, so one form can pass any on.
_PARAMETERS = ", ".join(f"long x{place}" for place in range(15))
_FORWARDER = f"""
int (*NAME_target)({_PARAMETERS});
int NAME({_PARAMETERS}) {{ return NAME_target({_PARAMETERS.replace("long ", "")}); }}
"""


class Refusal(Exception):
    """Carries a status other than success."""


def exported(signature):
    """Mark a method as a C function. In its signature p is a pointer or a size_t."""

    def mark(method):
        method.signature = signature
        return method

    return mark


class Stream:
    def __init__(self, device):
        self.device, self.is_capturing = device, False
        self._work, self.queued, self._done = deque(), 0, 0

    def add(self, work):
        self._work.append(work)
        self.queued += 1

    def finish(self, count=None):
        while self._done < (self.queued if count is None else count):
            self._done += 1
            self._work.popleft()()


class Event:
    def __init__(self, device):
        self.device, self.finish, self.seconds = device, lambda: None, None

    def record(self, stream):
        self.seconds = None
        stream.add(lambda: setattr(self, "seconds", time.perf_counter()))
        self.finish = functools.partial(stream.finish, stream.queued)


class Runtime:
    def __init__(self):
        self.last_error = 0
        self.faults = []
        """What a kernel, or a caller of this runtime, did wrong."""
        self._handles, self._objects, self._callbacks = itertools.count(2**16, 16), {}, []

    def _export(self, path, prefix):
        """Write a library of the methods with a prefix, and load it, so that its name finds it."""
        names = [name for name in dir(self) if name.startswith(prefix)]
        source = "".join(_FORWARDER.replace("NAME", name) for name in names)
        compiler = HostCompiler(("-O0", f"-Wl,-soname,{path.name}"))
        path.write_bytes(compiler.build(f'extern "C" {{{source}}}'))
        loaded = ctypes.CDLL(str(path))
        for name, method in ((name, getattr(self, name)) for name in names):
            kind = ctypes.CFUNCTYPE(c_int, *map(_TYPES.get, method.signature))
            self._callbacks.append(kind(functools.partial(self._answer, method)))
            address = ctypes.cast(self._callbacks[-1], c_void_p).value
            c_void_p.in_dll(loaded, f"{name}_target").value = address
        return loaded

    def _answer(self, method, *arguments):
        try:
            return method(*arguments) or 0
        except Refusal as refusal:
            self.last_error = refusal.args[0]
        except Exception as error:  # ctypes would print it and carry on.
            self.faults.append(error)
            self.last_error = _LAUNCH_FAILURE
        return self.last_error

    def _give(self, place, thing):
        handle = c_size_t.from_address(place).value = next(self._handles)
        self._objects[handle] = thing


def module_at(image):
    """Load a binary from `HostCompiler`. An ELF file ends with the table of its sections."""
    start, entry, count = struct.unpack("<40xQ10xHH", ctypes.string_at(image, 62))
    return load_library(ctypes.string_at(image, start + entry * count))


def function_in(library, name):
    """Return a kernel's name, its address, and the bytes of each of its arguments."""
    name = ctypes.string_at(name).decode()
    kernel = ctypes.cast(library[f"{name}_emulated"], c_void_p).value
    return name, kernel, ctypes.string_at(library[f"{name}_argument_bytes"])
