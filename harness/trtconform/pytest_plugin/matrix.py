"""Which tests there are: each precision times each rank count."""

from collections import Counter

import pytest

from trtconform._util.parsing import MOST_RANKS
from trtconform.errors import InputError
from trtconform.model.precision import Precision
from trtconform.processes.naming import count_ranks
from trtconform.pytest_plugin.options import settings_of
from trtconform.pytest_plugin.state import IS_RANK, LAUNCHED_POOL, NOT_CHECKED

_RANKS = "trtconform_ranks"


def uses_trtconform(item: pytest.Item) -> bool:
    """Whether a test has one of our fixtures, or the ``ranks`` marker."""
    return "trtconform_record" in getattr(item, "fixturenames", ()) or item.get_closest_marker("ranks") is not None


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Make a test for each precision and each rank count."""
    # The closure has this fixture only if `precision` is ours, and not a project's own fixture or parameter.
    if "_trtconform_precision" in metafunc.fixturenames and not _parametrized_by_hand(metafunc):
        metafunc.parametrize("precision", _precisions(metafunc), indirect=True, ids=str)
    if marker := metafunc.definition.get_closest_marker("ranks"):
        usual, on_request = _counts(marker)
        requested = _requested(metafunc.config) or ()
        counts = sorted({*usual, *(count for count in on_request if count in requested)})
        metafunc.fixturenames.append(_RANKS)
        metafunc.parametrize(_RANKS, counts, ids=[count_ranks(count).replace(" ", "") for count in counts])


def _parametrized_by_hand(metafunc: pytest.Metafunc) -> bool:
    for marker in metafunc.definition.iter_markers("parametrize"):
        names = marker.args[0] if marker.args else marker.kwargs["argnames"]
        if "precision" in (names.replace(" ", "").split(",") if isinstance(names, str) else names):
            return True
    return False


def _precisions(metafunc: pytest.Metafunc) -> list[object]:
    asked = settings_of(metafunc.config).precision
    marker = metafunc.definition.get_closest_marker("precisions")
    if marker is None:
        return list(asked)
    try:
        allowed = [Precision.parse(name) for name in marker.args]
    except InputError as error:
        pytest.fail(f"@pytest.mark.precisions: {error}", pytrace=False)
    if marker.kwargs.get("by_default") and getattr(metafunc.config.option, "trtconform_precision", None) is None:
        return list(allowed)
    skip = pytest.mark.skip(reason=f"needs --precision {' or '.join(allowed)}")
    return [name for name in asked if name in allowed] or [pytest.param(name, marks=skip) for name in allowed[:1]]


def _counts(marker: pytest.Mark) -> tuple[tuple[int, ...], tuple[int, ...]]:
    extra = marker.kwargs.get("on_request", ())
    extra = tuple(extra) if isinstance(extra, list | tuple) else (extra,)
    are_counts = all(type(count) is int and 1 <= count <= MOST_RANKS for count in (*marker.args, *extra))
    if not (are_counts and marker.args) or marker.kwargs.keys() - {"on_request"}:
        pytest.fail(
            f"@pytest.mark.ranks got {marker.args} and {marker.kwargs}. Give rank counts from 1 to {MOST_RANKS}, as in "
            "ranks(2, 4) or ranks(2, 4, on_request=8).",
            pytrace=False,
        )
    return marker.args, extra


def _requested(config: pytest.Config) -> tuple[int, ...] | None:
    pool = config.stash.get(LAUNCHED_POOL, None)
    return settings_of(config).ranks or ((1, pool.size) if pool else None)


def ranks_of(item: pytest.Item) -> int | None:
    """None for a test that runs in pytest's own process."""
    if hasattr(item, "callspec") and _RANKS in item.callspec.params:
        return item.callspec.params[_RANKS]
    marker = item.get_closest_marker("ranks")
    if marker and (len(marker.args) != 1 or type(marker.args[0]) is not int):
        raise pytest.UsageError(
            f"{item.nodeid} cannot be parametrized, as in unittest classes. Give it one rank count."
        )
    if marker:
        return marker.args[0]
    # A plugin that crashes its process must not take pytest with it.
    names = getattr(item, "fixturenames", ())
    loads = "load_plugin" in names or ("_trtconform_plugins" in names and settings_of(item.config).plugin)
    return 1 if loads and uses_trtconform(item) else None


def precision_of(item: pytest.Item) -> str | None:
    """None for a test that has no precision."""
    value = item.callspec.params.get("precision") if hasattr(item, "callspec") else None
    return str(value) if isinstance(value, str) else None


def exists(item: pytest.Item) -> bool:
    """One parameter of a test can be marked for some precisions only."""
    marks = item.callspec.marks if hasattr(item, "callspec") and uses_trtconform(item) and precision_of(item) else ()
    return all(
        precision_of(item) in [str(name).lower() for name in mark.args] for mark in marks if mark.name == "precisions"
    )


def _runs_on(item: pytest.Item, requested: tuple[int, ...]) -> int:
    """``conforms`` starts ranks of its own: as many as its case came sharded for, or any if that has a sharding."""
    if "conforms" in getattr(item, "fixturenames", ()) and hasattr(item, "callspec"):
        from trtconform.case import Case

        for case in item.callspec.params.values():
            if isinstance(case, Case):
                return max(requested) if case.sharding or case.shard else case.ranks
    return ranks_of(item) or 1


def select(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Leave out the rank counts that were not asked for, or that the launcher did not start."""
    requested = _requested(config)
    if requested is None or config.stash.get(IS_RANK, False):
        return
    counts = {item: _runs_on(item, requested) for item in items}
    wanted = {item: counts[item] in requested or not uses_trtconform(item) for item in items}
    dropped = [item for item in items if not wanted[item]]
    items[:] = [item for item in items if wanted[item]]
    config.hook.pytest_deselected(items=dropped)

    pool = config.stash.get(LAUNCHED_POOL, None)
    present = {counts[item] for item in items}
    others = Counter(counts[item] for item in dropped)
    if pool and pool.size not in present and max(others, default=1) > 1:
        raise pytest.UsageError(
            f"the launcher started {pool.size} ranks, but these tests run on {' or '.join(map(str, sorted(others)))}. "
            "Start that many, or run plain pytest, which starts the ranks itself."
        )
    why = f"the launcher started {pool.size}" if pool else "left out by --ranks"
    config.stash[NOT_CHECKED] = [
        *config.stash.get(NOT_CHECKED, []),
        *(
            f"{tests} {'test' if tests == 1 else 'tests'} on {count_ranks(count)}: {why}"
            for count, tests in sorted(others.items())
        ),
        *(
            f"--ranks {count}: no selected test runs on it"
            for count in settings_of(config).ranks or ()
            if count not in present
        ),
    ]
