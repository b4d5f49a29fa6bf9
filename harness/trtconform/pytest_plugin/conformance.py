"""The ``conforms`` fixture: cases and node tests, built and run in worker processes."""

import functools
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from trtconform._util.files import file_name
from trtconform.case import Case
from trtconform.compare.heat import heat_map
from trtconform.errors import InputError, Nonconforming
from trtconform.precision import Precision
from trtconform.pytest_plugin import matrix
from trtconform.pytest_plugin.options import Settings
from trtconform.result import Record
from trtconform.status import Status
from trtconform.tools.operators import running
from trtconform.tools.operators.node_tests import NodeTest
from trtconform.tools.triage import bug_report
from trtconform.tools.triage.attempts import Outcome, ranks_of
from trtconform.tools.triage.pools import Pools
from trtconform.tools.triage.reducing import reduce

Subject = Case | NodeTest
Ending = tuple[Case | None, Outcome]
_TRIAGE_SECONDS = 100


def _takes(subject: Subject) -> bool:
    return isinstance(subject, NodeTest) or (bool(subject.samples) and not subject.plugins)


class Lookahead:
    """Keeps all workers busy with the subjects of the tests to come, while pytest takes one test at a time."""

    def __init__(self, backend: str, settings: Settings) -> None:
        self.backend, self._timeout = backend, settings.case_timeout
        self._ranks = settings.ranks
        self._pools = Pools(backend, settings.workers)
        self._threads = ThreadPoolExecutor(self._pools.count)
        self._started: dict[tuple[Subject, Precision], Future[Ending]] = {}

    def foresee(self, items: Iterable[pytest.Item]) -> None:
        for item in items:
            if "conforms" in getattr(item, "fixturenames", ()) and not item.get_closest_marker("skip"):
                given = item.callspec.params.values() if hasattr(item, "callspec") else ()
                for subject in (each for each in given if isinstance(each, Subject) and _takes(each)):
                    if (precision := matrix.precision_of(item)) and self.wanted(subject):
                        self._start(subject, Precision.parse(precision))

    def wanted(self, subject: Subject) -> bool:
        return not self._ranks or (ranks_of(subject) if isinstance(subject, Case) else 1) in self._ranks

    def _start(self, subject: Subject, precision: Precision) -> None:
        if (subject, precision) not in self._started:
            self._started[subject, precision] = self._threads.submit(self._run, subject, precision)

    def ending(self, subject: Subject, precision: Precision) -> Ending:
        self._start(subject, precision)
        return self._started.pop((subject, precision)).result()

    def _run(self, subject: Subject, precision: Precision) -> Ending:
        if isinstance(subject, NodeTest):
            return running.run(self._pools.of(precision), subject, precision, self._timeout)
        return subject, self.attempt(subject, precision)

    def attempt(self, case: Case, precision: Precision) -> Outcome:
        return self._pools.attempt(case, precision, self._timeout)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pools.close()
        self._threads.shutdown()


@dataclass(repr=False)
class Conforms:
    lookahead: Lookahead
    precision: Precision
    record: Record
    reports: Path | None
    """Where bug reports go, if they are wanted."""

    def __call__(self, subject: Subject, *, workload: str | None = None) -> None:
        """Fails if TensorRT gets it wrong, and skips if TensorRT refuses it. `workload` is its row in the reports."""
        if not _takes(subject):
            raise InputError(
                f"conforms takes a case with samples and without plugins. Use build_engine for {subject.name!r}."
            )
        if not self.lookahead.wanted(subject):
            pytest.skip("its rank count is left out by --ranks")
        record, runs = self.record, self.lookahead.backend == "tensorrt"
        record.backend = "tensorrt" if runs else "build only"
        case, outcome = self.lookahead.ending(subject, self.precision)
        record.conformance = {"result": outcome.result}
        if isinstance(subject, NodeTest):
            constants = [each.name for each in case.model.graph.initializer] if case else []
            record.conformance |= {"operator": subject.operator, "constants": constants}
        else:
            record.workload, record.ranks = workload or subject.name, ranks_of(subject)
        if case and outcome.headroom is not None:
            self._add_checks(case, outcome)
        if outcome.result in (Status.UNSUPPORTED, Status.NOT_JUDGED):
            pytest.skip(f"{outcome.result}: {outcome.text if isinstance(subject, NodeTest) else outcome.reason}")
        if outcome.failed:
            report = self._report(case, outcome, self.reports) if case and self.reports else ""
            sample = f" on {case.samples[outcome.sample].name}" if case and outcome.wrong and case.samples[1:] else ""
            text = f"{subject.name} in {self.precision}, {outcome.result}{sample}: {outcome.text}{report}"
            raise Nonconforming(text, failure=outcome.result)

    def _add_checks(self, case: Case, outcome: Outcome) -> None:
        assert outcome.headroom is not None
        if not outcome.failed:
            self.record.add_check(None, "all", outcome.against, True, outcome.headroom, {})
        for name in outcome.wrong:
            expected = outcome.expectation.outputs.get(name) if outcome.expectation else None
            heat = heat_map(outcome.outputs[name], expected, 0, 1) if expected and name in outcome.outputs else None
            self.record.add_check(
                case.samples[outcome.sample].name, name, outcome.against, False, outcome.headroom, {}, heat
            )

    def _report(self, case: Case, outcome: Outcome, reports: Path) -> str:
        if len(case.model.graph.node) > 1 and ranks_of(case) == 1:
            run = functools.partial(self.lookahead.attempt, precision=self.precision)
            reduced = reduce(run, case, outcome, time.monotonic() + _TRIAGE_SECONDS)
            case, outcome = reduced.case, reduced.outcome
        bug_report.write(
            folder := reports / file_name(f"{case.name}-{self.precision}"),
            case,
            self.precision,
            outcome,
            self.lookahead.backend,
        )
        return f"\nbug report: {folder}"
