"""How far a model's outputs have moved since its goldens were written."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trtconform._util import progress, tensors
from trtconform._util.percent import by_part, percent
from trtconform.compare.assess import assess
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.compare.wording import count_of
from trtconform.errors import GoldenStale, TrtconformError
from trtconform.graph import revision
from trtconform.model.precision import Precision
from trtconform.reference.expectation import expect
from trtconform.reference.goldens.store import GoldenFile, read_manifest
from trtconform.reference.source_model import original_of

_NO_MOVE = 0.01
"""Budgets."""
_MOST_OUTPUTS = 6


class Move(NamedTuple):
    """That of one output."""

    budgets: float
    text: str


def moves(old: Expectation, new: Expectation) -> dict[str, Move]:
    """By output: the new oracle's values, judged as if an engine had given them for the old golden."""
    found = {name: Move(math.inf, "is gone") for name in old.outputs if name not in new.outputs}
    for name, now in new.outputs.items():
        found[name] = _move(old.outputs[name], now, old.precision) if name in old.outputs else Move(math.inf, "is new")
    return found


def _move(was: ExpectedOutput, now: ExpectedOutput, precision: Precision) -> Move:
    if (was.shape, was.dtype) != (now.shape, now.dtype):
        return Move(math.inf, f"was {was.dtype.name} {list(was.shape)}, and is {now.dtype.name} {list(now.shape)}")
    if not was.budget:
        new_values = tensors.to_host(now.values)
        count = int(np.count_nonzero((was.values != new_values) & (new_values == new_values)))
        return Move(math.inf, f"differs in {count_of(count, new_values.size)}") if count else Move(0, "is the same")
    plain = dataclasses.replace(was, alternatives=None, records=None, also_as=tensors.dtype_of(now.values))
    (verdict,) = assess({"": now.values}, Expectation(precision, {"": plain}, "")).outputs
    if not math.isfinite(verdict.headroom):
        return Move(math.inf, "has NaN or infinity in other places")
    budgets = 1 - verdict.headroom
    if budgets < _NO_MOVE:
        return Move(0, "did not move")
    share = by_part(verdict.parts) or f"{percent(verdict.error or 0)} of its RMS"
    return Move(budgets, f"moved by {budgets:.3g}× its budget ({share})")


def with_moves(stale: GoldenStale, goldens: Iterable[GoldenFile]) -> GoldenStale:
    """`stale`, with what changed in the model and each output's greatest move among `goldens`. Nothing is written."""
    worst: dict[str, Move] = {}
    compared = []
    for golden in goldens:
        for name, move in (found := _moves_since(golden)).items():
            if name not in worst or move.budgets > worst[name].budgets:
                where = f" on {golden.sample.name!r}" if move.budgets else ""
                worst[name] = move._replace(text=move.text + where)
        if found:
            compared.append(golden)
    if not compared:
        return stale
    before = read_manifest(compared[0].path).get("revision")
    changes = revision.changes(before, compared[0].revision)
    ranked = sorted(worst.items(), key=lambda entry: -entry[1].budgets)
    outputs = [f"{name!r} {move.text}" for name, move in ranked[:_MOST_OUTPUTS]]
    if len(ranked) > _MOST_OUTPUTS:
        outputs.append(f"{len(ranked) - _MOST_OUTPUTS:,} more moved no further")
    lines = {
        "source model" if original_of(compared[0].case) else "model": "; ".join(changes),
        "outputs": "; ".join(outputs),
        "so": _reading(ranked[0][1].budgets, changes, [golden.sample.name for golden in compared]),
    }
    text = "".join(f"\n  {title}: {line}" for title, line in lines.items() if line)
    return GoldenStale(f"{stale}{text}", what_changed=stale.what_changed, only_inputs=stale.only_inputs)


def _moves_since(golden: GoldenFile) -> dict[str, Move]:
    """Empty where the change cannot show: with other inputs, a reference, or a source model that is as it was."""
    if golden.case.reference:
        return {}
    progress.report(f"{golden.case.name} in {golden.precision}: how far the sample {golden.sample.name} has moved")
    try:
        old = golden.load(even_if_stale=True)
        made_from = read_manifest(golden.path)["made_from"]
        source = original_of(golden.case)
        if made_from["inputs"] != golden.sample.digest or (source and made_from.get("against") == source.digest):
            return {}
        return moves(old, expect(golden.case, golden.sample.inputs, golden.precision, explain=False))
    except TrtconformError:
        return {}


def _reading(budgets: float, changes: Sequence[str], samples: Sequence[str]) -> str:
    if budgets <= 1:
        return f"it computes the same{' but for rounding' if budgets else ''} on {', '.join(samples)}."
    if list(changes) == [revision.OTHER_WEIGHTS]:
        return "the same nodes have other weights, as after a retraining."
    if changes and revision.OTHER_WEIGHTS not in changes:
        return "the same weights give other outputs. Check the export before you update."
    return "it computes something else. Update only if you meant that."
