"""Trying generated graphs, and cutting down those that fail."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from trtconform.case import Case
from trtconform.graph import walk
from trtconform.graph.signature import Signature
from trtconform.precision import Precision
from trtconform.status import Status
from trtconform.tools.fuzz.recipes import Recipe, generate, realize
from trtconform.tools.fuzz.simplifying import neighbours, simplify
from trtconform.tools.triage.attempts import Outcome
from trtconform.tools.triage.pools import Pools
from trtconform.tools.triage.reducing import reduce

GRACE_SECONDS = 30.0
"""How long after the end the graphs that were begun may still be run and cut down."""
_OUT_OF_TIME = Outcome(Status.NOT_JUDGED, "the hunt ended first")
_AHEAD = 4096


@dataclass(frozen=True)
class Fault:
    recipe: Recipe
    case: Case
    outcome: Outcome
    control: Recipe | None
    """A recipe that differs in one thing, and passes."""
    smallest: bool

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(sorted({node.op_type for node in walk.all_nodes(self.case.graph.graph)} - {"Identity"}))

    @property
    def title(self) -> str:
        return f"{self.outcome.result} in {', '.join(self.operators)}"

    @property
    def key(self) -> tuple[object, ...]:
        """Faults with the same key are taken for one."""
        dynamic = any(port.dynamic for port in Signature.of(self.case.graph).inputs.values())
        return self.outcome.symptom, self.operators, dynamic


@dataclass(frozen=True)
class Trial:
    number: int
    recipe: Recipe
    outcome: Outcome
    fault: Fault | None = None

    @property
    def ending(self) -> str:
        if self.fault or not self.outcome.failed or self.outcome.result == Status.UNSUPPORTED:
            return str(self.outcome.result)
        return "did not repeat" if is_fault(self.outcome, self.recipe.precision) else "close call"


def is_fault(outcome: Outcome, precision: Precision) -> bool:
    return outcome.is_clear(precision) and outcome.result != Status.UNSUPPORTED


@dataclass
class Search:
    pools: Pools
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
    _known: dict[Recipe, Outcome] = field(default_factory=dict)
    _faults: dict[Recipe, Fault] = field(default_factory=dict)

    def trials(self, numbers: Iterator[int]) -> Iterator[Trial]:
        """In order, whichever is done first. A trial depends on nothing but the seed and its number."""
        threads = ThreadPoolExecutor(self.pools.count + 2 * len(self.ranks))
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

    def _attempt(self, recipe: Recipe, case: Case) -> Outcome:
        if (timeout := min(self.timeout, self._deadline - time.monotonic())) <= 0:
            return _OUT_OF_TIME
        outcome = self.pools.attempt(case, recipe.precision, timeout)
        return _OUT_OF_TIME if outcome.result == Status.TIMED_OUT and timeout < self.timeout else outcome

    def _outcome(self, recipe: Recipe) -> Outcome:
        """Failures with one cause come to the same recipes as they are simplified, so those are tried once."""
        if recipe not in self._known:
            self._known[recipe] = self._attempt(recipe, realize(recipe)[1]).without_tensors()
        return self._known[recipe]

    def _trial(self, number: int) -> Trial | None:
        if self._elapsed() > self.seconds:
            return None
        recipe = generate(self.seed, number, self.precisions, self.ranks)
        outcome = self._attempt(recipe, realize(recipe)[1])
        fault = self._cut_down(recipe, outcome) if is_fault(outcome, recipe.precision) else None
        if fault and self._first.setdefault(fault.key, number) == number:
            self.on_find(fault, self._elapsed())
        return Trial(number, recipe, outcome.without_tensors(), fault)

    def _cut_down(self, recipe: Recipe, failure: Outcome) -> Fault | None:
        """None if the failure does not come again."""
        deadline = self._deadline

        def alike(outcome: Outcome) -> bool:
            return is_fault(outcome, recipe.precision) and outcome.symptom == failure.symptom

        plain = simplify(recipe, lambda each: alike(self._outcome(each)), deadline)
        if plain in self._faults:
            return self._faults[plain]
        outcome = self._attempt(plain, case := realize(plain)[1])
        if outcome is _OUT_OF_TIME and plain != recipe:  # it has come again, but only the first has its tensors kept
            return Fault(recipe, realize(recipe)[1], failure, None, False)
        if not alike(outcome):
            return None

        def run(part: Case) -> Outcome:
            return found if alike(found := self._attempt(plain, part)) else Outcome(Status.PASSED)

        if plain.ranks == 1:
            reduced = reduce(run, case, outcome, deadline)
            case, outcome = reduced.case, reduced.outcome
        near = itertools.takewhile(lambda _: time.monotonic() < deadline, neighbours(plain))
        control = next((each for each in near if self._outcome(each).result in (Status.PASSED, Status.BUILT)), None)
        return self._faults.setdefault(plain, Fault(plain, case, outcome, control, time.monotonic() < deadline))
