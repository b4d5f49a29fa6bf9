"""Running one node test."""

from trtconform.backends.base import BuildOptions
from trtconform.case import Case
from trtconform.errors import BuildError, InputError, NeedsGpu
from trtconform.graph.loading import load_graph
from trtconform.model.checklist import Subject
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult, Error
from trtconform.model.settings import BuilderSettings
from trtconform.prepare.converted import ConvertedCase
from trtconform.processes.executor import WorkerLost
from trtconform.runner import worker
from trtconform.runner.run import Runner
from trtconform.status import Status
from trtconform.tools.operators import forms
from trtconform.tools.operators.judging import NodeTestJudge
from trtconform.tools.operators.node_tests import NodeTest
from trtconform.tools.triage.symptoms import reason

_REFUSALS = (Status.UNSUPPORTED, Status.BUILD_ERROR)


def run(
    runner: Runner, test: NodeTest, precision: Precision, timeout: float, workspace: int | None = None
) -> tuple[Case | None, CaseResult]:
    """The case as it was last tried, and how that ended. Inputs become constants until TensorRT takes it."""
    if not test.data_bytes:
        return None, _without_data(runner, test, precision, timeout)
    refusals: dict[str, str] = {}
    for constants in forms.constant_choices(test.data()[0]):
        case = as_written(test, precision, constants).replace(builder=BuilderSettings(workspace=workspace))
        result = runner.run(case, precision, timeout=timeout, judge_run=NodeTestJudge(test, constants, precision))
        has_run = any(check.subject == Subject.OUTPUT for check in result.checks)
        if result.status not in _REFUSALS or has_run:
            return case, result
        condition = f"with {', '.join(constants)} constant: " if constants else ""
        refusals.setdefault(reason(result.message), f"{condition}{reason(result.message)}")
    return case, CaseResult.ended(Status.UNSUPPORTED, "; ".join(refusals.values()))


def as_written(test: NodeTest, precision: Precision, constants: tuple[str, ...] = ()) -> Case:
    """A node test as a case that the pipeline does not widen: in fp32 it keeps its own types."""
    return ConvertedCase.made_from(forms.as_case(test, precision, constants), precision=precision)


def _without_data(runner: Runner, test: NodeTest, precision: Precision, timeout: float) -> CaseResult:
    """A test of sequences, optionals or strings is no `Case`. It shows only whether TensorRT builds it."""
    try:
        runner.executor(precision).call(_compile, runner.backend, test, precision, timeout=timeout)
    except BuildError as error:
        return CaseResult.ended(Status.UNSUPPORTED, reason(str(error)))
    except (WorkerLost, NeedsGpu, InputError) as error:
        return CaseResult(error=Error.of(error))
    return CaseResult.ended(Status.NOT_JUDGED, "it builds, but its inputs or outputs are not numeric tensors")


def _compile(backend: str, test: NodeTest, precision: Precision) -> None:
    worker.opened(backend, cache_plans=False).compile(load_graph(test.model()), BuildOptions(precision))
