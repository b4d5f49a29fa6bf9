"""The answer to "is this output right?"."""

import math
from dataclasses import dataclass, field

from trtconform.errors import Mismatch
from trtconform.status import Status


@dataclass(frozen=True)
class OutputVerdict:
    name: str
    problems: tuple[str, ...] = ()
    """Why it fails, a line each. Empty for a pass."""
    usage: dict[str, float] = field(default_factory=dict)
    """By check, the share of its limit that the output uses. Above 1 fails."""
    misshapen: bool = False

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def headroom(self) -> float:
        """The share of the tightest limit that is left: 1 for an exact output, negative for a wrong one."""
        left = 1 - max(self.usage.values(), default=0.0)
        return left if self.passed or left < 0 else -math.inf

    def __str__(self) -> str:
        if self.passed:
            return f"output {self.name!r} passed with {self.headroom:.0%} headroom"
        return f"output {self.name!r} " + "\n  ".join(self.problems)


@dataclass(frozen=True)
class Verdict:
    outputs: tuple[OutputVerdict, ...]

    @property
    def passed(self) -> bool:
        return bool(self.outputs) and all(output.passed for output in self.outputs)

    @property
    def headroom(self) -> float:
        return min((output.headroom for output in self.outputs), default=-math.inf)

    @property
    def result(self) -> Status:
        if self.passed:
            return Status.PASSED
        return Status.WRONG_SHAPE if any(each.misshapen for each in self.outputs) else Status.WRONG_VALUES

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        failures_first = sorted(self.outputs, key=lambda output: output.passed)
        return "\n".join(map(str, failures_first)) or "there was no output to check"

    def require(self, subject: str) -> None:
        if not self.passed:
            raise Mismatch(f"{subject}: {self}", failure=self.result)
