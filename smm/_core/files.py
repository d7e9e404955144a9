"""Where the packaged data lives, and how files are read and replaced."""

import errno
import fcntl
import functools
import hashlib
import os
import platform
import re
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from smm._core.errors import SmmValueError
from smm._core.limits import MAX_FILE_BYTES

_PACKAGE = Path(__file__).resolve().parents[1]

DATA_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent
"""Holds templates/, generated/ and autotuned.txt, in a wheel and in a checkout alike."""

_LOCK_NAME = re.compile(r"\.smm-([0-9a-f]{16})-[0-9a-f]{16}\.lock")
_LONGEST_WRITE_SECONDS = 7 * 24 * 3600
_NAMES_PER_WRITE = 256
_writes_until_sweep: dict[Path, int] = {}


def folder_setting(variable: str, default: Callable[[str], str]) -> Path:
    """Return the folder that a variable names, or the default one for the application."""
    # Unlike Path's method, this leaves the name of an unknown user as it is.
    return _folder(os.path.expanduser(os.environ.get(variable) or default("smm")))  # noqa: PTH111


@functools.lru_cache(maxsize=16)
def _folder(name: str) -> Path:
    """Every plan asks. A new Path interns its parts, which makes Python rebuild that table."""
    return Path(name)


def read_text(path: Path) -> str:
    """Return the text of a user's UTF-8 file, which may also be a pipe."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise SmmValueError(
                f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB; split it"
            )
        return data.decode("utf-8-sig")
    except OSError as error:
        raise SmmValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SmmValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name that becomes `path` on success, so that no reader sees half a file.

    A locked file beside it shows that its writer lives. On SMB, a lock on the temporary file itself
    would bar the writing.
    """
    _sweep(path.parent)
    temporary = path.with_name(f".smm-{_host()}-{secrets.token_hex(8)}")
    lock = temporary.with_suffix(".lock")
    with lock.open("xb") as file:
        try:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:  # The file system has no locks, so nobody may take this one for dead.
                lock.unlink(missing_ok=True)
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def _sweep(folder: Path) -> None:
    """Remove what killed writers left. A large folder is listed only once in many writes."""
    if skips := _writes_until_sweep.pop(folder, 0):
        _writes_until_sweep[folder] = skips - 1
        return
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except OSError:
        return
    if len(names) >= _NAMES_PER_WRITE:
        _writes_until_sweep[folder] = len(names) // _NAMES_PER_WRITE
    for match in filter(None, map(_LOCK_NAME.fullmatch, names)):
        lock = folder / match[0]
        with suppress(OSError), lock.open("r+b") as file:
            # Another host's lock may not show here, so only great age proves its writer dead.
            if match[1] == _host() or time.time() - lock.stat().st_mtime > _LONGEST_WRITE_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock.with_suffix("").unlink(missing_ok=True)
                lock.unlink()


@functools.cache
def _host() -> str:
    """Return a name for the running kernel, whose processes and containers share their locks."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        name = os.fsencode(platform.node())
    return hashlib.sha256(name).hexdigest()[:16]


@contextmanager
def rewriting(path: Path) -> Iterator[Path]:
    """Do as `replacing` for a user's file: links to it stay, and its permissions hold and stay."""
    path = real_path(path)
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        mode = None
    if mode and not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    if mode:
        os.close(os.open(path, os.O_WRONLY))  # A rename would ask only the folder's permission.
    with replacing(path) as temporary:
        if mode:
            temporary.touch(0o600)
        yield temporary
        if mode:
            temporary.chmod(stat.S_IMODE(mode))


def real_path(path: Path) -> Path:
    """Follow links. Unlike Path's method, this leaves a loop to the OSError of the first use."""
    return Path(os.path.realpath(path))


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, this is not removed when a forked child exits."""
    folder = Path(tempfile.mkdtemp(prefix="smm-", dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
