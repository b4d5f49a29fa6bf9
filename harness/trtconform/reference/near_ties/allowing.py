"""Adding to an expected output what its decisions allow."""

from dataclasses import replace

import numpy as np

from trtconform._util import tensors
from trtconform.compare.budget import Budget, few, with_noise
from trtconform.compare.decisions import noise_by_field
from trtconform.compare.expected import ExpectedOutput, Records
from trtconform.compare.limits import CEILINGS
from trtconform.compare.scan import Noise, as_rows, scan
from trtconform.model.precision import Precision
from trtconform.model.summation import Summation
from trtconform.reference.near_ties.outcomes import Outcomes
from trtconform.reference.rounding import Runs


def with_outcomes(
    name: str, output: ExpectedOutput, outcomes: Outcomes, runs: Runs, precision: Precision
) -> ExpectedOutput:
    """`output`, which was measured with the oracle's decisions."""
    output = replace(output, open_selection=outcomes.unlisted.get(name))
    if name in outcomes.ties:
        return replace(output, budget=None, ties=outcomes.ties[name])
    if name in outcomes.alternatives:
        return replace(output, alternatives=outcomes.alternatives[name])
    if name in outcomes.records:
        records = outcomes.records[name]
        if output.budget:
            return _by_field(output, records, runs.only(name), outcomes.spread.get(name, 0.0))
        if tensors.is_float(output.dtype):
            return _unmeasured(output, records, precision)
        return replace(output, records=records)
    if name in outcomes.spread and output.budget:
        return replace(output, budget=_widened(output.budget, as_rows(outcomes.spread[name])))
    return output


def _widened(budget: Budget, spread: np.ndarray) -> Budget:
    """The rows that near ties reach may be as far off as those moved them. The others are judged as before."""
    moved = np.maximum(np.sqrt(np.mean(spread**2, 1)), spread.max(1) / 5)
    small = budget.small and replace(budget.small, budget=_widened(budget.small.budget, spread * budget.small.mask))
    noise = replace(budget.noise, rows=np.maximum(budget.noise.rows, moved))
    return replace(budget, noise=noise, small=small, proportional=None, elements=None)


def _by_field(output: ExpectedOutput, records: Records, runs: Runs, least: np.ndarray | float) -> ExpectedOutput:
    """A record may come in any slot, so all slots get the same noise."""
    assert output.budget is not None
    (plain,) = runs.rounded.values()
    rounded = [plain, *(array for run in runs.repeats for array in run.values())]
    exact = records.split(output.values)
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num([records.split(tensors.wide(run)) - exact for run in rounded], posinf=0, neginf=0)
    noise = np.sqrt(np.mean(errors**2, (0, 1, 2))) * few(exact[..., 0].size)
    relative = output.budget.noise.relative
    noise = np.maximum(np.maximum(noise, least), relative * _magnitudes(records))
    records = replace(records, noise=noise)

    oracle = as_rows(output.values)
    rows = [as_rows(run) for run in rounded]
    worst_row = max(scan(run, oracle, noise_by_field(records, output.shape, relative)).row_rms.max() for run in rows)
    records = replace(records, noise=noise * max(1.0, worst_row))
    truncated = [as_rows(array) for run in runs.truncated for array in run.values()]
    even = noise_by_field(records, output.shape, relative)
    budget = replace(with_noise(even, oracle, rows, truncated, output.budget.summation), ceiling=output.budget.ceiling)
    return replace(output, records=records, budget=budget)


def _unmeasured(output: ExpectedOutput, records: Records, precision: Precision) -> ExpectedOutput:
    """The oracle selects nothing, so there are no errors to measure. The ceiling judges what else is selected."""
    relative = CEILINGS[precision] / 4
    noise = Noise(np.ones(1), np.ones(1), relative)
    budget = Budget(noise, rms=1.0, worst=3.0, gain=0.0, mean=1.0, relative_rms=0.0, overflows=0, summation=Summation())
    return replace(output, records=replace(records, noise=relative * _magnitudes(records)), budget=budget)


def _magnitudes(records: Records) -> np.ndarray:
    """Each field's RMS over the candidates, and never 0."""
    values = np.nan_to_num(records.values[0], posinf=0, neginf=0)
    return np.maximum(np.sqrt((values**2).sum((0, 1)) / max(1, records.pool.required.size)), 1e-30)
