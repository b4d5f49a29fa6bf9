"""Files of expected failures. docs/known-issues.md gives their keys."""

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from trtconform._util.toml import Table, suggestion
from trtconform.precision import Precision
from trtconform.status import Status

FORMAT = 1
FILE_NAME = "trtconform-known-issues.toml"
OTHER = "other"
"""The kind of a failure that is no verdict on an engine, such as a test's own assertion."""
KINDS = (*(str(each) for each in Status if each.failed), OTHER)
NO_GPU = "none"
_FLAVORS = ("TensorRT", "TensorRT-RTX")
_WHILE_BUILDING = {Status.UNSUPPORTED, Status.BUILD_ERROR, Status.CRASHED, Status.TIMED_OUT, OTHER}
_SCOPES = re.compile(rf"{'|'.join(Precision)}|\d+ranks?")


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
        gpus = tuple(each for gpu in environment["gpus"] for each in (gpu["name"], gpu["capability"]))
        return cls(
            environment["tensorrt"] if backend in ("tensorrt", "build only") else None, gpus, backend == "build only"
        )


@dataclass(frozen=True, kw_only=True)
class Issue:
    name: str
    file: Path
    tests: tuple[str, ...]
    failure: tuple[str, ...]
    reason: str
    link: str = ""
    message: str = ""
    tensorrt: str = ""
    versions: str = ""
    gpus: tuple[str, ...] = ()
    precisions: tuple[Precision, ...] = ()
    ranks: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}{f' ({self.link})' * bool(self.link)}"

    def holds_in(self, setting: Setting) -> bool:
        flavor, _, version = (setting.tensorrt or "").partition(" ")
        if (self.tensorrt or self.versions or self.gpus) and not setting.tensorrt:
            return False
        if setting.only_built and _WHILE_BUILDING.isdisjoint(self.failure):
            return False
        gpus = [each.lower() for each in setting.gpus or [NO_GPU]]
        return (
            self.tensorrt in ("", flavor)
            and (not self.versions or (version[:1].isdigit() and SpecifierSet(self.versions).contains(version, True)))
            and (not self.gpus or any(_has(wanted.lower(), each) for wanted in self.gpus for each in gpus))
        )

    def covers(self, precision: str | None, ranks: int) -> bool:
        return precision in (self.precisions or [precision]) and ranks in (self.ranks or [ranks])

    def names(self, test: Collection[str]) -> list[str]:
        """The patterns that match one of a test's `spellings`."""
        return [
            pattern
            for pattern in self.tests
            if pattern in test or ("*" in pattern and any(map(_compiled(pattern).fullmatch, test)))
        ]

    def explains(self, kind: str, text: str) -> bool:
        return kind in self.failure and self.message in text


def _has(wanted: str, gpu: str) -> bool:
    """As whole words, so that A10 is not A100."""
    return bool(re.search(rf"(?<![\w.]){_compiled(wanted).pattern}(?![\w.])", gpu))


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Only ``*`` is a wildcard: test ids are full of brackets. Each takes the least it can, so none is tried twice."""
    first, *rest = map(re.escape, pattern.split("*"))
    return re.compile("".join([first, *(f"(?>.*?{each})" for each in rest[:-1]), *(f".*{each}" for each in rest[-1:])]))


def spellings(nodeid: str) -> tuple[str, ...]:
    """An id with and without its file; with its parameters, without them, and without its precision and ranks."""
    head, _, parameters = nodeid.partition("[")
    own = "-".join(each for each in parameters.removesuffix("]").split("-") if not _SCOPES.fullmatch(each))
    heads = (head, head.rpartition("/")[2], head.rpartition("::")[2])
    tails = ("", f"[{parameters}" * bool(parameters), f"[{own}]" * bool(own))
    return tuple(dict.fromkeys(each + tail for each in heads for tail in tails))


def read(path: Path) -> list[Issue]:
    top = Table.read(path, FORMAT)
    issues = [_issue(name, table, path) for name, table in top.tables("issue")]
    top.finish()
    return issues


def _one_of(table: Table, key: str, word: str, known: Iterable[str]) -> str:
    plain = {re.sub(r"[\s_-]+", " ", each.lower()): each for each in known}
    if (found := plain.get(re.sub(r"[\s_-]+", " ", word.strip().lower()))) is None:
        raise table.error(f"{key} is {word!r}. {suggestion(word, plain.values())}")
    return found


def _issue(name: str, table: Table, path: Path) -> Issue:
    flavor = table.one("tensorrt", str, "")
    issue = Issue(
        name=name,
        file=path,
        tests=tuple(each.strip() for each in table.several("tests", str)),
        failure=tuple(_one_of(table, "failure", each, KINDS) for each in table.several("failure", str)),
        reason=" ".join(table.one("reason", str, "").split()),
        link=table.one("link", str, "").strip(),
        message=table.one("message", str, ""),
        tensorrt=flavor and _one_of(table, "tensorrt", flavor, _FLAVORS),
        versions=_versions(table),
        gpus=tuple(each.strip() for each in table.several("gpus", str)),
        precisions=tuple(
            Precision(_one_of(table, "precisions", each, Precision)) for each in table.several("precisions", str)
        ),
        ranks=table.several("ranks", int),
    )
    table.finish()
    for key in ("tests", "failure", "reason"):
        if not getattr(issue, key):
            raise table.error(f"{key} is missing. Every issue needs its tests, its kind of failure and its reason.")
    table.require_ranks(issue.ranks)
    return issue


def _versions(table: Table) -> str:
    """A plain ``1.6`` stands for every 1.6."""
    text = table.one("versions", str, "").strip()
    text = f"=={text.removesuffix('.*')}.*" if re.fullmatch(r"\d+(\.\d+)*(\.\*)?", text) else text
    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        raise table.error(f'versions is {text!r}. Write it like "1.6" or ">=10.8, <11".') from None
    return text
