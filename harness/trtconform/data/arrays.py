"""Inputs or outputs in .npy, .npz, JSON, raw files or ONNX's test data. Nothing is unpickled."""

import base64
import io
import json
import math
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtconform._util import npy, resources
from trtconform._util.files import as_text, open_error, read_text
from trtconform.data import raw
from trtconform.errors import InputError, TrtconformError
from trtconform.graph.signature import TensorSpec
from trtconform.target import inspector

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
NEEDS_A_LOADER = (
    "Only you know how to resize and normalize it for the model. Write a function that yields the inputs, and give "
    "--inputs FILE.py:FUNCTION."
)
_MOST_JSON = 1 << 30
_TRTEXEC_ERROR = 3e-6
"""It prints six digits."""


@dataclass
class Arrays:
    """The inputs or the outputs of one sample."""

    name: str
    values: dict[str, np.ndarray] = field(default_factory=dict)
    relative_error: float = 0.0
    """What the file's format has added."""


def read(sources: Iterable[tuple[str, Path]], ports: Mapping[str, TensorSpec], role: str) -> list[Arrays]:
    """The sets of arrays in `sources`. `ports` are the model's tensors, and `role` is ``input`` or ``output``.

    Each source is a tensor's name, which may be empty, and a file. Those with a name, or whose file is named after a
    tensor, come last. The first file of each name is in one set, the second in the next, and so on.
    """
    names = list(ports)
    sets: list[Arrays] = []
    loose: dict[str, list[np.ndarray]] = {}
    for name, path in sources:
        if raw.is_raw(path):
            name, array = raw.read(path, name, ports, role)
            found = [Arrays(path.stem, {"": array})]
        else:
            found = _read(path, names, role)
        if not (len(found) == 1 and (name or list(found[0].values) == [""])):
            sets += found
        elif len(found[0].values) != 1:
            raise InputError(f"{path} holds {len(found[0].values)} arrays, and {name}= takes one. Drop the {name}=.")
        elif len(names) == 1 and not name:
            sets.append(Arrays(path.stem, {names[0]: found[0].values[""]}))
        elif name or as_text(path.stem) in names:
            loose.setdefault(name or as_text(path.stem), []).extend(found[0].values.values())
        else:
            raise InputError(f"{path} is one array, and the model's {role}s are {list(names)}. Write NAME={path.name}.")
    if len({len(arrays) for arrays in loose.values()}) > 1:
        counts = ", ".join(f"{len(arrays)} for {name!r}" for name, arrays in loose.items())
        raise InputError(f"the {role}s have unequal numbers of files: {counts}. Give one of each for every sample.")
    sets += [Arrays("given", dict(zip(loose, arrays, strict=True))) for arrays in zip(*loose.values(), strict=True)]
    for index, arrays in enumerate(sets):
        arrays.name = as_text(arrays.name)
        while any(arrays.name == earlier.name for earlier in sets[:index]):
            arrays.name += f"-{index}"
    return sets


def _read(path: Path, names: Sequence[str], role: str) -> list[Arrays]:
    """An array without a name has the name ''."""
    if path.is_dir():
        return _test_data(path, names, role)
    if problem := open_error(path):
        raise InputError(problem)
    with path.open("rb") as file:
        head = file.read(64)
    if path.suffix.lower() in PICTURES:
        raise InputError(f"{path} is a picture. {NEEDS_A_LOADER}")
    try:
        if head.startswith(b"\x93NUMPY"):
            return [Arrays(path.stem, {"": npy.load(path)})]
        if head.startswith(b"PK"):
            return [Arrays(path.stem, _npz(path, names))]
        if head[0] == 0x80:
            raise InputError(f"{path} is a pickle, which is never loaded. Save the arrays with numpy.savez.")
        if path.suffix.lower() == ".pb":
            name, array = _tensor_proto(path)
            return [Arrays(path.stem, {name if name in names and len(names) == 1 else "": array})]
        if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"[", b"{"):
            return _json(path)
    except TrtconformError:
        raise
    except Exception as error:  # each format's parser has errors of its own
        raise InputError(f"{path} is truncated or damaged ({error!s:.120}). Save or copy it again.") from None
    raise InputError(f"{path} is not .npy, .npz, JSON or an ONNX tensor. Use numpy.savez, or name a raw file .bin.")


def _npz(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.filename.startswith("__MACOSX")]
        if not members or not all(member.filename.endswith(".npy") for member in members):
            raise InputError(f"{path} is no .npz file; pickles, such as torch's, are never loaded. Use numpy.savez.")
        resources.require_memory(4 * sum(member.file_size for member in members), str(path), "Use smaller arrays.")
        arrays = {member.filename.removesuffix(".npy"): npy.read(archive.open(member), path) for member in members}
    unnamed = list(arrays) == [f"arr_{index}" for index in range(len(names))]
    return dict(zip(names, arrays.values(), strict=True)) if unnamed else arrays


def _tensor_proto(path: Path) -> tuple[str, np.ndarray]:
    if problem := open_error(path):
        raise InputError(problem)
    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.data_location == tensor.EXTERNAL:
            raise ValueError("its values are in another file")
        return tensor.name, npy.numeric(onnx.numpy_helper.to_array(tensor), path)
    except TrtconformError:
        raise
    except Exception as error:  # protobuf's, or NumPy's for a wrong size
        raise InputError(f"{path} is not a whole ONNX tensor ({error!s:.120}). Save or copy it again.") from None


def _numbered(folder: Path, pattern: str) -> list[Path]:
    matches = {path: re.fullmatch(pattern, path.name, re.IGNORECASE) for path in folder.iterdir()}
    return [path for _, path in sorted((int(match[1]), path) for path, match in matches.items() if match)]


def is_test_data(folder: Path) -> bool:
    """Whether a folder has the layout of ONNX's test data."""
    return bool(_numbered(folder, r"(?:test_data_set|input|output)_(\d+)(?:\.pb)?"))


def _test_data(folder: Path, names: Sequence[str], role: str) -> list[Arrays]:
    sets = []
    for data_set in _numbered(folder, r"test_data_set_(\d+)") or [folder]:
        if not (tensors := [_tensor_proto(file) for file in _numbered(data_set, rf"{role}_(\d+)\.pb")]):
            raise InputError(f"{data_set} has no {role}_0.pb. Name a file, or a folder of ONNX test data.")
        if {name for name, _ in tensors} != set(names) and len(tensors) == len(names):
            tensors = [(name, array) for name, (_, array) in zip(names, tensors, strict=True)]
        sets.append(Arrays(data_set.absolute().name, dict(tensors)))
    return sets


def parse_json(path: Path) -> Any:
    """With Polygraphy's arrays decoded. Its own reader would give a torch tensor's pickle to torch."""

    def decode(entry: dict[str, Any]) -> Any:
        kind = entry.get("polygraphy_class")
        if kind == "Tensor":
            raise InputError(f"{path} holds pickled torch tensors, which are never loaded. Save NumPy arrays.")
        if kind == "ndarray":
            return npy.read(io.BytesIO(base64.b64decode(entry["array"])), path)
        return entry["values"] if kind in ("LazyArray", "LazyNumpyArray") else entry

    try:
        text = read_text(path, _MOST_JSON)
        is_of_trtexec = '"dimensions"' in text[:4096]
        return (inspector.parse_json if is_of_trtexec else json.loads)(text, object_hook=decode)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is truncated or is not JSON ({error}). Save or copy it again.") from None


def _json(path: Path) -> list[Arrays]:
    content = parse_json(path)
    if isinstance(content, dict) and content.get("polygraphy_class") == "RunResults":
        if len(content["lst"]) != 1:
            raise InputError(f"{path} has the runners {[runner[0] for runner in content['lst']]}. Save only one.")
        content = [iteration["outputs"] for iteration in content["lst"][0][1]]
    entries = content if isinstance(content, list) else [content]
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f'{path} does not name its arrays. Write it as {{"NAME": [...]}}.')
    if all({"name", "dimensions", "values"} <= entry.keys() for entry in entries):
        return [Arrays(path.stem, {entry["name"]: _from_trtexec(entry) for entry in entries}, _TRTEXEC_ERROR)]
    return [
        Arrays(
            f"{path.stem}-{index}" if len(entries) > 1 else path.stem,
            {name: npy.numeric(np.asarray(value), path) for name, value in entry.items()},
        )
        for index, entry in enumerate(entries)
    ]


def _from_trtexec(entry: dict[str, Any]) -> np.ndarray:
    """An axis whose length depends on the data is -1. Most releases of trtexec then write no values."""
    shape = [int(size) for size in re.findall(r"-?\d+", str(entry["dimensions"]))]
    if -1 in shape and (not entry["values"] or shape.count(-1) > 1):
        raise InputError(
            f"trtexec has not written the values or the shape of {entry['name']!r}, whose shape depends on the data. "
            "Have the plan run by --engine, or by `trtconform pack`."
        )
    if -1 not in shape and len(entry["values"]) != math.prod(shape):
        raise ValueError(f"{entry['name']!r} has {len(entry['values'])} values for the shape {shape}")
    return np.asarray(entry["values"]).reshape(shape)
