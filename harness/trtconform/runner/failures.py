"""The failures of a case's steps, as one error that says whose fault they are."""

from collections.abc import Sequence

from trtconform.case import Case
from trtconform.errors import Mismatch, NotJudged
from trtconform.model.samples import Precomputed, Sample, Step
from trtconform.processes import job
from trtconform.runner import sharding
from trtconform.runner.judge import Judge
from trtconform.runner.received import precision_hint


class Failures:
    """What went wrong on this rank, by the position of the step."""

    def __init__(self, case: Case, steps: Sequence[Step], judge: Judge) -> None:
        self._case = case
        self._steps = steps
        self._judge = judge
        self._problems: dict[int, Mismatch | NotJudged] = {}
        self._from_elsewhere: list[tuple[Sample, Precomputed]] = []

    def add(self, index: int, step: Step, outputs: Precomputed, problem: Mismatch | NotJudged) -> None:
        """A decoder's single steps have the position of their prompt."""
        self._problems[index] = problem
        if (self._case.outputs or self._case.engine) and not step.tokens:
            self._from_elsewhere.append((step.sample, outputs))

    def raise_first(self, *, cause_is_known: bool) -> None:
        """Raise the first wrong step, or else the first that was not judged, if any. All ranks call this."""
        wrong = [index for index, problem in self._problems.items() if isinstance(problem, Mismatch)]
        cause = self._cause(wrong, cause_is_known)
        job.stage("ending")
        position = min(wrong or self._problems, default=0)
        self._judge.record.failed_step = position
        if first := self._problems.get(position):
            raise type(first)(f"{first}{self._later(wrong)}{cause}", failure=first.failure)

    def _cause(self, wrong: Sequence[int], is_known: bool) -> str:
        if self._judge.searching:
            return ""
        if wrong and self._from_elsewhere:
            return precision_hint(self._case, self._judge.precision, self._from_elsewhere)
        ranks = self._judge.world.allgather((wrong, is_known))
        anywhere = [index for positions, _ in ranks for index in positions]
        if not anywhere or any(known for _, known in ranks):
            return ""
        return sharding.blame(self._case, self._steps[min(anywhere)].sample, self._judge)

    def _later(self, wrong: Sequence[int]) -> str:
        """The other samples that fail, and in full each output that the first one had right."""
        names = list(dict.fromkeys(self._steps[index].sample.name for index in wrong))
        if len(names) < 2 or self._judge.searching:
            return ""
        lines = [f"These samples fail too: {', '.join(names[1:])}."]
        result = self._judge.record
        shown = set()
        for check in () if result.decoding else result.checks:
            if not check.passed and check.output not in shown and check.sample != names[0]:
                lines.append(f"on {check.sample}: {check.message}")
            if not check.passed:
                shown.add(check.output)
        return "\n" + "\n".join(lines)
