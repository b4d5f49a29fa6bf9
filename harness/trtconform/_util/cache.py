"""A bounded store of built artefacts, safe for many processes at once."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from trtconform._util import resources
from trtconform._util.files import replacing
from trtconform._util.parsing import parse_bytes
from trtconform._util.scratch import scratch_folder
from trtconform.errors import InputError

DEFAULT_LIMIT = 8 << 30
_HASHED_WHOLE = 256 << 20
"""Bytes. Threads share the parts of a larger entry."""
_MAGIC = b"trtconform cache 1\n"


def cache_folder() -> Path:
    """TRTCONFORM_CACHE, or trtconform's folder in the user's cache."""
    if chosen := os.environ.get("TRTCONFORM_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trtconform"


def digest_of(key: Mapping[str, Any]) -> str:
    """The name of a key's entry."""
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Entry:
    """What the cache holds for one key."""

    data: memoryview
    origin: str
    """``cache``, ``built``, or ``rebuilt`` when a damaged entry was replaced."""


class Cache:
    """Keeps at most `limit` bytes in `folder`; the entry that was used longest ago goes first."""

    def __init__(self, folder: Path | None = None, limit: int | None = None) -> None:
        self.folder = folder or cache_folder()
        self.limit = limit if limit is not None else _limit_from_environment()

    def fetch(self, key: Mapping[str, Any], make: Callable[[], memoryview]) -> Entry:
        """The entry for `key`, made by `make` if there is no intact one. Of several processes, only one makes it."""
        path = self._path(key)
        with self._lock(path.name[:2]):
            found = path.exists()
            if found and (data := _read(path)) is not None:
                return Entry(data, "cache")
            data = make()
            self._store(path, data)
        self._evict()
        return Entry(data, "rebuilt" if found else "built")

    def get(self, key: Mapping[str, Any]) -> memoryview | None:
        """The entry for `key`, if there is an intact one."""
        return _read(self._path(key)) if self.limit else None

    def put(self, key: Mapping[str, Any], data: memoryview) -> None:
        """Store an entry, in place of any that `key` has. A folder that cannot be written costs only later time."""
        if not self.limit:
            return
        path = self._path(key)
        with contextlib.suppress(InputError, OSError):
            with self._lock(path.name[:2]):
                self._store(path, data)
            self._evict()

    def _path(self, key: Mapping[str, Any]) -> Path:
        return self.folder / f"{digest_of(key)}.entry"

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for large temporary files."""
        with scratch_folder(self.folder, self._lock("scratch")) as folder:
            yield folder

    def lock(self, subject: str) -> FileLock:
        """A lock for something outside the cache, so that no lock file lands among a user's files."""
        digest = hashlib.sha256(subject.encode(errors="surrogateescape")).hexdigest()
        return self._lock(f"other-{digest[:2]}")

    def _lock(self, stripe: str) -> FileLock:
        # A few hundred locks are shared by everything, so lock files never pile up and never have to be deleted.
        self._make_folders()
        return FileLock(self.folder / "locks" / stripe)

    def _make_folders(self) -> None:
        try:
            (self.folder / "locks").mkdir(parents=True, exist_ok=True)
            (self.folder / "locks" / "writable").touch()
        except OSError as error:
            raise InputError(
                f"cannot use the cache in {self.folder}: {error.strerror}. Set TRTCONFORM_CACHE to a writable folder."
            ) from None

    def _store(self, path: Path, data: memoryview) -> None:
        path.unlink(missing_ok=True)
        for abandoned in self.folder.glob(f".{path.name[:2]}*.partial"):  # we hold the lock that their writers held
            abandoned.unlink(missing_ok=True)
        if data.nbytes <= min(self.limit, shutil.disk_usage(self.folder).free // 2):
            with replacing(path) as file:
                file.write(_header(path, data))
                file.write(data)

    def _evict(self) -> None:
        if not self.limit:  # a cache that keeps nothing leaves the entries of others alone
            return
        entries = []
        for path in self.folder.glob("*.entry"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if total <= self.limit:
                break
            path.unlink(missing_ok=True)
            total -= size


def _limit_from_environment() -> int:
    try:
        return parse_bytes(os.environ.get("TRTCONFORM_CACHE_SIZE") or str(DEFAULT_LIMIT))
    except InputError as error:
        raise InputError(f"TRTCONFORM_CACHE_SIZE: {error}") from None


def _header(path: Path, data: memoryview) -> bytes:
    sha = hashlib.sha256(path.name.encode())
    if data.nbytes <= _HASHED_WHOLE:
        sha.update(data)
    else:
        parts = [data[start : start + _HASHED_WHOLE] for start in range(0, data.nbytes, _HASHED_WHOLE)]
        sha.update(b"".join(resources.in_threads(lambda part: hashlib.sha256(part).digest(), parts)))
    return _MAGIC + sha.digest()


def _read(path: Path) -> memoryview | None:
    try:
        content = memoryview(path.read_bytes())
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    start = len(_MAGIC) + 32
    return content[start:] if content[:start] == _header(path, content[start:]) else None
