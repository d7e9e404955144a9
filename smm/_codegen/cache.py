"""The compile cache: binaries on disk, each beside its source. Processes share it without locks.

A binary appears by a rename and ends with its own digest, so a damaged one counts as absent.
A cache that cannot be written only costs time.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import platformdirs

from smm._core.files import folder_setting, replacing, scratch_folder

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


def holds(key: str) -> bool:
    """Tell quickly whether `load` is likely to find something."""
    return os.access(_path(key), os.R_OK)


def store(sources: Mapping[str, str], suffix: str, binary: bytes) -> None:
    """Store one binary under the key of each of its sources; they share one file's disk space."""
    first = None
    with suppress(OSError):
        for key, source in sources.items():
            path = _path(key)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(suffix).write_text(source)  # For people; smm never reads it.
            with replacing(path) as temporary:
                if first:
                    temporary.hardlink_to(first)
                else:
                    temporary.write_bytes(binary + hashlib.sha256(binary).digest())
            first = path


def executable_scratch() -> AbstractContextManager[Path]:
    """Return a temporary folder to load a library from; clusters often forbid that in /tmp."""
    with suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)
    is_usable = directory().is_dir() and os.access(directory(), os.W_OK)
    return scratch_folder(directory() if is_usable else None)


def _path(key: str) -> Path:
    return directory() / key[:2] / key[2:]
