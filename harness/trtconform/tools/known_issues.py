"""Files of expected failures. docs/reference/known-issues.md gives their keys."""

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import AfterValidator

from trtconform._util import toml
from trtconform._util.parsing import MOST_RANKS
from trtconform.model.checklist import Subject, describe
from trtconform.model.precision import ALL_PRECISIONS, Precision
from trtconform.model.result import BUILD_ONLY
from trtconform.status import Status

FORMAT = 1
FILE_NAME = "trtconform-known-issues.toml"
OTHER = "other"
"""The kind of a failure that is no verdict on an engine, such as a test's own assertion."""
KINDS = (*(str(status) for status in Status if status.failed), OTHER)
NO_GPU = "none"
_FLAVORS = ("TensorRT", "TensorRT-RTX")
_WHILE_BUILDING = {Status.UNSUPPORTED, Status.BUILD_ERROR, Status.CRASHED, Status.TIMED_OUT, OTHER}
_NAMED_SUBJECTS = (Subject.EXPORT, Subject.SOURCE, Subject.FLOAT_MODEL, Subject.SHARDING, Subject.LIFECYCLE)
"""Their failures are wrong values too, and an issue about an engine's outputs does not cover them."""
_SCOPES = re.compile(rf"{'|'.join(ALL_PRECISIONS)}|\d+ranks?")


@dataclass(frozen=True)
class Setting:
    """Where a test ran."""

    tensorrt: str | None
    """Its flavour and version; None if the test did not use it."""
    gpus: tuple[str, ...] = ()
    """The names and compute capabilities."""
    only_built: bool = False

    @classmethod
    def of(cls, environment: dict[str, Any], backend: str) -> "Setting":
        """`backend` is the test's."""
        gpus = tuple(word for gpu in environment["gpus"] for word in (gpu["name"], gpu["capability"]))
        tensorrt = environment["tensorrt"] if backend in ("tensorrt", BUILD_ONLY) else None
        return cls(tensorrt, gpus, only_built=backend == BUILD_ONLY)


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Some TensorRT versions on some GPUs. What is left out covers everything."""

    tensorrt: str = ""
    versions: str = ""
    gpus: tuple[str, ...] = ()

    def includes(self, setting: Setting) -> bool:
        flavor, _, version = (setting.tensorrt or "").partition(" ")
        if (self.tensorrt or self.versions or self.gpus) and not setting.tensorrt:
            return False
        gpus = [gpu.lower() for gpu in setting.gpus or [NO_GPU]]
        return (
            self.tensorrt in ("", flavor)
            and (not self.versions or (version[:1].isdigit() and SpecifierSet(self.versions).contains(version, True)))
            and (not self.gpus or any(_has(wanted.lower(), gpu) for wanted in self.gpus for gpu in gpus))
        )


@dataclass(frozen=True, kw_only=True)
class Issue(Scope):
    """One expected failure. Each field but `name`, `file` and `measured` is a key of its table."""

    name: str
    file: Path
    tests: tuple[str, ...]
    failure: tuple[str, ...]
    reason: str
    link: str = ""
    message: str = ""
    subjects: tuple[str, ...] = ()
    precisions: tuple[Precision, ...] = ()
    ranks: tuple[int, ...] = ()
    measured: tuple[Scope, ...] = ()
    """Its file's: where all of the file's issues were looked for."""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason} ({self.link})" if self.link else f"{self.name}: {self.reason}"

    def holds_in(self, setting: Setting) -> bool:
        """Whether the failure is expected with this TensorRT on these GPUs."""
        return self._can_show(setting) and self.includes(setting) and not self._is_unmeasured(setting)

    def may_hold_in(self, setting: Setting) -> bool:
        """Whether nobody has looked for it with this TensorRT on these GPUs, so that a pass is as likely."""
        return self._can_show(setting) and self._is_unmeasured(setting)

    def _can_show(self, setting: Setting) -> bool:
        return not (setting.only_built and _WHILE_BUILDING.isdisjoint(self.failure))

    def _is_unmeasured(self, setting: Setting) -> bool:
        return bool(setting.tensorrt and self.measured) and not any(scope.includes(setting) for scope in self.measured)

    def covers(self, precision: str | None, ranks: int) -> bool:
        """Whether the failure is expected in this precision on so many ranks."""
        return precision in (self.precisions or [precision]) and ranks in (self.ranks or [ranks])

    def names(self, test: Collection[str]) -> list[str]:
        """The patterns that match one of a test's `spellings`."""
        return [
            pattern
            for pattern in self.tests
            if pattern in test or ("*" in pattern and any(map(_compiled(pattern).fullmatch, test)))
        ]

    def explains(self, failure: "Failure") -> bool:
        """Whether a failure is the expected one. One that is not the engine's own needs its subject, or its text."""
        if self.subjects:
            is_its_item = failure.subject in (*self.subjects, None)
        else:
            is_its_item = bool(self.message) or failure.subject not in _NAMED_SUBJECTS
        return is_its_item and failure.kind in self.failure and self.message in failure.text


@dataclass(frozen=True)
class Failure:
    """One thing that went wrong in a test. Each needs an issue that explains it."""

    kind: str
    text: str
    subject: str | None = None
    """That of its item. None for the test's own ending."""
    place: str = ""
    """The item and the sample, for a check."""

    def __str__(self) -> str:
        return f"{self.kind} in {self.place}" if self.place else self.kind


def kind_of(status: str | None) -> str:
    """The kind of a failure. What was not judged is of none of the `KINDS`, so no issue covers it."""
    return status if status and status in (*KINDS, Status.NOT_JUDGED) else OTHER


def failures(record: dict[str, Any], ending: str, text: str) -> list[Failure]:
    """Each check that did not pass in a test, and its `ending` with its `text`, unless that only sums those up.

    A wrong kernel and the wrong outputs of the same run are one failure.
    """
    checks = [check for check in record.get("checks", ()) if not check["passed"] and check.get("message")]
    kernels = {check["sample"]: check["message"] for check in checks if check["subject"] == Subject.KERNELS}
    with_wrong_outputs = {check["sample"] for check in checks if check["subject"] == Subject.OUTPUT}
    found = []
    for check in checks if ending != Status.PASSED else ():
        subject, sample = check["subject"], check["sample"]
        if subject == Subject.KERNELS and sample in with_wrong_outputs:
            continue
        lines = [f"{record['workload']} {sample} in {record['precision']}: {check['message']}"]
        if subject == Subject.OUTPUT and sample in kernels:
            lines.append(kernels[sample])
        place = describe(subject, check["output"], "") + (f" of the sample {sample}" if sample else "")
        kind = kind_of(check["failure"])
        if subject == Subject.ENGINE:  # the ending may name a finding in place of TensorRT's log
            lines = [text] if check["message"] in text else [text, check["message"]]
        found.append(Failure(kind, "\n".join(lines), subject, place))
    if all(failure.kind != ending for failure in found):
        found.append(Failure(ending, text))
    return found


def _has(wanted: str, gpu: str) -> bool:
    """As whole words, so that A10 is not A100."""
    return bool(re.search(rf"(?<![\w.]){_compiled(wanted).pattern}(?![\w.])", gpu))


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Only ``*`` is a wildcard: test ids are full of brackets. Each takes the least it can, so none is tried twice."""
    first, *rest = map(re.escape, pattern.split("*"))
    middle = [f"(?>.*?{part})" for part in rest[:-1]]
    last = f".*{rest[-1]}" if rest else ""
    return re.compile("".join([first, *middle, last]))


def spellings(nodeid: str) -> tuple[str, ...]:
    """An id with and without its file; with its parameters, without them, and without its precision and ranks."""
    head, _, parameters = nodeid.partition("[")
    own = "-".join(part for part in parameters.removesuffix("]").split("-") if not _SCOPES.fullmatch(part))
    names = (head, head.rpartition("/")[2], head.rpartition("::")[2])
    tails = [""]
    if parameters:
        tails.append(f"[{parameters}")
    if own:
        tails.append(f"[{own}]")
    return tuple(dict.fromkeys(name + tail for name in names for tail in tails))


def _versions(text: str) -> str:
    """A plain ``1.6`` stands for every 1.6."""
    text = text.strip()
    if re.fullmatch(r"\d+(\.\d+)*(\.\*)?", text):
        text = f"=={text.removesuffix('.*')}.*"
    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        raise ValueError('Write it like "1.6" or ">=10.8, <11".') from None
    return text


_RULES = {
    "failure": toml.one_of(KINDS),
    "subjects": toml.one_of([str(subject) for subject in Subject]),
    "reason": AfterValidator(lambda text: " ".join(text.split())),
    "tensorrt": toml.one_of([*_FLAVORS, ""]),
    "versions": AfterValidator(_versions),
    "precisions": toml.one_of(ALL_PRECISIONS),
    "ranks": toml.within(1, MOST_RANKS),
    **dict.fromkeys(("tests", "link", "gpus"), AfterValidator(lambda text: text.strip())),
}


@dataclass(frozen=True)
class _File:
    issue: Mapping[str, dict] = field(default_factory=dict)
    measured: tuple[Scope, ...] = ()


def read(path: Path) -> list[Issue]:
    """The issues in a file. Anything wrong in it is an `InputError`."""
    reader = toml.Reader(path, _RULES)
    content = reader.build(_File, toml.load(path, FORMAT))
    return [
        reader.build(Issue, table, ("issue", name), name=name, file=path, measured=content.measured)
        for name, table in content.issue.items()
    ]
