"""Trying cures until a case passes against its source, and then dropping all that is not needed."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from trtconform._util import progress
from trtconform._util.shrinking import shrink
from trtconform.case import Case
from trtconform.errors import TrtconformError
from trtconform.findings.matching import MAYBE
from trtconform.graph import walk
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult, Cause
from trtconform.prepare.converted import WITHOUT_SOURCE, trial_of
from trtconform.runner.run import Runner
from trtconform.status import PASSED_OR_BUILT, Status
from trtconform.tools.fix.cures import Cure, parts_of
from trtconform.tools.fix.proposing import Failure, wrong_nodes
from trtconform.tools.fix.screening import SmallGraph
from trtconform.tools.triage.reducing import Trials, reduce
from trtconform.tools.triage.symptoms import gist, refused_operators, said_by_tensorrt

_MOST_CURES = 8
_SHARE_FOR_CUTTING_DOWN = 0.25
"""Of the time that is left."""
_STAGES = {Status.RUN_ERROR: 2, Status.WRONG_SHAPE: 3, Status.WRONG_VALUES: 3}
"""How far a run got. The parser is 0, and the builder 1."""


@dataclass(frozen=True)
class Attempt:
    """The model with some cures, and how it fared."""

    cures: tuple[Cure, ...]
    case: Case
    changes: tuple[str, ...]
    """A line for each cure."""
    result: CaseResult

    @property
    def is_right(self) -> bool:
        return self.result.status in PASSED_OR_BUILT


@dataclass
class Search:
    """One search for a cure.

    Attributes:
        case: As it is built in the precision.
        run: Builds a case's engine, and judges it.
        release: TensorRT's.
        deadline: By `time.monotonic`. After it, no further cure is tried or dropped.
        narrower: Gives the profiles to try.
        small_trials: For parts of the model, if `run` is not to take them one by one.
    """

    case: Case
    precision: Precision
    run: Callable[[Case], CaseResult]
    release: str
    deadline: float
    narrower: Callable[[], Iterator[Cure]] = lambda: iter(())
    small_trials: Trials | None = None
    findings: dict[str, str] = field(default_factory=dict)
    """By name, those that it has met."""
    furthest: Attempt | None = None
    """Of the attempts that got past a failure and met another, the first with the most cures."""
    _tried: dict[tuple[Cure, ...], Attempt | None] = field(default_factory=dict)

    @property
    def count(self) -> int:
        """How many changed models it has run."""
        return sum(bool(cures and attempt) for cures, attempt in self._tried.items())

    @property
    def first_not_judged(self) -> CaseResult | None:
        """The result of an attempt that may be right, and has not been shown to be."""
        results = (attempt.result for attempt in self._tried.values() if attempt)
        return next((result for result in results if result.status == Status.NOT_JUDGED and result.message), None)

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def first(self) -> Attempt:
        """The model as it is."""
        return Attempt((), self.case, (), self.run(self._trial(self.case, is_changed=False)))

    def cured(self, start: Attempt) -> Attempt | None:
        """An attempt that is right, with as little changed as there was time to find."""
        found = self._from(start)
        if found and len(found.cures) > 1:
            needed, _ = shrink(found.cures, self._is_right, self.deadline)
            found = self._attempt(needed)
        for index in range(len(found.cures) if found else 0):
            found = found and self._lessened(found, index)
        return found

    def _from(self, start: Attempt) -> Attempt | None:
        """A model may have several faults, so a cure that only gets further is built on."""
        if start.is_right:
            return start
        if len(start.cures) > len(self.furthest.cures if self.furthest else ()):
            self.furthest = start
        names = walk.defined(self.case.graph.graph)
        failure = Failure(start.case, self.precision, start.result, self.release, names, lambda: self._cut_down(start))
        self.findings |= {match.finding.name: str(match) for match in failure.known if match.certainty != MAYBE}
        cures = failure.cures(self.narrower) if len(start.cures) < _MOST_CURES else ()
        for cure in itertools.takewhile(lambda _: not self.is_out_of_time, cures):
            if cure in start.cures or (*start.cures, cure) in self._tried:
                continue
            attempt = self._attempt((*start.cures, cure))
            is_better = attempt and (attempt.is_right or _gets_further(start.result, attempt.result))
            if attempt and is_better and (found := self._from(attempt)):
                return found
        return None

    def _lessened(self, found: Attempt, index: int) -> Attempt | None:
        """With barriers at fewer of a pattern's tensors, or fewer of its operators in fp32."""
        parts, less = parts_of(found.cures[index], found.case.graph)

        def with_only(kept: Sequence[tuple[str, ...]]) -> tuple[Cure, ...]:
            return (*found.cures[:index], less(kept), *found.cures[index + 1 :])

        kept, _ = shrink(parts, lambda kept: self._is_right(with_only(kept)), self.deadline)
        return found if len(kept) == len(parts) else self._attempt(with_only(kept))

    def _is_right(self, cures: Sequence[Cure]) -> bool:
        attempt = self._attempt(cures)
        return attempt is not None and attempt.is_right

    def _attempt(self, cures: Sequence[Cure]) -> Attempt | None:
        """None if they do not apply, or make a case that cannot be run."""
        cures = tuple(cures)
        if cures not in self._tried:
            case = self.case
            changes = []
            try:
                for cure in cures:
                    case, change = cure.applied(case)
                    changes.append(change)
                progress.report(f"{case.name} in {self.precision}: trying {changes[-1].partition('. ')[0]}")
                self._tried[cures] = Attempt(cures, case, tuple(changes), self.run(self._trial(case, is_changed=True)))
            except TrtconformError:
                self._tried[cures] = None
        return self._tried[cures]

    def _trial(self, case: Case, *, is_changed: bool) -> Case:
        """A changed model is held to the one that it was made from, so that no cure can change what it computes."""
        return trial_of(case, **WITHOUT_SOURCE | {"against": self.case.graph if is_changed else None})

    def _cut_down(self, failed: Attempt) -> SmallGraph:
        deadline = time.monotonic() + _SHARE_FOR_CUTTING_DOWN * (self.deadline - time.monotonic())
        trials = self.small_trials or Trials(self.run)
        title = f"{self.case.name} in {self.precision}"
        reduced = reduce(trials, failed.case, failed.result, deadline, lambda step: progress.report(f"{title}: {step}"))
        return SmallGraph(reduced.case, failed.case.graph, trials, self.deadline)


def build_and_run(runner: Runner, builder: Runner, precision: Precision, timeout: float, case: Case) -> CaseResult:
    """The usual `Search.run`. With no GPU, TensorRT builds the case, and the cpu backend runs it."""
    if runner.backend == "cpu":
        built = builder.run(case, precision, timeout=timeout)
        if built.status != Status.BUILT:
            return built
    return runner.run(case, precision, timeout=timeout, ends_at_a_wrong_kernel=True)


def _gets_further(before: CaseResult, after: CaseResult) -> bool:
    """Whether the failure is gone, and one that it hid has come to light."""
    if after.cause == Cause.PRECISION:
        return before.cause != Cause.PRECISION
    if after.cause != Cause.TENSORRT:
        return False
    if before.cause == Cause.PRECISION or _stage(before) != _stage(after):
        return _stage(after) >= _stage(before)
    if wrong := before.layers and before.layers.first_wrong:
        return 0 < _wrong_kernels(after) <= _wrong_kernels(before) and wrong_nodes(after).isdisjoint(wrong.nodes)
    return _stage(after) < _STAGES[Status.WRONG_VALUES] and _complaint(before) != _complaint(after)


def _wrong_kernels(result: CaseResult) -> int:
    return len(result.layers.wrong_steps) if result.layers and wrong_nodes(result) else 0


def _stage(result: CaseResult) -> int:
    return 0 if refused_operators(result) else _STAGES.get(result.status, 1)


def _complaint(result: CaseResult) -> tuple[object, ...]:
    return result.status, refused_operators(result), gist(said_by_tensorrt(result))
