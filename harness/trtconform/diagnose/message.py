"""The message of a case that did not pass: what is wrong, how much, where, whose fault it is, and what to do."""

from collections.abc import Iterable, Sequence

from trtconform._util.plurals import first_few
from trtconform.diagnose.diagnosing import Diagnosis
from trtconform.errors import Mismatch, NotJudged
from trtconform.model.checklist import ORACLE, Check, Item, Subject
from trtconform.model.result import Error
from trtconform.processes.naming import name_ranks
from trtconform.status import Status

_MOST_OTHERS = 4
_MOST_SAMPLES = 8
_NAME_WHAT_THEY_ARE_AGAINST = (Subject.FLOAT_MODEL, Subject.OUTPUT, Subject.EQUAL_ROWS, Subject.AGREEMENT)
_NO_DIAGNOSIS = Diagnosis()


def by_importance(checks: Iterable[Check]) -> list[Check]:
    """The checks that did not pass: faults, then lacks of precision, then what was not judged. Causes come first."""
    subjects = list(Subject)
    return sorted(
        (check for check in checks if not check.passed),
        key=lambda check: (not check.failed, check.by_rounding, subjects.index(_listed_as(check))),
    )


def _listed_as(check: Check) -> Subject:
    """A decoder's failures stay in the order of its runs."""
    return Subject.OUTPUT if check.subject == Subject.DECODING else check.subject


def error_of(problems: Sequence[Check], ranks: int, diagnosis: Diagnosis = _NO_DIAGNOSIS) -> Error:
    """For the checks that `by_importance` gives, of which there is at least one."""
    first = problems[0]
    lines = [first.message or str(first.failure)]
    if any(match.finding.log for match in diagnosis.known):  # the check keeps the log
        opening, *rest = lines[0].splitlines()
        lines = [opening, *(line for line in rest if line.startswith("  node "))]
    if place := _place(problems, ranks):
        lines.append(f"  on:    {place}")
    lines += [f"  also:  {line}" for line in _others(problems)]
    lines += closing_lines(diagnosis._replace(advice=first.advice or diagnosis.advice))
    kind = (Mismatch if first.failed else NotJudged).__name__
    if isinstance(first.details, Error):
        kind = first.details.kind
    return Error(kind, first.failure or Status.WRONG_VALUES, "\n".join(lines), diagnosis.cause)


def closing_lines(diagnosis: Diagnosis) -> list[str]:
    """Whose fault it is, and what to do."""
    lines = [f"  cause: {diagnosis.reason}"] if diagnosis.reason else []
    for match in diagnosis.known:
        lines += [f"  {match.certainty + ':':7}{match}", f"  cure:  {match.finding.workaround}"]
    return [*lines, f"  next:  {diagnosis.advice}"] if diagnosis.advice else lines


def error_of_open_items(items: Sequence[Item], checks: Sequence[Check]) -> Error:
    """For a case in which nothing failed, and these items have no answer that shows anything."""
    first = items[0]
    said = [check.message for check in checks if check.answers(first) and check.message]
    text = f"this was asked for, and not judged: {first}."
    if said and not any(check.judged for check in checks if check.answers(first)):
        text = f"nothing was judged of an output, in any sample: {said[0]}"
    others = [f"  also:  {item}" for item in items[1 : 1 + _MOST_OTHERS]]
    return Error(NotJudged.__name__, Status.NOT_JUDGED, "\n".join([text, *others]))


def _place(problems: Sequence[Check], ranks: int) -> str:
    first = problems[0]
    alike = [check for check in problems if (check.subject, check.output) == (first.subject, first.output)]
    words = []
    if first.sample:
        words.append(f"the sample {first.sample}")
    if first.subject in _NAME_WHAT_THEY_ARE_AGAINST and first.against not in ("", ORACLE):
        words.append(f"against the {first.against}")
    if len(failing := {check.rank for check in alike}) < ranks and first.subject != Subject.ENGINE:
        words.append(f"on {name_ranks(failing)}")
    text = ", ".join(words)
    if later := list(dict.fromkeys(check.sample for check in alike if check.sample not in (None, first.sample))):
        text += f"; it also fails on {first_few(map(str, later), _MOST_SAMPLES)}"
    return text


def _others(problems: Sequence[Check]) -> list[str]:
    """The first line on each other item that did not pass."""
    firsts: dict[tuple[Subject, str, bool], Check] = {}
    for check in problems:
        firsts.setdefault((check.subject, check.output, check.by_rounding), check)
    first, *others = firsts.values()
    opening = (first.message or "").partition("\n")[0]
    lines: dict[str, None] = {}
    for check in others:
        line = (check.message or "").partition("\n")[0]
        if line != opening:
            said, _, last_sentence = line.rpartition(". ")
            line = last_sentence if said and opening.startswith(said) else line
            lines[line if check.sample in (None, first.sample) else f"on {check.sample}: {line}"] = None
    shown = list(lines)
    if len(shown) > _MOST_OTHERS + 1:
        shown[_MOST_OTHERS:] = [f"{len(shown) - _MOST_OTHERS:,} more; report.html has them"]
    return shown
