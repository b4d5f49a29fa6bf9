"""The answer to "is this output right?"."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from trtconform._util.percent import by_part, percent
from trtconform.errors import Mismatch
from trtconform.status import Status

if TYPE_CHECKING:
    from trtconform.compare.tolerance import Tolerance
    from trtconform.model.kernel_verdict import LayersVerdict

_SMALL_EXCESS = 4.0
"""Times the error budget."""


@dataclass(frozen=True)
class OutputVerdict:
    """The verdict on one output."""

    name: str
    problems: tuple[str, ...] = ()
    """Why it is wrong, a line each."""
    usage: dict[str, float] = field(default_factory=dict)
    """By check, the share of its limit that the output uses. Above 1 fails."""
    misshapen: bool = False
    misplaced: bool = False
    """Whether it has NaN or infinity where the oracle does not, or the reverse."""
    error: float | None = None
    """The RMS of its errors over the RMS of the expected values, where that was measured."""
    parts: dict[str, float] = field(default_factory=dict)
    """If it has values of very different sizes, such as boxes and scores: that error for each, by their index."""
    tolerance: Tolerance | None = None
    """The one that took the place of the error budget."""
    unstable: bool = False
    """Whether it fails because the graph itself is numerically unstable in this precision."""
    by_rounding: bool = False
    """Whether it fails for a correct engine too: the graph is unstable, or too inexact for the ceiling or tolerance."""
    advice: str = ""
    vacuous: str | None = None
    """``empty`` or ``all NaN``, if the expected values are. Agreeing with them shows nothing."""
    all_zero: bool = False
    """Whether the expected values are."""
    chaotic: bool = False
    """Whether so many values before it change their level that its ceiling says nothing against right kernels."""
    excused: bool = False
    """Whether it passes a little beyond its budget, because every kernel is right."""

    @property
    def wrong(self) -> bool:
        return bool(self.problems)

    @property
    def passed(self) -> bool:
        return not self.problems and not self.vacuous

    @property
    def status(self) -> Status:
        if self.wrong:
            return Status.WRONG_SHAPE if self.misshapen else Status.WRONG_VALUES
        return Status.NOT_JUDGED if self.vacuous else Status.PASSED

    @property
    def headroom(self) -> float:
        """The share of the tightest limit that is left: 1 for an exact output, negative for a wrong one."""
        left = 1 - max(self.usage.values(), default=0.0)
        return -math.inf if self.misplaced or (self.wrong and left >= 0) else left

    def describe(self) -> str:
        """What is wrong with it, without the advice."""
        if self.unstable and self.usage == {} and not self.misshapen:
            return f"{self.problems[0]} No engine can get output {self.name!r} right."
        return f"output {self.name!r} " + "\n  ".join(self.problems)

    def __str__(self) -> str:
        if self.wrong:
            return f"{self.describe()}\n  next:  {self.advice}" if self.advice else self.describe()
        if self.vacuous:
            return f"output {self.name!r} is {self.vacuous} even in float64, so it shows nothing. Use other inputs."
        if self.excused:
            return (
                f"output {self.name!r} is {percent(self.error or 0)} off, which is {1 - self.headroom:.3g}× its error "
                "budget. Every kernel is right, so this is rounding that the model adds up"
            )
        text = f"output {self.name!r} passed with {self.headroom:.0%} headroom"
        if self.error:
            text += f", and is {by_part(self.parts) or f'{percent(self.error)} off'}"
        if self.all_zero:
            text += "; its expected values are all zero"
        return text


@dataclass(frozen=True)
class Verdict:
    """Whether one set of outputs is right. It is true if they passed, and ``str()`` gives the reasons.

    Attributes:
        outputs: A verdict for each output.
        layers: That on each kernel of the engine, if its inner tensors were judged.

    Example:
        >>> verdict = trtconform.judge("model.onnx", inputs, outputs, "fp16")
        >>> assert verdict.passed, str(verdict)
    """

    outputs: tuple[OutputVerdict, ...]
    layers: LayersVerdict | None = None

    def with_layers(self, layers: LayersVerdict, *, own_graph: bool = True) -> Verdict:
        """A wrong kernel fails it. Where every kernel is right, an output passes that is only a little off.

        That holds only for expected values that are the engine's `own_graph`'s. Against any others, an output must
        keep its error budget, and right kernels lift no more than the ceiling of a chaotic one.
        """

        def reconsidered(output: OutputVerdict) -> OutputVerdict:
            if not (layers.vouches and -math.inf < output.headroom < 0) or output.tolerance:
                return output
            ceiling = output.usage.get("ceiling", math.inf)
            excess = max((share for limit, share in output.usage.items() if limit != "ceiling"), default=math.inf)
            is_small = excess <= (_SMALL_EXCESS if own_graph else 1)
            if is_small and ceiling <= (_SMALL_EXCESS if output.chaotic else 1):
                return replace(output, problems=(), excused=True, by_rounding=False, advice="")
            return output

        return Verdict(tuple(map(reconsidered, self.outputs)), layers)

    @property
    def passed(self) -> bool:
        """Whether every output was judged, and is right."""
        return not self.wrong and all(output.passed for output in self.outputs)

    @property
    def wrong(self) -> bool:
        """Whether an output or a kernel is wrong. An output that is empty or all NaN, as expected, is not."""
        if self.layers and self.layers.failed:
            return True
        return not self.outputs or any(output.wrong for output in self.outputs)

    @property
    def headroom(self) -> float:
        """That of the output with the least."""
        return min((output.headroom for output in self.outputs), default=-math.inf)

    @property
    def result(self) -> Status:
        """Passed, not judged, or the kind of the failure."""
        if not self.wrong:
            return Status.PASSED if self.passed else Status.NOT_JUDGED
        return Status.WRONG_SHAPE if any(output.misshapen for output in self.outputs) else Status.WRONG_VALUES

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        failures_first = sorted(self.outputs, key=lambda output: (not output.wrong, output.passed))
        lines = [str(output) for output in failures_first] or ["there was no output to check"]
        if self.layers and self.layers.failed:
            lines.insert(0, str(self.layers))
        elif self.layers and self.layers.steps:
            lines.append(str(self.layers))
        return "\n".join(lines)

    def require(self, subject: str) -> None:
        """Raise `Mismatch` unless it passed. The message begins with `subject`."""
        if not self.passed:
            raise Mismatch(f"{subject}: {self}", failure=self.result)
