"""Gathering runs from a history, and from the results.json files that CI has kept."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from trtconform.errors import InputError
from trtconform.reporting import results, schema
from trtconform.tools.history.entries import FORMAT, Entry, entry_of

_PATTERNS = ("results*.json", "????????T??????Z-*.json")


def read_all(sources: Sequence[Path]) -> tuple[list[Entry], list[str]]:
    """The runs, each once and the oldest first; and why each file in a folder that cannot be used was left out."""
    found: dict[str, Entry] = {}
    problems = []
    for source in sources:
        for path in _files_in(source) if source.is_dir() else [source]:
            try:
                entry = _read(path)
            except InputError as error:
                if path == source:
                    raise
                problems.append(str(error))
            else:
                found.setdefault(entry.id, entry)
    return sorted(found.values(), key=lambda entry: (entry.started, entry.id)), problems


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for pattern in _PATTERNS for path in folder.rglob(pattern))


def _read(path: Path) -> Entry:
    if path.suffix.lower() == ".zip":
        raise InputError(f"{path} is an archive. Unpack it, and give the folder.")
    content = results.read_json(path, "Restore it, or delete it.")
    if not (isinstance(content, dict) and "models" in content):
        return _of_results(results.validated(content, path), path)
    results.require_format(content, FORMAT, path)
    if problem := schema.problem(content, Entry):
        raise InputError(f"{path} is not a whole entry of a history: {problem}. Restore it, or delete it.")
    return Entry.model_validate(content)


def _of_results(content: results.Json, path: Path) -> Entry:
    if not content["finished"]:
        raise InputError(f"{path} is of a run that did not finish. Give that of a finished one.")
    try:
        return entry_of(content)
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise InputError(f"{path} has no valid {field!r}. Give a results.json as a run wrote it.") from None
