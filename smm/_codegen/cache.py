"""The compile cache: binaries on disk, shared by any number of processes without locks.

A file appears by a rename and ends with a digest of its binary, so a damaged one counts as
absent. A cache that cannot be written only costs time.
"""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

from smm._core.files import folder_setting, replacing

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """Return the cache's folder: `$SMM_CACHE_DIR`, or the user's cache folder."""
    return folder_setting("SMM_CACHE_DIR", platformdirs.user_cache_dir)


def make_key(*parts: str) -> str:
    """Return a key that changes whenever one of the parts does."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def load(key: str) -> bytes | None:
    """Return the binary stored under a key, or None if it is missing or damaged."""
    try:
        data = _path(key).read_bytes()
    except OSError:
        return None
    binary, digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def store(keys: Sequence[str], binary: bytes) -> None:
    """Store one binary under each of the keys; they share one file's disk space."""
    first, *others = map(_path, keys)
    with suppress(OSError):
        first.parent.mkdir(parents=True, exist_ok=True)
        with replacing(first) as temporary:
            temporary.write_bytes(binary + hashlib.sha256(binary).digest())
        for path in others:
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as temporary:
                temporary.hardlink_to(first)


def executable_scratch() -> "tempfile.TemporaryDirectory[str]":
    """Return a temporary folder to load a library from; clusters often forbid that in /tmp."""
    try:
        directory().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=directory(), ignore_cleanup_errors=True)
    except OSError:
        return tempfile.TemporaryDirectory()


def _path(key: str) -> Path:
    return directory() / key[:2] / key[2:]
