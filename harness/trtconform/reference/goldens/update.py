"""Bringing goldens up to date, from the oracle alone, and finding those that nothing uses."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from trtconform._util.cache import Cache
from trtconform._util.files import file_name
from trtconform.compare.budget import Budget
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.compare.limits import Limits
from trtconform.errors import GoldenDamaged, GoldenMissing, GoldenStale
from trtconform.model.precision import Precision
from trtconform.reference.expectation import expect
from trtconform.reference.goldens.moves import moves
from trtconform.reference.goldens.store import GoldenFile, referenced_files


def update(golden: GoldenFile) -> str | None:
    """Write the golden if it has to change. Says why, and how far each output moved."""
    fresh = expect(golden.case, golden.sample.inputs, golden.precision)
    compact = fresh.compact()
    with Cache().lock(str(golden.path.parent.resolve())):  # the precisions of a sample share files
        try:
            old = golden.load(even_if_stale=True)
        except GoldenMissing:
            reason: str | None = "new"
        except GoldenDamaged:
            reason = "it was damaged"
        else:
            reason = _staleness(golden) or _difference(old, compact)
            if reason:
                reason += ": " + "; ".join(f"{name!r} {move.text}" for name, move in moves(old, fresh).items())
        if reason:
            golden.save(compact)
    return reason


def _staleness(golden: GoldenFile) -> str | None:
    try:
        golden.load()
    except GoldenStale as error:
        return error.what_changed
    return None


def _difference(old: Expectation, new: Expectation) -> str | None:
    """Machines differ in the oracle's last bits and in how the roundings fall. Neither is a change."""
    if old.outputs.keys() != new.outputs.keys() or bool(old.unstable) != bool(new.unstable):
        return "the outputs changed"
    for name, was in old.outputs.items():
        now = new.outputs[name]
        if (was.shape, was.dtype, bool(was.sketch)) != (now.shape, now.dtype, bool(now.sketch)) or not _same(was, now):
            return f"the oracle's values for {name!r} changed"
        if _gains_rules(was, now) or (was.budget and now.budget and _other_size(was.budget, now.budget, new.precision)):
            return f"the error budget of {name!r} changed"
    return None


def _gains_rules(was: ExpectedOutput, now: ExpectedOutput) -> bool:
    """Whether a stored golden lacks the budget of small values or of each element, or the outcomes of near ties."""
    small = was.budget and now.budget and now.budget.small and not was.budget.small
    elements = was.budget and now.budget and now.budget.elements and not was.budget.elements
    return bool(small or elements or (now.records and not was.records) or (now.alternatives and not was.alternatives))


def _other_size(was: Budget, now: Budget, precision: Precision) -> bool:
    old, new = (Limits.of(budget, precision).row * budget.noise.relative for budget in (was, now))
    return not (0.5 < was.noise.relative / now.noise.relative < 2 and 0.25 < old / new < 4)


def _same(was: ExpectedOutput, now: ExpectedOutput) -> bool:
    if was.sketch and now.sketch:
        return _close(was.sketch.projections, now.sketch.projections, 2e-7)
    return _close(was.values, now.values, 1e-10) if was.budget else np.array_equal(was.values, now.values)


def _close(old: np.ndarray, new: np.ndarray, tolerance: float) -> bool:
    size = np.abs(new[np.isfinite(new)]).max(initial=0)
    return np.allclose(old, new, rtol=tolerance, atol=1e-12 * size, equal_nan=True)


def orphans(
    folder: Path, samples_by_case: Mapping[str, Collection[str]], others: Collection[str] | None = ()
) -> list[str]:
    """What lies in `folder` that the given cases, and the manifests, do not account for. Nothing is deleted.

    `others` are the cases that exist and did not run; None if they are not all known.
    """
    known = {file_name(case): {file_name(name) for name in names} for case, names in samples_by_case.items()}
    found = []
    for case in sorted(path for path in folder.glob("*") if any(path.glob("*/*.json"))):
        if case.name not in known:
            if others is not None and case.name not in map(file_name, others):
                found.append(f"{case}: no test of this run used it")
            continue
        for sample in sorted(path for path in case.iterdir() if path.is_dir()):
            if sample.name not in known[case.name]:
                found.append(f"{sample}: its case has no such sample")
            else:
                loose = sorted(set(sample.glob("*.npy")) - referenced_files(sample))
                found += [f"{path}: no manifest names it" for path in loose]
    return found
