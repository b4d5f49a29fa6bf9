"""Writing files atomically, and naming them safely."""

import codecs
import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trtconform.errors import InputError

CASE_FILE_SUFFIX = ".trtconform.toml"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose a writable folder with free space.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    """Write all of `data`, or leave `path` as it was."""
    with replacing(path) as file:
        file.write(data)


def require_writable(folder: Path) -> None:
    """For work that would otherwise find out at its end."""
    write_atomically(probe := folder / f".{secrets.token_hex(4)}.probe", b"")
    probe.unlink()


def file_name(text: str) -> str:
    """One path component for any text. Different texts get different names."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("._")[:100]
    if plain == text and text:
        return text
    return f"{plain}-{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:8]}".lstrip("-")


def as_path(text: str) -> Path:
    """The path that a text file names. Where the locale cannot spell it, the file system's names are taken as UTF-8."""
    try:
        name = os.fsencode(text)
    except UnicodeEncodeError:
        name = text.encode(errors="surrogateescape")
    return Path(os.fsdecode(name))


def as_text(name: str | Path) -> str:
    """A file's name as it reads in a UTF-8 locale, for reports and for libraries that take only Unicode."""
    return str(name).encode(errors="surrogateescape").decode(errors="surrogateescape")


def open_error(path: Path) -> str | None:
    """Why `path` cannot hold real data, for the causes that are common to all file types."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            return f"{path} is not an ordinary file. Save its content in one."
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        return f"cannot read {path}: {error.strerror}. Check the path."
    if not head:
        return f"{path} is empty. Save or copy it again."
    if head.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`."
    return None


def read_text(path: Path, most: int) -> str:
    """A text file of at most so many bytes: UTF-8 with or without a byte order mark, or UTF-16 with one."""
    if problem := open_error(path):
        raise InputError(problem)
    if path.stat().st_size > most:
        raise InputError(f"{path} is larger than the {most >> 20:,} MiB that such a text may have. Check the path.")
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_LE, codecs.BOM_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not {error.encoding.upper()} text: line {line} has the byte 0x{error.object[error.start]:02X}. "
            "Save the file as UTF-8."
        ) from None
