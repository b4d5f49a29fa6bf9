"""What a pass must show, and the answers to that."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from trtconform.status import Status

if TYPE_CHECKING:  # the pytest plugin loads this module in every project, and must not load NumPy
    from trtconform.model.samples import Step

MEASURE = 3
"""The version of the error budget. Headrooms of different versions cannot be compared."""

ORACLE = "oracle"
SOURCE_MODEL = "source model"
REFERENCE = "reference"
MODULE = "module"
FLOAT_MODEL = "float model"
SINGLE_DEVICE = "single-device model"
LONG_PREFILL = "long prefill"
OWN_INPUTS = "inputs of each kernel"
FIRST_ROW = "first of its equal batch rows"
FIRST_ANSWERS = "engine's first answers"
"""These are what an item is held against."""

ERROR_BUDGET = "error budget"

INTERFACE = "outputs"
SHAPES = "shapes"
TENSORS = "inner tensors"
"""These three name the items of `Subject.SOURCE`."""
TOKENS = "every token"
"""The item of `Subject.DECODING` that is no output."""
WORST_SAMPLES = "the worst samples of the dataset"
EVERY_SAMPLE = "every sample of the dataset"
"""These two name the items of `Subject.DATASET`."""
OF_THE_ENGINE = "of the engine"
"""The item of `Subject.LOSS` for calibrated int8, where no graph has the loss."""
OF_THE_SCALES = "the error budget of the calibration's scales"
"""The item of `Subject.KERNELS` for calibrated int8."""
AS_ONE_KERNEL = "the graph as one kernel"
"""The item of `Subject.KERNELS` for a shallow quantized graph whose engine cannot be looked into."""

Ranges = Mapping[str, Sequence[Sequence[int]]]
"""One optimization profile: by input, its least and its greatest shape."""


class Subject(StrEnum):
    """What an item is about. Of several failures, the one whose subject comes first here is reported first.

    Example:
        >>> [check for check in result.checks if check.subject == Subject.KERNELS]
    """

    ENGINE = "engine"
    """It builds, loads and runs to the end."""
    EXPORT = "export"
    SOURCE = "source"
    """The model has the outputs, the shapes and the inner tensors of the model that it was made from."""
    FLOAT_MODEL = "float model"
    """The model before trtconform quantized it is all that the case asks of it."""
    SHARDING = "sharding"
    KERNELS = "kernels"
    OUTPUT = "output"
    EQUAL_ROWS = "equal rows"
    DECODING = "decoding"
    DATASET = "dataset"
    LIFECYCLE = "lifecycle"
    METRIC = "metric"
    LOSS = "loss"
    AGREEMENT = "agreement"
    """Two engines, ranks or runs give the same outputs."""
    CONTRACT = "contract"
    """A plugin keeps a rule of TensorRT's."""


OF_VALUES = (Subject.OUTPUT, Subject.EQUAL_ROWS, Subject.DECODING, Subject.AGREEMENT, Subject.CONTRACT)
"""The subjects whose errors and headrooms are those of an engine's outputs."""


@dataclass(frozen=True)
class Item:
    """One thing that a pass must show. A result's ``checklist`` has them all.

    Example:
        >>> [str(item) for item in trtconform.run("model.onnx").checklist]
        ['engine', "output 'y' against the oracle"]
    """

    subject: Subject
    name: str = ""
    """Which output, stage or part of its subject."""
    against: str = ""
    _: dataclasses.KW_ONLY
    samples: tuple[str, ...] = ()
    """Each needs a check, and one that is listed twice needs two. Without samples, one check answers the item."""
    ranks: int = 1
    """Each rank gives its own checks."""
    limit: str = ""
    tokens: int = 0
    """How many are decoded after each sample."""
    profiles: tuple[Ranges, ...] = ()
    """Those that the engine is built for."""
    optional: bool = False
    """Nobody asked for it by name. Where it cannot be judged, it leaves the checklist, and a note says why."""

    def __str__(self) -> str:
        return describe(self.subject, self.name, self.against)


@dataclass(frozen=True, kw_only=True)
class Check:
    """The answer to one item, for one sample on one rank.

    Example:
        >>> [check.message for check in result.checks if check.failed]
    """

    subject: Subject = Subject.OUTPUT
    output: str = ""
    """The name of its item."""
    against: str = ""
    sample: str | None = None
    rank: int = 0
    passed: bool
    judged: bool = True
    """False if it shows nothing. It has then `passed` only for an output that is empty or all NaN, as expected."""
    failure: Status | None = None
    message: str | None = None
    headroom: float = 1.0
    """The share of the tightest limit that is left."""
    usage: Mapping[str, float] = field(default_factory=dict)
    """By limit, the share of it that is used."""
    error: float | None = None
    """The RMS of the errors over the RMS of the expected values."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """If the output has values of very different sizes, such as boxes and scores: that error for each, by index."""
    tolerance: Mapping[str, float] | None = None
    """``rtol`` and ``atol``, where they took the place of the error budget."""
    heat: dict[str, Any] | None = None
    """Where the errors of a failed output are."""
    measure: int = MEASURE

    position: int = 0
    """That of its step. This and the fields below are not in results.json."""
    step: Step | None = None
    """In place of that position, for a sample of a dataset."""
    all_zero: bool = False
    """Whether the expected values are."""
    by_rounding: bool = False
    """Whether it fails for any correct engine too, because the precision does not suffice."""
    advice: str = ""
    notes: tuple[str, ...] = ()
    details: Any = None
    """What `CaseResult.with_checks` takes into the result: kernels, a decoding, a loss, a score, and the like."""

    @classmethod
    def on(cls, subject: Subject, name: str = "", against: str = "", *, problem: str | None, **more: Any) -> Check:
        """One that has failed with the message `problem`, or has passed if that is None."""
        facts: dict[str, Any] = {"subject": subject, "output": name, "against": against, "passed": problem is None}
        if problem is not None:
            facts |= {"message": problem, "failure": Status.WRONG_VALUES, "headroom": float("-inf")}
        return cls(**facts | more)

    @classmethod
    def not_judged(cls, subject: Subject, name: str = "", against: str = "", *, why: str, **more: Any) -> Check:
        """One that says why its item has no answer."""
        return cls.on(subject, name, against, problem=why, judged=False, failure=Status.NOT_JUDGED, **more)

    @property
    def failed(self) -> bool:
        """Whether it found something wrong."""
        return self.judged and not self.passed

    def answers(self, item: Item) -> bool:
        """Whether it is one of that item's checks."""
        return (self.subject, self.output) == (item.subject, item.name)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


def describe(subject: str, name: str, against: str) -> str:
    """An item in words, as in ``output 'y' against the source model``."""
    if subject == Subject.SOURCE and name in (INTERFACE, SHAPES):
        return f"the source model's {name}"
    what = f"{subject} {name!r}" if name else str(subject)
    if subject == Subject.FLOAT_MODEL:
        what = f"the float model's {name}"
    elif (subject, name) in ((Subject.SOURCE, TENSORS), (Subject.DECODING, TOKENS)) or (
        subject in (Subject.KERNELS, Subject.DATASET) and name
    ):
        what = name
    elif subject == Subject.LOSS and name:
        what = f"{subject} {name}"
    return f"{what} against the {against}" if against else what


def open_items(checklist: Iterable[Item], checks: Iterable[Check], only_rank: int | None = None) -> list[Item]:
    """The items that lack a passing check for one of their samples and ranks, or whose checks all show nothing."""
    passes: dict[tuple[Subject, str], list[Check]] = {}
    for check in checks:
        if check.passed:
            passes.setdefault((check.subject, check.output), []).append(check)

    def is_shown(item: Item) -> bool:
        own = passes.get((item.subject, item.name), [])
        ranks: Collection[int] = range(item.ranks) if only_rank is None else [only_rank]
        owed = Counter((sample, rank) for sample in item.samples or [None] for rank in ranks)
        given = Counter((check.sample, check.rank) for check in own)
        return owed <= given and any(check.judged for check in own)

    return [item for item in checklist if not is_shown(item)]


def settled(checklist: Sequence[Item], checks: Sequence[Check]) -> tuple[list[Item], list[Check], list[str]]:
    """The checklist and the checks without what is optional and could not be judged, and the reasons for that."""
    optional = {(item.subject, item.name) for item in checklist if item.optional}
    kept: list[Check] = []
    dropped: list[Check] = []
    for check in checks:
        is_dropped = not (check.passed or check.judged) and (check.subject, check.output) in optional
        (dropped if is_dropped else kept).append(check)
    items = []
    for item in checklist:
        left = Counter[str | None](item.samples or [None])
        left.subtract(check.sample for check in dropped if check.answers(item))
        if +left:
            items.append(dataclasses.replace(item, samples=tuple(filter(None, left.elements()))))
    return items, kept, _reasons(dropped)


def _reasons(dropped: Iterable[Check]) -> list[str]:
    """One line for the checks that have the same reason as their `details`, with the names of their items."""
    names: dict[str, dict[str, None]] = {}
    for check in dropped:
        if isinstance(check.details, str):
            names.setdefault(check.details, {})[check.output] = None
        else:
            names.setdefault(check.message or "", {})
    return [f"{reason} ({', '.join(own)})" if own else reason for reason, own in names.items()]


def combined(items: Iterable[Item]) -> tuple[Item, ...]:
    """With one item for those that differ only in their samples."""
    found: dict[str, Item] = {}
    for item in items:
        key = repr(dataclasses.replace(item, samples=()))
        earlier = found[key].samples if key in found else ()
        found[key] = dataclasses.replace(item, samples=(*earlier, *item.samples))
    return tuple(found.values())
