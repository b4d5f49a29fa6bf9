"""A sequence of plain values in a zip file, which is written and read one at a time.

``N.json`` is a value and ``N.M`` one of its blobs. ``header.json`` comes last, and says how many there are.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import wire

_HEADER = "header.json"
DAMAGE = (zipfile.BadZipFile, zlib.error, RuntimeError, OSError, EOFError, LookupError, TypeError, ValueError)
"""What reading a file raises that is cut off, or holds something else."""


def write(path: Path, header: Mapping[str, Any], values: Iterable[Any]) -> None:
    """The file appears only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            count = 0
            for value in values:
                blobs: list[Any] = []
                archive.writestr(f"{count}.json", json.dumps(wire.encode(value, blobs)))
                for number, blob in enumerate(blobs):
                    archive.writestr(f"{count}.{number}", bytes(blob))
                count += 1
            archive.writestr(_HEADER, json.dumps({**header, "count": count}))
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose a writable folder with free space.") from None
    finally:
        if partial.exists():
            partial.unlink()


class Archive:
    """A file that `write` has made. Whatever is wrong with it is an `InputError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._zip = zipfile.ZipFile(path)
            self.header: dict[str, Any] = json.loads(self._zip.read(_HEADER))
            self._count = int(self.header["count"])
        except DAMAGE as error:
            raise self.damaged(error) from None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < self._count:
            raise IndexError(index)
        try:
            content = json.loads(self._zip.read(f"{index}.json"))
            return wire.decode(content, lambda number: bytearray(self._zip.read(f"{index}.{number}")))
        except (*DAMAGE, AttributeError) as error:
            raise self.damaged(error) from None

    def damaged(self, error: object) -> InputError:
        """The error for a file that cannot be read."""
        return InputError(f"{self.path} is truncated or damaged ({error!s:.120}). Copy it again.")
