"""The object behind the ``run_case`` fixture."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtconform import pipeline
from trtconform.case import Case
from trtconform.execute.executing import RunStep, run_once
from trtconform.model.checklist import Subject
from trtconform.model.recording import Entry, Run
from trtconform.model.result import CaseResult
from trtconform.model.samples import Step
from trtconform.prepare.prepared import PreparedCase
from trtconform.prepare.preparing import prepare
from trtconform.prepare.typing import typed_for
from trtconform.runner.builders import EngineBuilder
from trtconform.runner.fp32_search import in_precision
from trtconform.runner.golden import Judge, save_outputs
from trtconform.status import Status


@dataclass(repr=False)
class RunCase:
    """The type of the ``run_case`` fixture: `trtconform.run` in the test's precision, on its ranks, with its goldens.

    The test fails unless every item of the case's checklist passes.

    Example:
        >>> @pytest.mark.ranks(1)
        ... def test_decoder(run_case: RunCase):
        ...     run_case(Case("lm", "lm.onnx", [prompt], decode=32, layers=True))
    """

    build_engine: EngineBuilder
    golden: Judge

    def __call__(
        self, case: Case, *, steps: Sequence[Step] = (), run_step: RunStep = run_once, goldens: bool = True
    ) -> CaseResult:
        """A benchmark names its `steps`, and times them in `run_step`. Made-up inputs have no `goldens`."""
        result = self.result_of(case, steps=steps, run_step=run_step, goldens=goldens)
        self.golden.record.add(result)
        if result.error is None:
            return result
        error = result.error.as_exception()
        error.args = (f"{case.name} in {result.precision}: {error}{self._triage(case, result)}",)
        raise error

    def result_of(
        self, case: Case, *, steps: Sequence[Step] = (), run_step: RunStep = run_once, goldens: bool = True
    ) -> CaseResult:
        """For a case that is meant to fail: its result, which stays out of the reports."""
        build = self.build_engine
        backend = build.builder
        self.golden.record.name(case.name)
        self.golden.record.update(backend=backend.name)
        prepared = prepare(
            in_precision(typed_for(case, backend.name), build.precision),
            build.precision,
            build.world,
            kernels_by_default=backend.judges_kernels_by_default,
            workspace=build.workspace,
            steps=steps,
        )
        options = pipeline.Options(
            goldens=self.golden.folder,
            ignores_goldens=not goldens,
            updates_goldens=self.golden.updating,
            save_plans=build.save_plans,
            run_step=run_step,
            on_entry=lambda entry: self._save(prepared, entry),
        )
        return pipeline.run(prepared, backend, build.world, options)

    def _save(self, prepared: PreparedCase, entry: Entry) -> None:
        if isinstance(entry, Run):
            sample = prepared.steps[entry.position].sample
            save_outputs(self.golden.save_to, sample.name, entry.outputs, self.golden.world)

    def _triage(self, case: Case, result: CaseResult) -> str:
        """All ranks take part, and after a failure of its engine a rank may be alone."""
        has_stopped = any(check.subject == Subject.ENGINE and not check.passed for check in result.checks)
        is_alone = result.ranks > 1 and has_stopped and result.status not in (Status.UNSUPPORTED, Status.BUILD_ERROR)
        if not (self.build_engine.triage and result.failed) or is_alone or result.status == Status.EXCESSIVE_LOSS:
            return ""
        return self.build_engine.triage(case)
