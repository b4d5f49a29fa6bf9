"""Telling failures apart: whether one is clear, whether two are alike, and TensorRT's reason in all that it says."""

import re

from trtconform.compare.limits import CEILINGS
from trtconform.model.checklist import Subject
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult, Evidence
from trtconform.status import Status

CLEAR_FROM = 4
"""Times the error budget."""
_LONGEST = 300
_NODE = re.compile(r"^  node .*? \((\w*)\): (.*)", re.MULTILINE)
_LOGGED = re.compile(r"\[(?:error|critical)\] (.*?)(?=\n  \[\w+\] |\Z)", re.DOTALL)
_PREAMBLE = re.compile(r"^.*?Error Code \d+: |^Assertion failed: ")


def said_by_tensorrt(result: CaseResult) -> str:
    """A failure's text with TensorRT's log, which its message may leave out."""
    engines = (check.message for check in result.checks if check.subject == Subject.ENGINE and not check.passed)
    return next(filter(None, engines), result.message)


def refused_operators(result: CaseResult) -> list[str]:
    """Those that the parser has named."""
    return list(dict.fromkeys(operator for operator, _ in _NODE.findall(said_by_tensorrt(result)) if operator))


def reason(text: str) -> str:
    """The parser's, or else the first error in the log, or else the first line."""
    logged = _LOGGED.findall(text)
    node = _NODE.search(text)
    said = logged[0] if logged else text.partition("\n")[0]
    if node and node[2] == "false":
        said = f"the parser has no {node[1]}"
    elif node and not (node[2].startswith("Invalid Node") and "Error Code" in said):
        said = f"{node[1]}: {_PREAMBLE.sub('', node[2])}".removeprefix(": ")
    said = " ".join(_PREAMBLE.sub("", said).split())
    return said if len(said) <= _LONGEST else f"{said[:_LONGEST]}..."


def gist(text: str) -> str:
    """The reason's first words, without its names and numbers."""
    return " ".join(re.sub(r"\{.*|\[.*?\]|'.*?'|\".*?\"|\S*\d\S*", "", reason(text)).split()[:8])


def symptom(result: CaseResult) -> tuple[Status, str]:
    """Equal for the same failure in another graph. TensorRT tells its refusals apart only in words."""
    worded = result.status in (Status.UNSUPPORTED, Status.BUILD_ERROR, Status.RUN_ERROR)
    return result.status, gist(said_by_tensorrt(result)) if worded else ""


def is_far_off(evidence: Evidence, precision: Precision) -> bool:
    """Whether values are off by more than an engine's approximations of functions could explain.

    The budget was not calibrated on every kind of graph, so they must be far beyond it, and visibly wrong.
    """
    return 1 - evidence.headroom >= CLEAR_FROM and evidence.deviation > CEILINGS[precision]


def is_clear(result: CaseResult, precision: Precision) -> bool:
    """Whether it failed, and if by its values, whether those are far off."""
    if result.status == Status.WRONG_VALUES and result.evidence:
        return is_far_off(result.evidence, precision)
    return result.failed
