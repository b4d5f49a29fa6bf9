"""Judging a dataset: every sample cheaply against the float model, the worst few in full, and all by the metrics."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from trtconform._util import progress, tensors
from trtconform._util.plurals import plural
from trtconform.backends.base import Engine
from trtconform.backends.cpu.backend import open_engine
from trtconform.compare.expected import OVERFLOWS
from trtconform.compare.parts import PartErrors, energy_of
from trtconform.data.dataset import Example
from trtconform.data.metrics.choosing import Meter, predictor
from trtconform.errors import BuildError, NotJudged, PluginError, RunError
from trtconform.graph.widen import upcast
from trtconform.judging.context import Context
from trtconform.model.checklist import EVERY_SAMPLE, FLOAT_MODEL, WORST_SAMPLES, Check, Subject
from trtconform.model.precision import Precision
from trtconform.model.recording import ExampleRun, Run, StreamEnded
from trtconform.model.samples import DatasetSample, Step
from trtconform.model.scores import Score, Streamed
from trtconform.reference.source_model import source_of
from trtconform.status import Status
from trtconform.target import inspector

JudgeInFull = Callable[[Context, Run], Iterable[Check]]


class StreamJudge:
    """Keeps the worst runs, and a few numbers of each other one."""

    def __init__(self, context: Context, judge_in_full: JudgeInFull) -> None:
        self._context = context
        self._case = context.prepared.case
        self._judge_in_full = judge_in_full
        self._meters = [Meter(metric) for metric in self._case.metrics]
        self._predict = predictor(self._case.postprocess)
        self._errors: list[float] = []
        self._worst: dict[str, tuple[float, ExampleRun]] = {}
        """By kind of error, its largest and the run that has it."""
        self._not_finite: list[str] = []
        self._obstacle = ""

    @functools.cached_property
    def _float_model(self) -> Engine:
        source = source_of(self._case)
        return open_engine(upcast((source.case if source else self._case).graph), Precision.FP32)

    def add(self, run: ExampleRun) -> None:
        """Take in one sample."""
        if self._obstacle:
            return
        try:
            expected = self._float_model.run(run.inputs)
        except (BuildError, RunError, PluginError) as problem:
            self._obstacle = f"the float model cannot run the sample {run.name}: {problem}"
            return
        outputs = {name: tensors.to_host(run.outputs[name]) for name in expected}
        errors: dict[str, float] = {}
        for name, wanted in expected.items():
            for kind, error in _errors_of(outputs[name], wanted).items():
                errors[kind] = max(error, errors.get(kind, 0.0))
        self._errors.append(errors.get("overall", 0.0))
        if math.isinf(self._errors[-1]):
            self._not_finite.append(run.name)
        for kind, error in errors.items():
            if error > self._worst.get(kind, (0.0,))[0]:
                self._worst[kind] = error, run
        predictions = [self._predict(own) for own in (outputs, expected)] if self._meters else []
        for meter in self._meters:
            meter.add(Example(run.name, run.inputs, run.label), *predictions)

    def checks(self, end: StreamEnded) -> Iterator[Check]:
        """After the last sample."""
        if self._obstacle:
            yield Check.not_judged(Subject.DATASET, EVERY_SAMPLE, FLOAT_MODEL, why=self._obstacle)
            return
        worst = {run.name: run for _, run in self._worst.values()}
        checks = [check for run in worst.values() for check in self._in_full(run, end)]
        yield from checks
        if all(check.passed for check in checks):
            yield Check.on(Subject.DATASET, WORST_SAMPLES, problem=None)
        yield self._check_of_all(end, tuple(worst), by_rounding=any(check.by_rounding for check in checks))
        for meter in self._meters:
            progress.report(f"{self._case.name} in {self._context.prepared.precision}: scoring by {meter.name}")
            item = self._context.prepared.item(Subject.METRIC, meter.name)
            assert item is not None
            yield _check_of_a_metric(meter.score(float(item.limit)))

    def _in_full(self, run: ExampleRun, end: StreamEnded) -> Iterator[Check]:
        """As if it were the case's only step. Which samples these are changes, so the gate does not compare them."""
        step = Step(DatasetSample(run.name, run.inputs))
        context = self._context.only(step)
        place: dict[str, Any] = {"subject": Subject.DATASET, "output": WORST_SAMPLES, "sample": run.name, "step": step}
        try:
            debug = end.debug(step, run.outputs) if end.debug else None
            checks = list(self._judge_in_full(context, Run(0, run.outputs, debug)))
        except NotJudged as reason:
            yield dataclasses.replace(Check.not_judged(Subject.DATASET, why=str(reason)), **place)
            return
        for check in checks:
            item = context.prepared.item(check.subject, check.output)
            if self._meters and _is_only_inexact(check):
                problem = (check.message or "").partition(". ")[0]
                subject = f"{self._case.name} in {context.prepared.precision}, on {run.name}"
                note = f"{subject}: {problem}. The metric decides"
                yield Check.on(Subject.DATASET, WORST_SAMPLES, problem=None, sample=run.name, notes=(note,))
            elif check.judged or not (check.passed or (item and item.optional)):
                yield dataclasses.replace(check, **place)

    def _check_of_all(self, end: StreamEnded, worst: tuple[str, ...], *, by_rounding: bool) -> Check:
        assert self._case.dataset is not None
        summary = Streamed(
            name=self._case.dataset.name,
            samples=len(self._errors),
            typical_error=statistics.median(self._errors),
            largest_error=max(self._errors),
            worst=worst,
            **costs(end, self._context.prepared.precision),
        )
        problem = None
        if self._not_finite:
            count = f"{len(self._not_finite):,} of {plural(summary.samples, 'sample')}"
            problem = f"{count} give NaN or infinity, and the float model does not. The first is {self._not_finite[0]}."
        facts = {"details": summary, "by_rounding": by_rounding and bool(problem)}
        return Check.on(Subject.DATASET, EVERY_SAMPLE, FLOAT_MODEL, problem=problem, **facts)


def _is_only_inexact(check: Check) -> bool:
    """Whether it is above the ceiling as a correct engine is. Among thousands of samples, some are that delicate."""
    is_of_rounding = check.failed and check.by_rounding and check.subject == Subject.OUTPUT and not check.tolerance
    return is_of_rounding and OVERFLOWS not in (check.message or "")


def costs(end: StreamEnded, precision: Precision) -> dict[str, Any]:
    """The fields of `Streamed` that say what a run takes, and which layers are in the way of a quantized precision."""
    found = {"seconds": statistics.median(end.timing["seconds"]), "device_bytes": end.timing.get("device_bytes")}
    if precision not in (Precision.INT8, Precision.FP8):
        return found
    seconds = {kernel["name"]: kernel["seconds"] for kernel in end.timing.get("kernels") or ()}
    layers = sorted(inspector.read_layers(end.layers), key=lambda layer: -seconds.get(layer.name, 0.0))
    fell_back = (layer for layer in layers if layer.computes and inspector.lowest_precision([layer]) != precision)
    reformats = tuple(layer.name for layer in layers if layer.kind == "Reformat")
    return found | {"fell_back": tuple(layer.name for layer in fell_back), "reformats": reformats}


def _errors_of(actual: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    """By kind, a figure by which to rank the samples. Only the full check tells whether rounding explains it."""
    if actual.shape != expected.shape:
        return {"discrete": math.inf}
    if not tensors.is_float(expected.dtype):
        return {"discrete": float(np.mean(actual != expected)) if expected.size else 0.0}
    finite = np.isfinite(expected)
    got, wanted = (np.where(finite, tensors.wide(values), 0.0) for values in (actual, expected))
    if not np.isfinite(got).all():
        return {"overall": math.inf}
    if not expected.size:
        return {}
    parts = PartErrors()
    parts.add(got, wanted)
    errors = np.abs(got - wanted)
    energy = max(energy_of(wanted), 1e-60)
    overall = max([math.sqrt(float(np.square(errors).sum()) / energy), *parts.errors.values()])
    return {"overall": overall, "single": float(errors.max()) / math.sqrt(energy / wanted.size)}


def _check_of_a_metric(score: Score) -> Check:
    place = (Subject.METRIC, score.name, FLOAT_MODEL)
    on = f"{score}, on {plural(score.samples, 'sample')}"
    if score.is_beyond:
        problem = f"{on}. The most that it may lose is {score.max_drop:g}."
        problem += "".join(
            f"\n  worst: {own.sample}, from {own.reference:.4g} to {own.score:.4g}" for own in score.changed[:1]
        )
        return Check.on(*place, problem=problem, failure=Status.EXCESSIVE_LOSS, details=score)
    if score.is_within:
        return Check.on(*place, problem=None, details=score)
    why = f"{on}. That does not tell whether it loses more than {score.max_drop:g}."
    advice = "give more samples, or another --max-drop"
    if math.isnan(score.reference):
        why = f"{score.name} has nothing to score in {plural(score.samples, 'sample')}."
        advice = "give labels, or samples in which the float model finds something"
    return Check.not_judged(*place, why=why, advice=advice, details=score)
