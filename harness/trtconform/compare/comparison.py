"""How an output's errors compare with the limits, whether the golden is whole or a sketch."""

from dataclasses import dataclass

import numpy as np

from trtconform._util.tensors import Tensor
from trtconform.compare.budget import few
from trtconform.compare.expected import ExpectedOutput
from trtconform.compare.limits import Limits
from trtconform.compare.scan import Element, Noise, as_rows, scan
from trtconform.compare.sketch import PROJECTIONS, Sketch, group_size, sampled_rows, sum_groups
from trtconform.compare.wording import count_of, describe

_BLOCK = 64


@dataclass(frozen=True)
class Comparison:
    """The share of each limit that an output uses, and where its errors are."""

    usage: dict[str, float]
    misplaced: str | None
    """What is wrong with the NaNs and infinities."""
    details: list[str]
    bad_rows: np.ndarray
    bad_columns: np.ndarray | None
    relative_rms: float
    gain: float

    @property
    def passed(self) -> bool:
        return not self.misplaced and all(share <= 1 for share in self.usage.values())


def _noise(expected: ExpectedOutput, height: int) -> Noise:
    """With an entry for every row, also where the golden keeps one for a group of rows."""
    assert expected.budget is not None
    noise = expected.budget.noise
    rows = noise.rows if noise.rows.size == height else np.repeat(noise.rows, group_size(height))[:height]
    return Noise(rows, noise.columns, noise.relative)


def examine_whole(actual: Tensor, expected: ExpectedOutput, limits: Limits) -> Comparison:
    """Against expected values that are all at hand."""
    height, width = actual.shape
    found = scan(actual, as_rows(expected.values), _noise(expected, height), limits.element)
    bad_rows = found.rows_hit | (found.row_rms > limits.row)
    details = [f"over the limit: {count_of(found.beyond, height * width)}, {count_of(bad_rows.sum(), height, 'rows')}"]
    if found.worst_element:
        details.append(f"worst: {describe(found.worst_element, expected.shape)}")
    misplaced = None
    if found.first_misplaced:
        misplaced = (
            f"has NaN or infinity where the oracle does not, or the reverse, in "
            f"{count_of(found.misplaced, height * width)}; first {describe(found.first_misplaced, expected.shape)}"
        )
    bad_columns = found.columns_hit | (found.column_rms > limits.column(height))
    return Comparison(limits.usage(found), misplaced, details, bad_rows, bad_columns, found.relative_rms, found.gain)


def examine_sketch(actual: Tensor, expected: ExpectedOutput, limits: Limits) -> Comparison:
    """Against a golden that holds only a sketch."""
    assert expected.sketch is not None
    height, width = actual.shape
    noise = _noise(expected, height)
    chosen = sampled_rows(height, width)
    got = Sketch.of(actual)
    sample = scan(
        got.rows, expected.sketch.rows, Noise(noise.rows[chosen], noise.columns, noise.relative), limits.element
    )

    group_noise = np.sqrt(sum_groups(noise.rows**2) * np.mean(noise.columns**2))
    whole = scan(got.projections, expected.sketch.projections, Noise(group_noise, np.ones(PROJECTIONS), 0.0))
    row_limit = limits.row * few(PROJECTIONS)
    starts = np.arange(0, whole.row_rms.size, _BLOCK)
    sizes = np.diff([*starts, whole.row_rms.size])
    blocks = np.sqrt(np.add.reduceat(whole.row_rms**2, starts) / sizes) / [few(PROJECTIONS * size) for size in sizes]
    overall = limits.usage(whole)
    usage = limits.usage(sample) | {check: overall[check] for check in ("gain", "ceiling")}
    usage |= {
        "projected RMS": overall["overall RMS"],
        "worst projected row": float(whole.row_rms.max()) / row_limit,
        "worst projected block": float(blocks.max()) / limits.row,
    }

    bad_groups = whole.rows_hit | (whole.row_rms > row_limit)
    if not bad_groups.any():
        bad_groups = np.repeat(blocks > limits.row, sizes)
    bad_rows = np.repeat(bad_groups, group_size(height))[:height]
    bad_rows[chosen] |= sample.rows_hit | (sample.row_rms > limits.row)
    details = [
        f"over the limit: {count_of(bad_rows.sum(), height, 'rows')}, and "
        f"{count_of(sample.beyond, got.rows.size)} of the rows that the golden holds whole"
    ]
    if worst := sample.worst_element:
        position = int(chosen[worst.position // width]) * width + worst.position % width
        details.append(f"worst of those: {describe(Element(position, worst.actual, worst.expected), expected.shape)}")
    misplaced = None
    if whole.misplaced:
        misplaced = f"has NaN or infinity in {count_of(whole.rows_hit.sum(), whole.rows_hit.size, 'rows')}"
    bad_columns = sample.columns_hit | (sample.column_rms > limits.column(chosen.size))
    return Comparison(usage, misplaced, details, bad_rows, bad_columns, whole.relative_rms, whole.gain)
