"""A dataset as a job holds it. Its samples are further calls, and a user's functions are named again for judging."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtconform._util import progress, tensors
from trtconform.backends.tensorrt.types import all_from_target, all_to_target
from trtconform.case import Case
from trtconform.data.dataset import Dataset, Example
from trtconform.data.metrics import choosing
from trtconform.errors import InputError
from trtconform.graph.signature import Signature
from trtconform.model.checklist import Subject
from trtconform.prepare.datasets import calibration_samples, examples_of
from trtconform.prepare.prepared import PreparedCase
from trtconform.target import archive
from trtconform.target.job import INPUTS, Job
from trtconform.target.tensors import Tensor

Json = dict[str, Any]
_LABELS = "labels.zip"


def write_datasets(
    prepared: PreparedCase, folder: Path, start: int, calls: list[Json], calibration: list[int]
) -> Iterator[tensors.Tensors]:
    """The further entries of the job's inputs, from `start` on. Taking them fills `calls` and `calibration`."""
    case = prepared.case
    labels = []
    if case.dataset is not None and prepared.items(Subject.DATASET):
        signature = Signature(Signature.of(case.graph).inputs, {}, prepared.profiles)
        for number, example in enumerate(examples_of(case, case.dataset)):
            progress.report(f"{case.name}: packing {number + 1:,} samples of {case.dataset.name}")
            call: Json = {"position": 0, "token": None, "carried": {}, "timed": False, "traced": False}
            place = {"inputs": start + number, "profile": signature.profile_for(example.inputs)}
            calls.append(call | place | {"example": example.name, "label": number})
            labels.append(_plain(example.label, example.name))
            yield example.inputs
        archive.write(folder / _LABELS, {}, labels)
    for sample in calibration_samples(case) if case.calibration or case.dataset else ():
        calibration.append(start + len(labels) + len(calibration))
        yield sample.inputs


def _plain(label: Any, name: str) -> Any:
    if label is None or isinstance(label, str | int | float):
        return label
    if isinstance(label, Mapping):
        return {str(key): _plain(own, name) for key, own in label.items()}
    if isinstance(label, list | tuple):
        return [_plain(own, name) for own in label]
    if not hasattr(label, "dtype"):
        raise InputError(f"the label of {name} is a {type(label).__name__}. A job takes arrays, numbers and texts.")
    array = tensors.to_host(label)
    return array.tolist() if array.dtype.kind in "US" else all_to_target({"": np.asarray(array)})[""]


def _restored(label: Any) -> Any:
    if isinstance(label, Tensor):
        return label.numpy()
    if isinstance(label, dict):
        return {key: _restored(own) for key, own in label.items()}
    return [_restored(own) for own in label] if isinstance(label, list) else label


def labels_of(job: Job) -> archive.Archive | None:
    """None for a job without a dataset."""
    return archive.Archive(job.file(_LABELS)) if _LABELS in job.manifest["files"] else None


def example_of(inputs: archive.Archive, labels: archive.Archive | None, call: Json) -> Example:
    """The sample that a call takes."""
    label = None if labels is None else _restored(labels[call["label"]])
    return Example(call["example"], all_from_target(inputs[call["inputs"]]), label)


def thaw_dataset(job: Job) -> Dataset | None:
    """The job's, read from its own files."""
    if not (frozen := job.manifest["case"].get("dataset")):
        return None

    def examples() -> Iterator[Example]:
        files = archive.Archive(job.file(INPUTS)), labels_of(job)
        return (example_of(*files, call) for call in job.manifest["calls"] if "example" in call)

    examples.__name__ = frozen["name"]
    return Dataset(examples)


def freeze_scoring(case: Case) -> Json | None:
    """The names of the dataset and of what scores it."""
    if case.dataset is None:
        return None
    names = list(map(choosing.name_of, case.metrics))
    limits = case.max_drop if isinstance(case.max_drop, dict) else dict.fromkeys(names, case.max_drop)
    functions = [own for own in (*case.metrics, case.postprocess) if own and choosing.is_function(own)]
    return {
        "name": case.dataset.name,
        "metrics": names,
        "max_drop": {name: "inf" if own == math.inf else own for name, own in limits.items() if own is not None},
        "functions": list(map(choosing.name_of, functions)),
    }


def with_scoring(
    case: Case, job: Job, metrics: Sequence[str], postprocess: str | None, max_drop: float | dict[str, float] | None
) -> Case:
    """The job's case with the metrics that it was packed with, and with those that the judge names."""
    frozen = job.manifest["case"].get("dataset") or {"metrics": [], "max_drop": {}, "functions": []}
    named = {choosing.name_of(own) for own in (*metrics, postprocess) if own}
    if lacking := [name for name in frozen["functions"] if name not in named]:
        raise InputError(
            f"the job is scored by your function {lacking[0]}, and nothing in a job is executed. Name it again with "
            "--metric or --postprocess."
        )
    shipped = [name for name in frozen["metrics"] if name in choosing.SHIPPED and name not in named]
    limits = {name: float(own) for name, own in frozen["max_drop"].items()}
    if isinstance(max_drop, dict) or max_drop is None:
        max_drop = limits | (max_drop or {}) or None
    return case.replace(metrics=[*shipped, *metrics], postprocess=postprocess, max_drop=max_drop)
