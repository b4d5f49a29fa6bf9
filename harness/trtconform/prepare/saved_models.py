"""``save_model``: the files of the graphs that are built."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from trtconform._util.files import file_name, require_writable
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph import saving
from trtconform.graph.loading import load_graph
from trtconform.graph.weights import Stored
from trtconform.model.precision import Precision


def saved_path(case: Case, precision: Precision, rank: int, ranks: int) -> Path | None:
    """The file for one rank's graph, if the case saves its graphs."""
    if case.save_model is None:
        return None
    suffix = f"-rank{rank}of{ranks}" if ranks > 1 else ""
    return Path(case.save_model, f"{_stem(case, precision)}{suffix}.onnx")


def require_no_overwrite(case: Case, precision: Precision) -> None:
    """Refuse to save where a graph, or the file of its weights, would replace a file that the case reads."""
    if case.save_model is None:
        return
    folder = Path(case.save_model)
    require_writable(folder)
    pattern = re.compile(rf"{re.escape(_stem(case, precision))}(-rank\d+of\d+)?\.onnx.*", re.IGNORECASE)
    targets = [path for path in folder.glob("*") if pattern.fullmatch(path.name) and path.exists()]
    for source in files_read(case) if targets else ():
        if any(map(source.samefile, targets)):
            raise InputError(f"saving the model would overwrite {source}, which is checked. Choose another folder.")


def save(graph: ir.Model, path: Path) -> None:
    """The graph appears only once it is whole, after any file of its weights."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial", dir=path.parent) as partial:
            saving.save(graph, Path(partial, path.name))
            for file in sorted(Path(partial).iterdir(), reverse=True):
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose a writable folder with free space.") from None


def _stem(case: Case, precision: Precision) -> str:
    return f"{file_name(case.name)}-{precision}"


def files_read(case: Case) -> Iterator[Path]:
    """Those of the case's model and its source, with their weights."""
    named = [*case.source, case.against] if isinstance(case.source, list | tuple) else [case.source, case.against]
    yield from (Path(path) for path in named if isinstance(path, str | os.PathLike))
    graphs = [*case.graphs] if case.against is None else [*case.graphs, load_graph(case.against)]
    for graph in graphs:
        files = {tensor.file.path for _, tensor in saving.weights(graph) if isinstance(tensor, Stored)}
        yield from filter(Path.exists, files)
