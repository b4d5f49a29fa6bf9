"""The answer to "is each kernel of this engine right?"."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from trtconform._util.node_names import listed
from trtconform._util.percent import percent
from trtconform._util.plurals import plural

StepStatus = Literal["passed", "wrong", "overflow"]

_KERNELS_IN_A_MESSAGE = 12
_ENOUGH = 0.9


@dataclass(frozen=True)
class StepVerdict:
    """The verdict on one tensor of an engine, computed from the tensors that the engine had before it."""

    tensor: str
    """Its name in the ONNX graph."""
    nodes: tuple[str, ...]
    """The names of the nodes between those tensors and this one, in the graph's order."""
    operators: tuple[str, ...]
    """The operator of each node."""
    status: StepStatus
    """``overflow``: it is wrong because a value of the model does not fit its type, which is not the engine's fault."""
    usage: float
    """The share of its budget that it uses. Above 1 fails."""
    error: float
    """The RMS of its errors over the RMS of the expected values."""
    limit: float
    """The `error` at which errors like these would use the whole budget."""
    problem: str = ""
    kernels: tuple[str, ...] = ()
    """The engine's kernels that computed it. The last one wrote the tensor."""
    sharp: bool = True
    """False if the step is too long, or its budget too wide, for a pass to say that its nodes are right."""

    def describe_nodes(self) -> str:
        """The nodes with their operators."""
        return listed(self.nodes, self.operators)

    def describe_error(self) -> str:
        """How far off its tensor is."""
        if self.status == "wrong" and "DistCollective" not in self.operators and 0 < self.limit < self.error < math.inf:
            return f"{percent(self.error)} off, where rounding explains {percent(self.limit)}"
        return f"tensor {self.tensor!r} {self.problem or f'uses {self.usage:.0%} of its budget'}"

    def __str__(self) -> str:
        return f"{self.describe_error()}.\n  where: {self.describe_nodes()}"


@dataclass(frozen=True)
class LayersVerdict:
    """Whether an engine is right kernel by kernel. Each is judged from the engine's own inputs to it.

    Attributes:
        steps: A verdict for each kernel, or for a few whose tensors in between are not seen, in the order of the run.
        share: The share of the graph's arithmetic nodes that lie in a sharp step.
        note: What a reader has to know besides, such as why there are no steps.
        sample: The name of the inputs, in a case.
        same_outputs: False if the steps are those of a debug engine whose outputs differ from the engine's.
        finite: False if an output has NaN or infinity.
        of_source: Whether the steps hold the model to the one that it was made from, and not an engine to the model.

    Example:
        >>> verdict = trtconform.judge("model.onnx", inputs, outputs, "fp16", layers=captured)
        >>> print(verdict.layers.first_wrong)
    """

    steps: tuple[StepVerdict, ...] = ()
    share: float = 0.0
    note: str = ""
    sample: str | None = None
    same_outputs: bool = True
    finite: bool = True
    of_source: bool = False

    @property
    def wrong_steps(self) -> list[StepVerdict]:
        """Those that the engine got wrong, in their order."""
        return [step for step in self.steps if step.status == "wrong"]

    @property
    def first_wrong(self) -> StepVerdict | None:
        """The first step that the engine got wrong."""
        return next(iter(self.wrong_steps), None)

    @property
    def wrong_nodes(self) -> set[str]:
        """The labels of the nodes in all steps that the engine got wrong."""
        return {label for step in self.wrong_steps for label in step.nodes}

    @property
    def first_overflow(self) -> StepVerdict | None:
        """The first step that is spoilt by a value that does not fit its type."""
        return next((step for step in self.steps if step.status == "overflow"), None)

    @property
    def passed(self) -> bool:
        """Whether there were steps, and all are right."""
        return bool(self.steps) and all(step.status == "passed" for step in self.steps)

    @property
    def failed(self) -> bool:
        """Whether a step is wrong or overflows."""
        return any(step.status != "passed" for step in self.steps)

    @property
    def vouches(self) -> bool:
        """Whether the steps show that the engine is right, so that a small excess at its outputs is only rounding."""
        return self.passed and self.same_outputs and self.finite and self.share >= _ENOUGH

    @property
    def headroom(self) -> float:
        """The share of its budget that the worst step has left."""
        return 1 - max((step.usage for step in self.steps), default=0.0)

    def __str__(self) -> str:
        if not self.steps:
            return f"not judged {'tensor by tensor' if self.of_source else 'kernel by kernel'}: {self.note}"
        if first := self.first_wrong or self.first_overflow:
            text = "\n".join(self._failure(first))
        else:
            right = f"{plural(len(self.steps), 'kernel')} passed with {self.headroom:.0%} headroom"
            text = f"{right}; they cover {int(self.share * 100)}% of the graph"
        return f"{text}\n  note:  {self.note}" if self.note else text

    def _failure(self, first: StepVerdict) -> Iterator[str]:
        if first.status == "overflow":
            what = "the model overflows"
        else:
            what = "the model differs from its source" if self.of_source else "the engine computes a kernel wrongly"
        part = "tensor" if self.of_source else "kernel"
        others = [step for step in self.wrong_steps if step is not first]
        alike = sum(step.operators == first.operators for step in others)
        yield f"{what}: {first}" + (f", and {plural(alike, f'more {part}')} of this pattern" if alike else "")
        place = f"{part} {self.steps.index(first) + 1} of {len(self.steps)}, which gives {first.tensor!r}"
        if first.kernels:
            place += f" ({', '.join(first.kernels[:_KERNELS_IN_A_MESSAGE])})"
        if later := len(others) - alike:
            place += f", and {plural(later, f'later {part}')}"
        yield f"  in:    {place}"


def worse(first: LayersVerdict | None, second: LayersVerdict) -> LayersVerdict:
    """Of the verdicts on two samples, the one to report: the first that failed, or else the closer call."""
    if first is None or not first.steps:
        return second if second.steps or first is None else first
    if first.failed or not second.steps:
        return first
    chosen = second if second.headroom < first.headroom else first
    same_outputs = first.same_outputs and second.same_outputs
    return dataclasses.replace(chosen, share=min(first.share, second.share), same_outputs=same_outputs)


def of_ranks(verdicts: Sequence[LayersVerdict]) -> LayersVerdict:
    """Of the verdicts of all ranks on one sample, the one to report. It vouches only if all do."""
    failed = [rank for rank, verdict in enumerate(verdicts) if verdict.failed]
    if failed and len(verdicts) > 1:
        return dataclasses.replace(verdicts[failed[0]], note=f"these are the kernels of rank {failed[0]}")
    not_judged = (verdict for verdict in verdicts if not verdict.steps)
    chosen = next(not_judged, None) or functools.reduce(worse, verdicts)
    return dataclasses.replace(chosen, finite=all(verdict.finite for verdict in verdicts))
