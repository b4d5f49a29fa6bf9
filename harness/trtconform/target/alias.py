"""Giving a loaded shared library a second name, without touching its file or its folder."""

import contextlib
import ctypes
import os
import struct
import sys
from pathlib import Path

_LOAD = 1
_DYNAMIC = 2
_STACK = 0x6474E551
_NEEDED = 1
_STRTAB = 5
_SYMTAB = 6
_STRSZ = 10
_SYMENT = 11
_SONAME = 14


def give_alias(name: str, alias: str) -> None:
    """Make ``dlopen(alias)`` find the library `name`, by loading an empty library of that alias which needs it.

    Only Linux has such names. The empty library lies in memory, as a temporary folder may forbid executing it.
    """
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):
        ctypes.CDLL(alias)
        return
    file = ctypes.CDLL(None).memfd_create(alias.encode(), 0)  # not every Python was built with os.memfd_create
    os.write(file, _empty_library(name, alias))
    ctypes.CDLL(f"/proc/self/fd/{file}")  # the file stays open, so that the next one has another path


def _empty_library(needs: str, name: str) -> bytes:
    strings = f"\0{needs}\0{name}\0".encode()
    dynamic_at = 64 + 3 * 56
    symbols_at = dynamic_at + 7 * 16
    strings_at = symbols_at + 24
    size = strings_at + len(strings)
    with Path(sys.executable).open("rb") as python:
        identification, machine = struct.unpack("=16s2xH", python.read(20))
    header = struct.pack("=16sHHIQQQIHHHHHH", identification, 3, machine, 1, 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    segments = [(_LOAD, 0, size, 0x10000), (_DYNAMIC, dynamic_at, 7 * 16, 8), (_STACK, 0, 0, 16)]
    entries = [_NEEDED, 1, _SONAME, len(needs) + 2, _STRTAB, strings_at, _STRSZ, len(strings)]
    return b"".join(
        [
            header,
            *(
                struct.pack("=IIQQQQQQ", kind, 6, at, at, at, length, length, step)
                for kind, at, length, step in segments
            ),
            struct.pack("=14Q", *entries, _SYMTAB, symbols_at, _SYMENT, 24, 0, 0),
            bytes(24),
            strings,
        ]
    )
