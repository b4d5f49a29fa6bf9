"""Judging an int8 engine that TensorRT has calibrated. No graph says what it computes, so the float model stands in."""

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from trtconform._util import progress, tensors
from trtconform._util.percent import percent
from trtconform.compare import similarity
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.errors import BuildError, InputError, NotJudged, PluginError, RunError
from trtconform.graph import calibration_cache
from trtconform.judging.context import Context
from trtconform.judging.outputs import checks_of, judge_outputs
from trtconform.judging.quantization_loss import LossMeter
from trtconform.model.checklist import FLOAT_MODEL, OF_THE_ENGINE, OF_THE_SCALES, Check, Subject
from trtconform.model.loss import DEFAULT_MAX_LOSS
from trtconform.model.recording import Run
from trtconform.reference.calibrated import expect_calibrated, int8_tensors, operands_of_products
from trtconform.reference.oracle.evaluate import Evaluation, evaluate
from trtconform.status import Status
from trtconform.target import inspector


class CalibratedJudge:
    """Holds each run to the budget of the scales, where they are known, and all runs together to the limit of loss."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._case = context.prepared.case
        self._meter = LossMeter(self._case.graph)
        self._measured: set[str] = set()
        self._layers = inspector.read_layers(context.started.layers)

    @functools.cached_property
    def _scales(self) -> dict[str, float]:
        return calibration_cache.scales(
            self._context.started.calibration_cache or self._context.prepared.calibration_cache
        )

    def checks(self, run: Run) -> Iterator[Check]:
        """Those of one run's outputs."""
        context = self._context
        sample = context.prepared.steps[run.position].sample
        progress.report(f"{self._case.name} in int8: judging the sample {sample.name}")
        try:
            exact = evaluate(self._case.graph, sample.inputs)
            checks = self._by_budget(run, exact)
        except (BuildError, RunError, InputError, PluginError) as error:
            raise NotJudged(str(error)) from None
        context.references.oracle = exact.description
        if sample.name not in self._measured:
            self._meter.add(run.outputs, exact.values)
            self._measured.add(sample.name)
        yield from checks.values()
        place: dict[str, Any] = {"sample": sample.name, "position": run.position}
        rest = {name: tensors.to_host(values) for name, values in exact.values.items() if name not in checks}
        for name, values in rest.items():
            yield self._check_of_form(name, tensors.to_host(run.outputs[name]), values, place)
        if context.prepared.item(Subject.KERNELS, OF_THE_SCALES):
            floats = [name for name, values in rest.items() if tensors.is_float(values.dtype) and values.size]
            yield self._check_of_the_scales(floats if checks else list(rest), place)

    def _by_budget(self, run: Run, exact: Evaluation) -> dict[str, Check]:
        """By output, the check of each that has a budget or a tolerance."""
        checks = self._held_to(run, {name: _exactly(exact.values[name]) for name in self._case.tolerances})
        if not self._scales:
            return checks
        checks = self._with_int8(run, exact, int8_tensors(self._case.graph, self._scales, self._layers)) | checks
        if not self._layers and exact.values.keys() - checks.keys():
            # With every tensor in int8 nothing would be left. An engine within a narrower budget is right all the same.
            narrow = self._with_int8(run, exact, operands_of_products(self._case.graph) & self._scales.keys())
            checks = {name: check for name, check in narrow.items() if check.passed} | checks
        return checks

    def _with_int8(self, run: Run, exact: Evaluation, names: Collection[str]) -> dict[str, Check]:
        inputs = self._context.prepared.steps[run.position].sample.inputs
        scales = {name: self._scales[name] for name in names}
        expected = expect_calibrated(self._case.graph, inputs, exact, scales)
        return self._held_to(run, {name: own for name, own in expected.items() if name not in self._case.tolerances})

    def _held_to(self, run: Run, expected: Mapping[str, ExpectedOutput]) -> dict[str, Check]:
        context = self._context
        judged = judge_outputs(
            context,
            Expectation(context.prepared.precision, dict(expected), FLOAT_MODEL),
            {name: run.outputs[name] for name in expected},
            tolerances={name: own for name, own in self._case.tolerances.items() if name in expected},
            relative_error=run.relative_error,
            against=FLOAT_MODEL,
        )
        sample = context.prepared.steps[run.position].sample.name
        return {check.output: check for check in checks_of(context, judged, Subject.OUTPUT, sample, run.position)}

    def _check_of_form(self, name: str, actual: np.ndarray, exact: np.ndarray, place: Mapping[str, Any]) -> Check:
        """For an output with no budget, whose values only the loss is on."""
        facts = dict(place)
        problem = None
        if actual.shape != exact.shape:
            problem = f"output {name!r} has shape {actual.shape}, and the float model's has {exact.shape}"
            facts["failure"] = Status.WRONG_SHAPE
        elif count := int((np.isfinite(exact) & ~np.isfinite(tensors.wide(actual))).sum()):
            problem = f"output {name!r} has {count:,} values that are NaN or infinite, and the float model's has none"
        elif tensors.is_float(exact.dtype) and exact.size:
            facts["error"] = similarity.relative_error(actual, exact)
            facts["headroom"] = max(0.0, 1 - facts["error"] / (self._case.max_loss or DEFAULT_MAX_LOSS))
        return Check.on(Subject.OUTPUT, name, FLOAT_MODEL, problem=problem, **facts)

    def _check_of_the_scales(self, lacking: Collection[str], place: Mapping[str, Any]) -> Check:
        """Whether every float output had a budget. What it did with that is in its own check."""
        if not lacking:
            return Check.on(Subject.KERNELS, OF_THE_SCALES, problem=None, **place)
        why = f"{self._case.name}: the scales give {min(lacking)!r} no error budget, so only its loss is judged"
        if not self._layers:
            why += ". A plan that was built with --profilingVerbosity=detailed tells which layers are in int8"
        return Check.not_judged(Subject.KERNELS, OF_THE_SCALES, why=why, **place)

    def loss_checks(self) -> Iterator[Check]:
        """After the last run: the check of the loss, if there is one to measure."""
        if not self._measured:
            return
        loss = self._meter.loss(self._case.max_loss)
        if not loss.excessive:
            yield Check.on(Subject.LOSS, OF_THE_ENGINE, FLOAT_MODEL, problem=None, details=loss)
            return
        problem = f"int8 costs too much: {loss.worst.describe_loss()}, and the limit is {percent(loss.limit or 0)}."
        advice = "calibrate on real inputs, keep sensitive layers out of int8, or raise --max-loss"
        if not self._scales:
            advice += ". With --calibration-cache, trtconform tells whether the scales explain it"
        facts = {"failure": Status.EXCESSIVE_LOSS, "advice": advice, "details": loss}
        yield Check.on(Subject.LOSS, OF_THE_ENGINE, FLOAT_MODEL, problem=problem, **facts)


def _exactly(values: tensors.Tensor) -> ExpectedOutput:
    values = tensors.to_host(values)
    return ExpectedOutput(shape=values.shape, dtype=values.dtype, values=values)
