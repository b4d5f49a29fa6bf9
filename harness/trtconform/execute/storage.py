"""A recording as a file, to be judged later or on another machine.

It is a zip archive: ``recording.json`` says what was run, ``N.json`` is an entry, and ``N.M`` has the bytes of one of
its arrays. Both ways it streams, an entry at a time, and nothing in it is executed.
"""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import ml_dtypes
import numpy as np

from trtconform._util import tensors
from trtconform._util.files import open_error, replacing
from trtconform.errors import InputError
from trtconform.model.arithmetic import Arithmetic
from trtconform.model.recording import DebugRun, Entry, KernelTrace, Recording, Trace
from trtconform.model.result import Build, Error
from trtconform.prepare.prepared import PreparedCase
from trtconform.status import Status

FORMAT = 1

_HEADER = "recording.json"
_TYPES = {kind.__name__: kind for kind in (*get_args(Entry), Arithmetic, Build, DebugRun, Error, KernelTrace, Trace)}
_DAMAGE = (zipfile.BadZipFile, zlib.error, RuntimeError, OSError, EOFError)
_NONSENSE = (KeyError, TypeError, ValueError, AttributeError)


def save(recording: Recording, prepared: PreparedCase, path: Path) -> None:
    """Write one rank's recording of a case. The file appears only once it is whole."""
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        count = 0
        for count, entry in enumerate(recording, 1):
            arrays: list[np.ndarray] = []
            archive.writestr(f"{count}.json", json.dumps(_encode(entry, arrays)))
            for number, array in enumerate(arrays):
                archive.writestr(f"{count}.{number}", array.tobytes())
        archive.writestr(_HEADER, json.dumps({"format": FORMAT, "made_from": _made_from(prepared), "entries": count}))


def load(prepared: PreparedCase, path: Path) -> Iterator[Entry]:
    """The entries in a file. Raises `InputError` if it is damaged, or is the recording of another case."""
    if problem := open_error(path):
        raise InputError(problem)
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(_HEADER))
            _require_own(header, prepared, path)
            for count in range(1, header["entries"] + 1):
                yield _read_entry(archive, count)
    except (*_DAMAGE, *_NONSENSE) as error:
        raise InputError(f"{path} is truncated or is no recording ({error!s:.120}). Copy it again.") from None


def _read_entry(archive: zipfile.ZipFile, count: int) -> Entry:
    return _decode(json.loads(archive.read(f"{count}.json")), lambda number: archive.read(f"{count}.{number}"))


def _made_from(prepared: PreparedCase) -> dict[str, Any]:
    return {
        "graph": prepared.whole.digest,
        "precision": str(prepared.precision),
        "nodes kept in fp32": sorted(prepared.case.keep_fp32),
        "rank count": prepared.ranks,
        "inputs": [step.sample.digest for step in prepared.steps],
    }


def _require_own(header: Mapping[str, Any], prepared: PreparedCase, path: Path) -> None:
    if header["format"] > FORMAT:
        raise InputError(f"{path} has format {header['format']}, from a later trtconform. Upgrade trtconform.")
    if other := [key for key, value in _made_from(prepared).items() if header["made_from"][key] != value]:
        raise InputError(f"{path} is of another case: it differs in its {' and '.join(other)}. Record it again.")


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, np.ndarray | np.generic) or tensors.is_torch(value):
        array = tensors.to_host(value)
        arrays.append(array.astype(tensors.dtype_of(array), copy=False))
        return {"array": len(arrays) - 1, "dtype": array.dtype.name, "shape": array.shape}
    if dataclasses.is_dataclass(value):
        return {
            "type": type(value).__name__,
            "fields": {name: _encode(own, arrays) for name, own in vars(value).items()},
        }
    if isinstance(value, Mapping):
        return {"named": {name: _encode(own, arrays) for name, own in value.items()}}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_encode(own, arrays) for own in value]
    return value


def _decode(content: Any, read: Callable[[int], bytes]) -> Any:
    if isinstance(content, list):
        return tuple(_decode(own, read) for own in content)
    if not isinstance(content, dict):
        return content
    if "array" in content:
        dtype = np.dtype(getattr(ml_dtypes, content["dtype"], content["dtype"]))
        return np.frombuffer(bytearray(read(content["array"])), dtype).reshape(content["shape"])
    if "named" in content:
        return {name: _decode(own, read) for name, own in content["named"].items()}
    fields = {name: _decode(own, read) for name, own in content["fields"].items()}
    if content["type"] == Error.__name__:
        fields["failure"] = Status(fields["failure"])
    return _TYPES[content["type"]](**fields)
