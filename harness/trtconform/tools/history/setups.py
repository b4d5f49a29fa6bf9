"""Which runs belong on one line: those of one machine, under one TensorRT or the upgrades of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from trtconform.reporting import digest
from trtconform.tools.gate.baselines import hardware
from trtconform.tools.history.entries import Entry
from trtconform.tools.history.series import Series, series_of

NO_VERDICT = "the latest figures of each machine and TensorRT, with no verdict on their times"
_MOST_COLUMNS = 4


@dataclass(frozen=True)
class Track:
    """Runs whose figures can be compared, the oldest first."""

    runs: Sequence[Entry]

    @property
    def title(self) -> str:
        """Its machine, and what ran the engines there."""
        environment = self.runs[0].environment
        if environment.backend == "cpu":
            return f"backend cpu on {_machine(self.runs[0])}"
        versions = dict.fromkeys(run.environment.tensorrt or "TensorRT" for run in self.runs)
        return f"{', then '.join(versions)} on {_machine(self.runs[0]) or 'no GPU'}"

    @cached_property
    def series(self) -> list[Series]:
        """All that its runs measured."""
        return series_of(self.runs)


def _machine(run: Entry) -> str:
    return hardware(run.environment.model_dump())


def _by_setup(runs: Sequence[Entry]) -> list[list[Entry]]:
    """By machine and TensorRT, in the order of their first runs. On the cpu backend TensorRT only builds."""
    found: dict[tuple[str, str | None], list[Entry]] = {}
    for run in runs:
        version = run.environment.tensorrt if run.environment.backend == "tensorrt" else None
        found.setdefault((_machine(run), version), []).append(run)
    return list(found.values())


def tracks_of(runs: Sequence[Entry]) -> list[Track]:
    """A TensorRT that took another's place goes on with its track. Two that are used in turns have one each."""
    tracks: list[list[Entry]] = []
    for own in _by_setup(runs):
        ended = [track for track in tracks if _is_upgrade(track[-1], own[0])]
        if ended:
            max(ended, key=lambda track: track[-1].started).extend(own)
        else:
            tracks.append(own)
    return list(map(Track, tracks))


def _is_upgrade(last: Entry, first: Entry) -> bool:
    products = {(run.environment.tensorrt or "").rpartition(" ")[0] for run in (last, first)}
    return _machine(last) == _machine(first) and len(products) == 1 and last.started < first.started


def side_by_side(runs: Sequence[Entry]) -> digest.Table:
    """The latest figures of each machine and TensorRT, with no verdict. Empty unless two have a figure in common."""
    latest = sorted(_by_setup(runs), key=lambda own: own[-1].started)[-_MOST_COLUMNS:]
    setups = sorted((Track(own) for own in latest), key=lambda setup: setup.runs[0].started)
    newest = {name: model.revision for run in runs for name, model in run.models.items()}
    cells: dict[tuple[str, str, str], dict[int, str]] = {}
    for column, setup in enumerate(setups):
        for series in setup.series:
            text = series.latest
            revision = series.runs[-1].models[series.model].revision
            if revision and newest[series.model] not in (None, revision):
                text += ", of an earlier model"
            key = series.model, series.test, series.kind.name
            cells.setdefault(key, {})[column] = text
    rows = [["model", "test", "figure", *(setup.title for setup in setups)]]
    for key, own in sorted(cells.items(), key=lambda entry: entry[0][0]):
        if len(own) > 1:
            rows.append([*key, *(own.get(column, "") for column in range(len(setups)))])
    return digest.used_columns(rows)
