"""Which pinned tests a run is held to."""

from collections.abc import Callable, Mapping, Sequence

from trtconform._util.files import CASE_FILE_SUFFIX
from trtconform.reporting.model_names import ANY_MODEL
from trtconform.reporting.results import Json

LeftOut = Callable[[Json], bool]
"""Whether a run was asked to leave out this pinned test."""


def by_id(pinned: Sequence[Json], new: Mapping[str, Json]) -> dict[str, Json]:
    """The pinned tests, by the ids that they have in the `new` run.

    Before results had a ``revision``, ``check`` called each model of a Triton repository after its file.
    """
    files = {name.partition("::")[0] for name in new}
    found = {}
    for test in pinned:
        file, separator, rest = test["id"].partition("::")
        is_of_check = (test.get("rerun") or "").startswith("trtconform check")
        if file == ANY_MODEL + CASE_FILE_SUFFIX and is_of_check and "revision" not in test and len(files) == 1:
            (file,) = files
        found[file + separator + rest] = test
    return found


def selected(pinned: Mapping[str, Json], new: Mapping[str, Json], left_out: LeftOut | None) -> dict[str, Json]:
    """Without those that were `left_out`. A test in a precision that was not asked for may be there, and skipped."""

    def is_left_out(name: str) -> bool:
        has_run = name in new and new[name]["outcome"] != "skipped"
        return left_out is not None and not has_run and left_out(pinned[name])

    return {name: test for name, test in pinned.items() if not is_left_out(name)}
