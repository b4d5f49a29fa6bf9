"""The ``conforms`` fixture: cases and node tests, built and run in worker processes."""

import dataclasses
import functools
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from trtconform._util.files import file_name
from trtconform.case import Case
from trtconform.errors import InputError, Nonconforming
from trtconform.model.checklist import Check, Subject
from trtconform.model.precision import Precision
from trtconform.model.record import Record
from trtconform.model.result import BUILD_ONLY, CaseResult, Json
from trtconform.prepare.conversion import resolved
from trtconform.pytest_plugin import matrix
from trtconform.pytest_plugin.options import Settings
from trtconform.runner.run import Runner
from trtconform.runner.sharing import require_gpus
from trtconform.status import Status
from trtconform.tools.operators import running
from trtconform.tools.operators.node_tests import NodeTest
from trtconform.tools.triage import bug_report, symptoms
from trtconform.tools.triage.reducing import Trials, reduce

Testable = Case | NodeTest
Tried = tuple[Case | None, CaseResult]
"""The case as it was last tried, and how that ended."""
_TRIAGE_SECONDS = 100
_SHARDED_ON = (1, 2)


def _takes(subject: Testable) -> bool:
    return isinstance(subject, NodeTest) or bool(subject.samples)


class Lookahead:
    """Keeps all workers busy with the cases of the tests to come, while pytest takes one test at a time."""

    def __init__(self, backend: str, settings: Settings) -> None:
        self.runner = Runner.for_search(backend, settings.workers)
        self._settings = settings
        self._threads = ThreadPoolExecutor(self.runner.workers)
        self._started: dict[tuple[Testable, Precision], Future[Tried]] = {}

    def foresee(self, items: Iterable[pytest.Item]) -> None:
        """Start on the cases that these tests have as parameters."""
        for item in items:
            precision = matrix.precision_of(item)
            if "conforms" not in getattr(item, "fixturenames", ()) or item.get_closest_marker("skip") or not precision:
                continue
            for subject in item.callspec.params.values():  # type: ignore[attr-defined]
                if isinstance(subject, Testable) and _takes(subject) and self.rank_counts(subject):
                    self._start(subject, Precision.parse(precision))

    def rank_counts(self, subject: Testable) -> tuple[int, ...]:
        """Those to try it on. A case with a sharding takes any that --ranks names."""
        asked = self._settings.ranks
        if isinstance(subject, Case) and (subject.sharding or subject.shard):
            return asked or _SHARDED_ON
        own = subject.ranks if isinstance(subject, Case) else 1
        return (own,) if not asked or own in asked else ()

    def _start(self, subject: Testable, precision: Precision) -> None:
        if (subject, precision) not in self._started:
            self._started[subject, precision] = self._threads.submit(self._run, subject, precision)

    def result(self, subject: Testable, precision: Precision) -> Tried:
        """Wait for it."""
        self._start(subject, precision)
        return self._started.pop((subject, precision)).result()

    def _run(self, subject: Testable, precision: Precision) -> Tried:
        workspace = self._settings.workspace
        if isinstance(subject, NodeTest):
            return running.run(self.runner, subject, precision, self._settings.case_timeout, workspace)
        case = subject
        if workspace is not None:
            case = case.replace(builder=dataclasses.replace(case.builder, workspace=workspace))
        for ranks in sorted(self.rank_counts(case)):
            result = self.attempt(case, precision, ranks)
            if result.error:
                break
        return case, result

    def attempt(self, case: Case, precision: Precision, ranks: int = 1) -> CaseResult:
        """Run a case now."""
        if self._settings.no_gpu_sharing and self.runner.backend != BUILD_ONLY:
            require_gpus(max(ranks, case.ranks), self.runner.backend)
        return self.runner.run(case, precision, ranks=ranks, timeout=self._settings.case_timeout)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.runner.close()
        self._threads.shutdown()


@dataclass(repr=False)
class Conforms:
    """The type of the ``conforms`` fixture: has TensorRT build and run a case in a worker process.

    The test fails if TensorRT gets the case wrong, crashes or hangs, and skips if TensorRT refuses it.

    Example:
        >>> @pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
        ... def test_graphs(case, conforms: Conforms):
        ...     conforms(case)
    """

    lookahead: Lookahead
    precision: Precision
    record: Record
    reports: Path | None
    """Where bug reports go, if they are wanted."""

    def __call__(self, subject: Testable, *, workload: str | None = None) -> None:
        """`subject` is a `Case` with samples, or one of ONNX's node tests. `workload` is its row in the reports."""
        if not _takes(subject):
            raise InputError(f"conforms takes a case with samples. Give {subject.name!r} some.")
        if not self.lookahead.rank_counts(subject):
            pytest.skip("its rank count is left out by --ranks")
        record = self.record
        record.update(backend=self.lookahead.runner.backend)
        case, result = self.lookahead.result(subject, self.precision)
        conformance: Json = {"result": result.status}
        if isinstance(subject, NodeTest):
            constants = list(case.graph.graph.initializers) if case else []
            conformance |= {"operator": subject.operator, "constants": constants}
        else:
            record.update(workload=workload or subject.name, ranks=result.ranks)
        record.update(conformance=conformance)
        if result.status in (Status.UNSUPPORTED, Status.NOT_JUDGED):
            reason = result.message if isinstance(subject, NodeTest) else symptoms.reason(result.message)
            pytest.skip(f"{result.status}: {reason}")
        self._add_checks(result, one_by_one=not isinstance(subject, NodeTest) or not result.passed)
        if result.failed:
            report = self._report(case, result, self.reports) if case and self.reports else ""
            text = f"{subject.name} in {self.precision}, {result.status}: {result.message}{report}"
            raise Nonconforming(text, failure=result.status)

    def _add_checks(self, result: CaseResult, *, one_by_one: bool) -> None:
        """A node test that passes has one check for all its outputs, since there are thousands of them."""
        if one_by_one:
            self.record.add(result.replace(builds=(), notes=(), oracle=None))
            return
        of_outputs = [check for check in result.checks if check.subject == Subject.OUTPUT]
        error = max(check.error or 0.0 for check in of_outputs)
        facts: Json = {"output": "all", "against": of_outputs[0].against, "error": error}
        self.record.add_check(Check(**facts, passed=True, headroom=result.headroom or 0.0))

    def _report(self, case: Case, result: CaseResult, reports: Path) -> str:
        if result.ranks > case.ranks:
            return "\nIt fails only when it is sharded, so there is no graph to report."
        case = resolved(case)
        if len(case.graph.graph) > 1 and result.ranks == 1:
            attempt = functools.partial(self.lookahead.attempt, precision=self.precision)
            reduced = reduce(Trials(attempt), case, result, time.monotonic() + _TRIAGE_SECONDS)
            case = reduced.case
            result = reduced.result
        folder = reports / file_name(f"{case.name}-{self.precision}")
        bug_report.write(folder, case, self.precision, result, self.lookahead.runner.backend)
        return f"\nbug report: {folder}"
