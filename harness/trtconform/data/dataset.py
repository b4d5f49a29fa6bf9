"""A dataset: more samples than memory holds, which are read one at a time."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtconform._util import tensors
from trtconform._util.files import as_text
from trtconform._util.user_code import blamed_on
from trtconform.data import arrays
from trtconform.data.functions import find_function, names_function
from trtconform.errors import InputError
from trtconform.graph.signature import TensorSpec

Source = str | os.PathLike[str] | Callable[[], Iterable[Any]] | Sequence[str | os.PathLike[str]]
Ports = Mapping[str, TensorSpec]
_LABELS = ("label", "labels")
_SUFFIXES = (".npy", ".npz", ".json", ".pb", ".bin", ".raw", ".dat")


class Example(NamedTuple):
    """One sample of a dataset."""

    name: str
    inputs: tensors.Tensors
    label: Any = None


class Dataset:
    """Samples that stream through the engine. Each is compared with the float model, and a few get the full check.

    Args:
        sources: Each is a folder of arrays, a glob, a list of files, ``FILE.py:FUNCTION``, or such a function itself.
            That takes no arguments, and yields dicts of inputs, or pairs of such a dict and its label.
        named: For a model with several inputs and a file for each: by input, its folder, glob or list of files.

    Example:
        >>> Case("classifier", "model.onnx", Dataset(load_pictures), metrics=["top1"])
    """

    def __init__(self, *sources: Source, named: Mapping[str, Source] | None = None) -> None:
        self._sources = [_absolute(source) for source in sources]
        self._named = {name: _absolute(source) for name, source in (named or {}).items()}
        if not (self._sources or self._named):
            raise InputError("a Dataset needs a source. Give a folder, a glob, files or a function.")

    @property
    def name(self) -> str:
        """That of its first folder or function."""
        return _name_of([*self._sources, *self._named.values()][0])

    def examples(self, ports: Ports) -> Iterator[Example]:
        """All of them, from the start. `ports` are the model's inputs."""
        for source in self._sources:
            if _is_loader(source):
                yield from _from_function(source, ports)
            else:
                for path in _files(source):
                    yield from _from_files([("", path)], ports)
        files = {name: _files(source) for name, source in self._named.items()}
        if len(set(map(len, files.values()))) > 1:
            counts = ", ".join(f"{len(own):,} for {name!r}" for name, own in files.items())
            raise InputError(f"the inputs have unequal numbers of files: {counts}. Give one of each for every sample.")
        for paths in zip(*files.values(), strict=True):
            yield from _from_files(list(zip(files, paths, strict=True)), ports)

    def likely_count(self) -> int:
        """How many samples its files are likely to hold; 0 if it has a loader, which does not say."""
        if any(map(_is_loader, self._sources)):
            return 0
        return sum(len(_files(source)) for source in (*self._sources, *list(self._named.values())[:1]))

    def __repr__(self) -> str:
        return f"Dataset({self.name!r})"


def is_dataset(path: Path) -> bool:
    """Whether a source of inputs is a loader, a glob, or a folder that is not one of ONNX's test data."""
    if path.is_dir():
        return not arrays.is_test_data(path)
    return names_function(str(path)) or (glob.has_magic(str(path)) and not path.exists())


def _is_loader(source: Any) -> bool:
    return callable(source) or (isinstance(source, str) and names_function(source))


def _absolute(source: Source) -> Any:
    """Another process may have another working folder."""
    if callable(source):
        return source
    if isinstance(source, str | os.PathLike):
        return str(Path(source).expanduser().absolute())
    return [Path(path).absolute() for path in source]


def _name_of(source: Any) -> str:
    if callable(source):
        return str(getattr(source, "__name__", "dataset"))
    if isinstance(source, list):
        return as_text(source[0].parent.name) if source else "dataset"
    if names_function(source):
        return source.rpartition(":")[2] if ".py:" in source.lower() else Path(source).stem
    return as_text(next(part for part in reversed(Path(source).parts) if not glob.has_magic(part)))


def _files(source: str | list[Path]) -> list[Path]:
    if isinstance(source, list):
        return source
    path = Path(source)
    found = list(path.iterdir()) if path.is_dir() else [Path(name) for name in glob.glob(source, recursive=True)]  # noqa: PTH207
    files = [own for own in found if own.suffix.lower() in _SUFFIXES and not own.name.startswith(".")]
    if not files:
        inside = [*found, *(inner for own in found if own.is_dir() for inner in own.iterdir())]
        if any(own.suffix.lower() in arrays.PICTURES for own in inside):
            raise InputError(f"{source} has pictures, and no arrays. {arrays.NEEDS_A_LOADER}")
        raise InputError(f"{source} has no .npy, .npz, JSON or raw file. Check the path.")
    return sorted(files, key=lambda own: re.sub(r"\d+", lambda number: number[0].zfill(20), str(own)))


def _from_files(sources: list[tuple[str, Path]], ports: Ports) -> Iterator[Example]:
    first = sources[0][1]
    sets = arrays.read(sources, ports, "input")
    for found in sets:
        labels = [found.values.pop(key) for key in _LABELS if key in found.values and key not in ports]
        name = found.name if len(sets) > 1 else as_text(first.stem)
        yield Example(f"{as_text(first.parent.name)}/{name}", found.values, labels[0] if labels else None)


def _from_function(source: Any, ports: Ports) -> Iterator[Example]:
    name = _name_of(source)
    function = source if callable(source) else find_function(source, "yields the inputs")
    with blamed_on(f"the loader {name}"):
        items = function()
        if isinstance(items, Mapping) or not isinstance(items, Iterable):
            raise InputError(f"the loader {name} returned a {type(items).__name__}. Have it yield dicts of inputs.")
        items = iter(items)
    count = 0
    while True:
        with blamed_on(f"the loader {name}"):
            item = next(items, _END)
        if item is _END:
            break
        yield _example(f"{name}/{count}", item, ports)
        count += 1
    if not count:
        raise InputError(f"the loader {name} yielded nothing. Have it yield its samples anew each time it is called.")


_END = object()


def _example(name: str, item: Any, ports: Ports) -> Example:
    """The arrays are copied, since a loader may fill the same buffer again."""
    if isinstance(item, Example):
        return item
    inputs, label = item if isinstance(item, tuple | list) and len(item) == 2 else (item, None)
    if hasattr(inputs, "dtype") and len(ports) == 1:
        inputs = dict.fromkeys(ports, inputs)
    if not isinstance(inputs, Mapping):
        raise InputError(f"{name} is a {type(inputs).__name__}. Yield a dict of inputs, or a pair of that and a label.")
    copies = {
        key: np.array(tensors.to_host(value) if tensors.is_torch(value) else value) for key, value in inputs.items()
    }
    return Example(name, copies, label)
