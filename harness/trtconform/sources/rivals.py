"""Case files that would overwrite each other's goldens."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from trtconform._util.files import CASE_FILE_SUFFIX, file_name
from trtconform.errors import InputError
from trtconform.sources import spec as case_file
from trtconform.sources.spec import CaseSpec

_DECIDE_A_GOLDEN = ("model", "against", "keep_fp32", "samples", "inputs", "profiles", "tokens", "decode", "cache")


def refuse_rivals(path: Path, spec: CaseSpec, others: Iterable[Path] = ()) -> None:
    """Call before writing goldens. A rival is a file beside `path`, or among `others`, with other goldens of its name.

    Files that differ only in what no golden depends on, such as their builder settings, may share them.
    """
    for other, theirs in case_files_in(path.parent, others).items():
        if other != path and _are_rivals(spec, theirs):
            raise InputError(
                f"{path.name} and {other} would overwrite each other's goldens: both call their case {spec.title!r}, "
                f'and they expect other values. Give one a name of its own, as in name = "{spec.title}-2".'
            )


def case_files_in(folder: Path, others: Iterable[Path] = ()) -> dict[Path, CaseSpec]:
    """Those in `folder` and among `others` that can be read."""
    beside = [file for file in folder.glob("*") if file.name.lower().endswith(CASE_FILE_SUFFIX)]
    found = {}
    for path in sorted({*beside, *others}):
        with contextlib.suppress(InputError):  # it is reported when it is run
            found[path] = case_file.read(path)
    return found


def _are_rivals(first: CaseSpec, second: CaseSpec) -> bool:
    if not (first.goldens and second.goldens) or file_name(first.title).lower() != file_name(second.title).lower():
        return False
    if set(first.precisions).isdisjoint(second.precisions):
        return False
    first, second = (spec.relocated(Path("/")) for spec in (first, second))
    return any(getattr(first, key) != getattr(second, key) for key in _DECIDE_A_GOLDEN)
