"""What all compilers share: the cache in front of them, and working side by side."""

import functools
import math
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from smm._codegen import cache
from smm._codegen.targets import SUFFIXES
from smm._core.errors import CompileError
from smm._core.integers import ceil_div
from smm._core.log import logger
from smm._core.threads import worker_count

_KERNEL_NAME = re.compile(r"\b(smm_\w+)\(")

_claims: dict[str, Future[bytes | None]] = {}
"""For each key that a thread has undertaken to compile, the binary, or None after a failure."""


class Compiler(ABC):
    """Turns source text into a binary for one architecture."""

    version: str
    """One line that names the tool and its release."""
    identity: tuple[str, ...]
    """Everything besides the source that decides the binary."""
    platform: str
    suffix: str
    """Of a binary's file."""
    bundle = 1
    """How many sources may share one call, and so one binary."""

    @abstractmethod
    def compile(self, source: str) -> bytes:
        """Compile with no cache, or raise `CompileError`."""

    def build(self, source: str) -> bytes:
        """Return a binary that holds the source's kernel: cached, from another thread, or new."""
        key, binary = self._key(source), None
        own: Future[bytes | None] = Future()
        try:
            while (other := _claims.setdefault(key, own)) is not own:
                if theirs := other.result():
                    return theirs
            return (binary := cache.load(key) or self._compile_and_store([source]))
        finally:
            _end_claims(own, [key], binary)

    def start_building(
        self, sources: Sequence[str], is_wanted: Callable[[], bool] = lambda: True
    ) -> list[Future[None]]:
        """Start to fill the cache in the background. `build` waits for it, and reports failures."""
        keys, workers = {self._key(source): source for source in sources}, worker_count()
        missing = [key for key in keys if not cache.holds(key)]

        def try_bundle(bundle: list[str]) -> None:
            own: Future[bytes | None] = Future()
            mine = [x for x in bundle if not cache.holds(x) and _claims.setdefault(x, own) is own]
            binary = None
            try:
                with suppress(CompileError):
                    if mine and is_wanted():
                        binary = self._compile_and_store([keys[key] for key in mine])
            finally:
                _end_claims(own, mine, binary)

        # Whole waves of calls, so that no core idles through the last one.
        calls = min(len(missing), ceil_div(len(missing), self.bundle * workers) * workers)
        with suppress(RuntimeError):  # No more threads can start, as in an exit handler.
            return [_pool(workers).submit(try_bundle, missing[x::calls]) for x in range(calls)]
        return []

    def build_ahead(self, sources: Sequence[str], deadline: float = math.inf) -> None:
        """Do the same until a `time.monotonic`, and wait for it."""
        try:
            wait(self.start_building(sources, lambda: time.monotonic() < deadline))
        finally:
            deadline = 0  # An interrupt ends what has not begun.

    def _compile_and_store(self, sources: Sequence[str]) -> bytes:
        names = ", ".join(match[1] for match in map(_KERNEL_NAME.search, sources) if match)
        with _turns(worker_count()):
            logger.info("compiling %s with %s", names, self.version)
            start = time.perf_counter()
            binary = self.compile("\n".join(sources))
        logger.info("compiled %s in %.2f s", names, time.perf_counter() - start)
        cache.store({self._key(each): each for each in sources}, SUFFIXES[self.platform], binary)
        return binary

    def _key(self, source: str) -> str:
        return cache.make_key(*self.identity, source)


def _end_claims(own: Future[bytes | None], keys: Sequence[str], binary: bytes | None) -> None:
    for key in keys:
        if _claims.get(key) is own:
            del _claims[key]
    own.set_result(binary)


@functools.cache
def _turns(workers: int) -> threading.Semaphore:
    return threading.Semaphore(workers)


@functools.cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="smm-compiler")


for _forget in (_claims.clear, _turns.cache_clear, _pool.cache_clear):
    os.register_at_fork(after_in_child=_forget)
