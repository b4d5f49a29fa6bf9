"""What a case takes from its dataset before anything runs."""

import itertools
from collections.abc import Iterator
from typing import TypeVar

from trtconform._util import progress
from trtconform._util.memo import per_object
from trtconform.case import Case
from trtconform.data.dataset import Dataset, Example
from trtconform.data.metrics import choosing
from trtconform.errors import InputError
from trtconform.graph.pytorch import is_module
from trtconform.graph.signature import Signature
from trtconform.model.result import CaseResult
from trtconform.model.samples import DatasetSample, Sample, Step, shaping
from trtconform.prepare.sharding import interface

AnyCase = TypeVar("AnyCase", bound=Case)
FIRST = 2
"""So many samples of a dataset always get the full check."""
MOST_IN_FULL = 64
"""Where a dataset cannot stream, all its samples get the full check, if there are no more than this."""
_USUAL_CALIBRATION = 100


def examples_of(case: Case, dataset: Dataset) -> Iterator[Example]:
    """Each is checked against the model's inputs and, if it is to be run, against the case's profiles."""
    if is_module(case.source):
        yield from dataset.examples({})
        return
    signature = Signature.of(interface(case))
    for example in dataset.examples(signature.inputs):
        try:
            inputs = signature.conform(example.inputs)
            if case.profiles and dataset is not case.calibration:
                Signature(signature.inputs, signature.outputs, case.profiles).profile_for(inputs)
        except InputError as error:
            raise InputError(f"{example.name}: {error}") from None
        yield example._replace(inputs=inputs)


def can_stream(case: Case) -> bool:
    """False for ranks, for decoding, and for outputs that were made elsewhere."""
    on_ranks = case.shard or case.sharding or (not is_module(case.source) and case.came_sharded)
    return not (on_ranks or case.decode or case.outputs)


@per_object
def with_first_samples(case: Case) -> Case:
    """The case with the samples of its dataset that are always judged in full, as steps before its own."""
    if case.dataset is None or any(isinstance(sample, DatasetSample) for sample in case.samples):
        return case
    steps = [Step(sample) for sample in first_samples(case, case.dataset, streams=can_stream(case))]
    return case.replace(samples=(), steps=[*steps, *case.all_steps])


def first_samples(case: Case, dataset: Dataset, *, streams: bool) -> list[Sample]:
    """The first few and, if the samples have to give the profile, those with the least and greatest sizes."""
    examples = dataset.examples({}) if case.decode and not streams else examples_of(case, dataset)
    chosen = list(itertools.islice(examples, FIRST if streams else MOST_IN_FULL + 1))
    if len(chosen) > MOST_IN_FULL:
        raise InputError(
            f"the dataset {dataset.name} has more than {MOST_IN_FULL} samples, and cannot stream through ranks, "
            "decoding or outputs that were made elsewhere. Give fewer, or check it on one device by itself."
        )
    is_dynamic = is_module(case.source) or any(port.dynamic for port in Signature.of(case.graph).inputs.values())
    if is_dynamic and not case.profiles:
        chosen += _extremes(itertools.chain(chosen, examples), dataset.name)
    unique: dict[str, Example] = {}
    for example in chosen:
        while unique.get(example.name, example) is not example:
            example = example._replace(name=f"{example.name}+")
        unique[example.name] = example
    return [DatasetSample(name, example.inputs) for name, example in unique.items()]


def _extremes(examples: Iterator[Example], name: str) -> list[Example]:
    found: dict[tuple[str, int, int], tuple[int, Example]] = {}
    for count, example in enumerate(examples):
        progress.report(f"reading the shapes of {name}: {count + 1:,} samples")
        for port, array in example.inputs.items():
            for (axis, size), sign in itertools.product(enumerate(array.shape), (-1, 1)):
                if (port, axis, sign) not in found or sign * size > found[port, axis, sign][0]:
                    found[port, axis, sign] = sign * size, example
    return [example for _, example in found.values()]


def with_failed_samples(case: AnyCase, result: CaseResult) -> AnyCase:
    """The case with those samples of its dataset as further steps that have failed in `result`."""
    failed = {check.sample: check.step for check in result.checks if check.failed and check.step}
    return case.replace(samples=(), steps=[*case.all_steps, *failed.values()]) if failed else case


def calibration_samples(case: Case) -> Iterator[Sample]:
    """Those of its own data for calibrating; or else the first of its dataset, or its samples."""
    if case.calibration is not None:
        examples = examples_of(case, case.calibration)
    elif case.dataset is not None:
        examples = itertools.islice(examples_of(case, case.dataset), _USUAL_CALIBRATION)
    else:
        return iter(shaping(case.samples))
    return (Sample(example.name, example.inputs) for example in examples)


def describe_calibration(case: Case) -> str:
    """What `calibration_samples` gives, in words."""
    if case.calibration is not None:
        return f"calibrated on {case.calibration.name}"
    if case.dataset is not None:
        return f"calibrated on up to {_USUAL_CALIBRATION} of the samples that score it; --calibration takes others"
    return "calibrated on its samples"


def refuse_unusable_metrics(case: Case) -> None:
    """Raise an error for metrics that cannot be measured, and for options that need one."""
    names = [choosing.name_of(metric) for metric in case.metrics]
    if not names and (case.postprocess is not None or case.max_drop is not None):
        raise InputError("max_drop and postprocess are for a metric, and there is none. Add --metric, or drop them.")
    if names and case.dataset is None:
        raise InputError("a metric needs a dataset. Give --inputs a folder, a glob or FILE.py:FUNCTION.")
    if names and not can_stream(case):
        raise InputError("a metric is measured on an engine on one device, with no decoding. Drop one of the two.")
    if len(set(names)) < len(names):
        raise InputError(f"the metrics are {names}, and one is there twice. Drop or rename it.")
    limits = case.max_drop if isinstance(case.max_drop, dict) else dict.fromkeys(names, case.max_drop or 0)
    for name, limit in limits.items():
        if name not in names or not (isinstance(limit, int | float) and limit >= 0):
            raise InputError(f"max_drop of {name!r} is {limit!r}. Give a number from 0 up, for one of {names}.")
    for metric in case.metrics:
        choosing.choose(metric)
    choosing.predictor(case.postprocess)
