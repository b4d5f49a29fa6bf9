"""Keeping models of one name apart in the reports, and saying once what holds for several."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from trtconform._util.files import CASE_FILE_SUFFIX
from trtconform.reporting.results import Json

ANY_MODEL = "model"
"""The name of model.onnx, which only its folder tells from another."""


def folder_of(test: Json) -> str:
    """That of the test's case file, from the rootdir. Empty in the rootdir, and for any other test."""
    file = test["id"].partition("::")[0]
    return file.rpartition("/")[0] if file.lower().endswith(CASE_FILE_SUFFIX) else ""


def in_folder(name: str, folder: str) -> str:
    """A model's name with its folder, which is not said twice."""
    if not folder or name == folder or name.startswith(f"{folder}/"):
        return name
    return folder if name in (ANY_MODEL, PurePosixPath(folder).name) else f"{folder}/{name}"


def renamed(test: Json, name: str) -> Json:
    """The test with another ``workload``, also where its notes begin with that."""
    old = test["workload"]
    if not old:
        return test
    notes = [name + note.removeprefix(old) if _is_about(note, old) else note for note in test["notes"]]
    return test | {"workload": name, "notes": notes}


def kept_apart(tests: Sequence[Json]) -> list[Json]:
    """The tests, with a folder in each workload's name that would otherwise be ambiguous."""
    folders: dict[str, set[str]] = {}
    for test in tests:
        folders.setdefault(test["workload"], set()).add(folder_of(test))
    ambiguous = {ANY_MODEL, *(name for name, own in folders.items() if name and len(own) > 1)}
    return [
        renamed(test, in_folder(test["workload"], folder_of(test))) if test["workload"] in ambiguous else test
        for test in tests
    ]


def shared_notes(tests: Sequence[Json]) -> list[str]:
    """The tests' notes, each once. Those that differ only in the model that they begin with are one line."""
    subjects: dict[str, dict[str, None]] = {}
    for test in tests:
        for note in test["notes"]:
            name = test["workload"] if test["workload"] and _is_about(note, test["workload"]) else ""
            subjects.setdefault(note.removeprefix(name), {})[name] = None
    models = {test["workload"] for test in tests if test["workload"]}
    lines = []
    for rest, names in subjects.items():
        subject = ", ".join(filter(None, names))
        if len(names) > 1:
            subject = "every model" if models == names.keys() else f"each of {subject}"
        lines.append(subject + rest)
    return lines


def _is_about(note: str, name: str) -> bool:
    return note.startswith((f"{name}:", f"{name} "))
