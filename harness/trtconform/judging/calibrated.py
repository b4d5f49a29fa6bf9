"""Judging an int8 engine that TensorRT has calibrated. No graph says what it computes, so the float model stands in."""

import functools
import math
from collections.abc import Iterator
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
from trtconform.model.checklist import FLOAT_MODEL, OF_THE_ENGINE, Check, Subject
from trtconform.model.recording import Run
from trtconform.reference.calibrated import expect_calibrated, int8_tensors
from trtconform.reference.oracle.evaluate import Evaluation, evaluate
from trtconform.status import Status


class CalibratedJudge:
    """Holds each run to the budget of the scales, where they are known, and all runs together to the limit of loss."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._case = context.prepared.case
        self._meter = LossMeter(self._case.graph)
        self._measured: set[str] = set()

    @functools.cached_property
    def _scales(self) -> dict[str, float] | None:
        """Those of the tensors in int8. None without a calibration cache."""
        started = self._context.started
        text = started.calibration_cache or self._context.prepared.calibration_cache
        if not text:
            return None
        scales = calibration_cache.scales(text)
        return {name: scales[name] for name in int8_tensors(self._case, scales, started.layers)}

    def checks(self, run: Run) -> Iterator[Check]:
        """Those of one run's outputs."""
        context = self._context
        sample = context.prepared.steps[run.position].sample
        progress.report(f"{self._case.name} in int8: judging the sample {sample.name}")
        try:
            exact = evaluate(self._case.graph, sample.inputs)
            expected = self._with_budgets(sample.inputs, exact)
        except (BuildError, RunError, InputError, PluginError) as error:
            raise NotJudged(str(error)) from None
        context.references.oracle = exact.description
        if sample.name not in self._measured:
            self._meter.add(run.outputs, exact.values)
            self._measured.add(sample.name)
        budgeted = {name: run.outputs[name] for name in expected}
        expectation = Expectation(context.prepared.precision, expected, exact.description)
        judged = judge_outputs(context, expectation, budgeted, relative_error=run.relative_error, against=FLOAT_MODEL)
        yield from checks_of(context, judged, Subject.OUTPUT, sample.name, run.position)
        for name in exact.values.keys() - expected.keys():
            yield self._check_of_form(name, run, tensors.to_host(exact.values[name]))

    def _with_budgets(self, inputs: tensors.Tensors, exact: Evaluation) -> dict[str, ExpectedOutput]:
        expected = {} if self._scales is None else expect_calibrated(self._case, inputs, exact, self._scales)
        for name in self._case.tolerances.keys() - expected.keys():
            values = tensors.to_host(exact.values[name])
            expected[name] = ExpectedOutput(shape=values.shape, dtype=values.dtype, values=values)
        return expected

    def _check_of_form(self, name: str, run: Run, exact: np.ndarray) -> Check:
        """For an output with no budget, whose values only the loss is on."""
        actual = tensors.to_host(run.outputs[name])
        facts: dict[str, Any] = {
            "sample": self._context.prepared.steps[run.position].sample.name,
            "position": run.position,
        }
        problem = None
        if actual.shape != exact.shape:
            problem = f"output {name!r} has shape {actual.shape}, and the float model's has {exact.shape}"
            facts["failure"] = Status.WRONG_SHAPE
        elif tensors.is_float(exact.dtype) and exact.size:
            if count := int((np.isfinite(exact) & ~np.isfinite(tensors.wide(actual))).sum()):
                problem = f"output {name!r} has {count:,} values that are NaN or infinite, and the float model none"
            facts["error"] = similarity.relative_error(actual, exact)
        if self._scales is not None and tensors.is_float(exact.dtype):
            why = "its scales leave too little of it for an error budget"
            facts["notes"] = (f"{self._case.name}: output {name!r} is held only to the limit of loss: {why}",)
        return Check.on(Subject.OUTPUT, name, FLOAT_MODEL, problem=problem, **facts)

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
        if self._scales is None and math.isfinite(loss.error):
            advice += ". With --calibration-cache, trtconform tells whether the scales explain it"
        facts = {"failure": Status.EXCESSIVE_LOSS, "advice": advice, "details": loss}
        yield Check.on(Subject.LOSS, OF_THE_ENGINE, FLOAT_MODEL, problem=problem, **facts)
