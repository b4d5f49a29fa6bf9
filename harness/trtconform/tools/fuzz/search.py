"""Trying generated graphs, and cutting down those that fail."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from trtconform.case import Case
from trtconform.graph import walk
from trtconform.graph.signature import Signature
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult
from trtconform.runner.run import Runner
from trtconform.status import PASSED_OR_BUILT, Status
from trtconform.tools.fuzz.recipes import Recipe, generate, realize
from trtconform.tools.fuzz.simplifying import neighbours, simplify
from trtconform.tools.triage.reducing import Trials, reduce
from trtconform.tools.triage.symptoms import is_clear, symptom

GRACE_SECONDS = 30.0
"""How long after the end the graphs that were begun may still be run and cut down."""
_OUT_OF_TIME = CaseResult.ended(Status.NOT_JUDGED, "the hunt ended first")
_AHEAD = 4096


@dataclass(frozen=True)
class Fault:
    """A failure that came again, cut down."""

    recipe: Recipe
    case: Case
    result: CaseResult
    control: Recipe | None
    """A recipe that differs in one thing, and passes."""
    smallest: bool

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(sorted({node.op_type for node in walk.all_nodes(self.case.graph.graph)} - {"Identity"}))

    @property
    def title(self) -> str:
        return f"{self.result.status} in {', '.join(self.operators)}"

    @property
    def key(self) -> tuple[object, ...]:
        """Faults with the same key are taken for one."""
        dynamic = any(port.dynamic for port in Signature.of(self.case.graph).inputs.values())
        return symptom(self.result), self.operators, dynamic


@dataclass(frozen=True)
class Trial:
    """One generated graph, and how it fared."""

    number: int
    recipe: Recipe
    result: CaseResult
    fault: Fault | None = None

    @property
    def ending(self) -> str:
        if self.fault or not self.result.failed or self.result.status == Status.UNSUPPORTED:
            return str(self.result.status)
        return "did not repeat" if is_fault(self.result, self.recipe.precision) else "close call"


def _without_tensors(result: CaseResult) -> CaseResult:
    """A hunt keeps thousands of results."""
    evidence = result.evidence and replace(result.evidence, outputs={}, expected={})
    return replace(result, evidence=evidence, checks=() if result.error else result.checks)


def is_fault(result: CaseResult, precision: Precision) -> bool:
    """Whether it failed clearly, and not by a refusal."""
    return is_clear(result, precision) and result.status != Status.UNSUPPORTED


@dataclass
class Search:
    """A hunt through the graphs of one seed."""

    runner: Runner
    seed: int
    precisions: Sequence[Precision]
    ranks: Sequence[int]
    seconds: float = math.inf
    timeout: float = 60.0
    """For one graph."""
    on_find: Callable[[Fault, float], object] = lambda fault, seconds: None
    """Called from any thread as soon as a new kind of fault is cut down, with the seconds since the start."""
    _first: dict[object, int] = field(default_factory=dict)
    _start: float = field(default_factory=time.monotonic)
    _known: dict[Recipe, CaseResult] = field(default_factory=dict)
    _faults: dict[Recipe, Fault] = field(default_factory=dict)

    def trials(self, numbers: Iterator[int]) -> Iterator[Trial]:
        """In order, whichever is done first. A trial depends on nothing but the seed and its number."""
        threads = ThreadPoolExecutor(self.runner.workers + 2 * len(self.ranks))
        pending = deque[Future[Trial | None]]()
        try:
            while True:
                pending += (
                    threads.submit(self._trial, each) for each in itertools.islice(numbers, _AHEAD - len(pending))
                )
                if not pending or (trial := pending.popleft().result()) is None:
                    return
                yield trial
        except KeyboardInterrupt:  # what is done need not be lost with the slow trial before it
            yield from [done for each in pending if each.done() and not each.exception() and (done := each.result())]
            raise
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def _deadline(self) -> float:
        return self._start + self.seconds + GRACE_SECONDS

    def _attempt(self, recipe: Recipe, case: Case) -> CaseResult:
        if (timeout := min(self.timeout, self._deadline - time.monotonic())) <= 0:
            return _OUT_OF_TIME
        result = self.runner.run(case, recipe.precision, timeout=timeout)
        return _OUT_OF_TIME if result.status == Status.TIMED_OUT and timeout < self.timeout else result

    def _result(self, recipe: Recipe) -> CaseResult:
        """Failures with one cause come to the same recipes as they are simplified, so those are tried once."""
        if recipe not in self._known:
            self._known[recipe] = _without_tensors(self._attempt(recipe, realize(recipe)[1]))
        return self._known[recipe]

    def _trial(self, number: int) -> Trial | None:
        if self._elapsed() > self.seconds:
            return None
        recipe = generate(self.seed, number, self.precisions, self.ranks)
        result = self._attempt(recipe, realize(recipe)[1])
        fault = self._cut_down(recipe, result) if is_fault(result, recipe.precision) else None
        if fault and self._first.setdefault(fault.key, number) == number:
            self.on_find(fault, self._elapsed())
        return Trial(number, recipe, _without_tensors(result), fault)

    def _cut_down(self, recipe: Recipe, failure: CaseResult) -> Fault | None:
        """None if the failure does not come again."""
        deadline = self._deadline

        def alike(result: CaseResult) -> bool:
            return is_fault(result, recipe.precision) and symptom(result) == symptom(failure)

        plain = simplify(recipe, lambda each: alike(self._result(each)), deadline)
        if plain in self._faults:
            return self._faults[plain]
        result = self._attempt(plain, case := realize(plain)[1])
        if result is _OUT_OF_TIME and plain != recipe:  # it has come again, but only the first has its tensors kept
            return Fault(recipe, realize(recipe)[1], failure, None, False)
        if not alike(result):
            return None

        def run(part: Case) -> CaseResult:
            return found if alike(found := self._attempt(plain, part)) else CaseResult()

        if plain.ranks == 1:
            reduced = reduce(Trials(run), case, result, deadline)
            case = reduced.case
            result = reduced.result
        near = itertools.takewhile(lambda _: time.monotonic() < deadline, neighbours(plain))
        control = next((each for each in near if self._result(each).status in PASSED_OR_BUILT), None)
        return self._faults.setdefault(plain, Fault(plain, case, result, control, time.monotonic() < deadline))
