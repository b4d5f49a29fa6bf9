"""Writing files atomically, and naming them safely."""

import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trtconform.errors import InputError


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
    with replacing(path) as file:
        file.write(data)


def file_name(text: str) -> str:
    """One path component for any text. Different texts get different names."""
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("._")[:100]
    if plain == text and text:
        return text
    return f"{plain}-{hashlib.sha256(text.encode()).hexdigest()[:8]}".lstrip("-")


def open_error(path: Path) -> str | None:
    """Why `path` cannot hold real data, for the causes that are common to all file types."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        return f"cannot read {path}: {error.strerror}. Check the path."
    if not head:
        return f"{path} is empty. Save or copy it again."
    if head.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`."
    return None
