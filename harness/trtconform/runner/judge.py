"""The checks behind the ``golden`` fixture."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trtconform import tensors
from trtconform._util import npy, progress
from trtconform._util.files import file_name
from trtconform.case import Case, Sample
from trtconform.compare.assess import Tolerances, assess
from trtconform.compare.expected import Expectation
from trtconform.compare.heat import heat_map
from trtconform.compare.rows import equal_axes
from trtconform.compare.verdict import Verdict
from trtconform.errors import GoldenMissing, InputError, Mismatch
from trtconform.execution.naming import name_ranks
from trtconform.execution.world import World
from trtconform.precision import Precision
from trtconform.reference.expectation import expect
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.goldens.update import update
from trtconform.result import Record
from trtconform.tensors import Tensors


@dataclass(repr=False)
class Golden:
    """On several ranks every rank makes the same calls, each with its own outputs; only rank 0 touches the goldens."""

    folder: Path
    precision: Precision
    world: World
    record: Record
    updating: bool = False
    save_to: Path | None = None
    triage: Callable[[Case, Sample, Tolerances | None], str] | None = None
    """Explains a failure. All ranks call it."""
    _loaded: dict[tuple[Case, str], Expectation] = field(default_factory=dict)

    def check(
        self,
        case: Case,
        sample: Sample,
        outputs: Tensors,
        *,
        tolerances: Tolerances | None = None,
        adapt: Callable[[Expectation], Expectation] | None = None,
    ) -> Verdict:
        """Fail unless `outputs` are within the error budget, or within the tolerances given for them."""
        self._save(sample, outputs)
        expectation = self.expectation(case, sample)
        if any(each.sketch for name, each in expectation.outputs.items() if name in (tolerances or ())):
            self.record.note(f"{case.name}: a tolerance needs every value, so the oracle was run on the spot")
            expectation = self.world.once(lambda: expect(case, sample.inputs, self.precision))
        expectation = adapt(expectation) if adapt else expectation
        verdict = assess(outputs, expectation, tolerances=tolerances, ranks=self.world.size)
        failed = self.triage and not all(self.world.allgather(not verdict.wrong))
        finding = self.triage(case, sample, tolerances) if self.triage and failed else ""
        return self._settle(case, sample, "golden", verdict, outputs, expectation, finding=finding)

    def check_equal_rows(self, case: Case, sample: Sample, outputs: Tensors, rows: int) -> None:
        """For a sample with so many equal batch rows: fail unless they give equal outputs, where the oracle's do.

        Kernels may sum rows in different orders, so equal means within the budget of one result.
        """
        expectation = self.expectation(case, sample)
        axes = equal_axes(expectation, rows)
        for name in expectation.outputs.keys() - axes.keys():
            self.record.note(f"{case.name}: equal batch rows need not give equal {name!r}, so that was not checked")
        own = {name: tensors.to_host(outputs[name]) for name in axes}
        first = {name: own[name].take([0] * rows, axis) for name, axis in axes.items()}
        chosen = {name: replace(expectation.outputs[name], also_as=own[name].dtype) for name in axes}
        if axes:
            verdict = assess(own, replace(expectation, outputs=chosen), against=first, slack=1.0)
            self._settle(case, sample, "first of its equal batch rows", verdict, own, expectation, first)
        if any(own[name].tobytes() != first[name].tobytes() for name in axes):
            self.record.note(f"{case.name} in {self.precision}: equal batch rows differ in their last bits")

    def check_against(self, case: Case, sample: Sample, outputs: Tensors, others: Tensors, *, named: str) -> Verdict:
        """Fail unless `outputs` are as close to another engine's as two honest results are to each other."""
        expectation = self.expectation(case, sample)
        verdict = assess(outputs, expectation, ranks=self.world.size, against=others)
        return self._settle(case, sample, named, verdict, outputs, expectation, others)

    def check_ranks_agree(self, outputs: Tensors) -> None:
        """Fail unless every rank has the same bits."""
        sums = self.world.allgather({name: tensors.checksum(value) for name, value in outputs.items()})
        self._note_equality("other ranks", sums)
        if differing := [rank for rank, theirs in enumerate(sums) if theirs != sums[0]]:
            names = _differing(sums[0], sums[differing[0]])
            raise Mismatch(f"the ranks disagree: {names} on {name_ranks(differing)} differs from rank 0's")

    def check_same_bits(self, outputs: Tensors, again: Tensors) -> None:
        """Fail unless two runs gave the same bits."""
        first, second = ({name: tensors.checksum(value) for name, value in each.items()} for each in (outputs, again))
        self._note_equality("second run", [first, second])
        if first != second:
            raise Mismatch(f"the engine is not deterministic: {_differing(first, second)} differs between two runs")

    def expectation(self, case: Case, sample: Sample) -> Expectation:
        if not isinstance(case, Case) or not isinstance(sample, Sample):
            raise InputError(f"expected a Case and a Sample, got {type(case).__name__} and {type(sample).__name__}.")
        if (case, sample.name) not in self._loaded:
            self.record.workload = case.name
            self.record.samples.setdefault(case.name, []).extend({sample.name, *(each.name for each in case.samples)})
            self._loaded[case, sample.name] = self.world.once(lambda: self._load(case, sample))
            self.record.oracle = self._loaded[case, sample.name].oracle
        return self._loaded[case, sample.name]

    def _load(self, case: Case, sample: Sample) -> Expectation:
        progress.report(f"{case.name} in {self.precision}: judging the sample {sample.name}")
        golden = GoldenFile(self.folder, case, sample, self.precision)
        if self.updating and (reason := update(golden)):
            self.record.golden_changes.append(f"{golden.path}: {reason}")
        try:
            return golden.load()
        except GoldenMissing:
            if sample.needs_golden:
                raise
        self.record.note(f"{case.name} has no stored goldens; its oracle was run on the spot")
        expectation = expect(case, sample.inputs, self.precision)
        return expectation.compact() if case.reference or self.world.size > 1 else expectation

    def _settle(
        self,
        case: Case,
        sample: Sample,
        against: str,
        verdict: Verdict,
        outputs: Tensors,
        expectation: Expectation,
        others: Tensors | None = None,
        *,
        finding: str = "",
    ) -> Verdict:
        gathered = getattr(case.sharding, "outputs", {})
        for output in verdict.outputs:
            name, heat = output.name, None
            if output.wrong and name in outputs and (expected := expectation.outputs.get(name)):
                expected = (
                    replace(expected, values=others[name], sketch=None) if others and name in others else expected
                )
                shards = self.world.size if name in gathered else 1
                heat = heat_map(
                    outputs[name] if tensors.is_torch(outputs[name]) else np.asarray(outputs[name]),
                    expected,
                    gathered.get(name, 0),
                    shards,
                )
            self.record.add_check(sample.name, name, against, not output.wrong, output.headroom, output.usage, heat)
        if verdict.wrong:
            raise Mismatch(
                f"{case.name} {sample.name} in {self.precision}, against the {against}: {verdict}{finding}",
                failure=verdict.result,
            )
        return verdict

    def _note_equality(self, against: str, checksums: list[dict[str, str]]) -> None:
        for name, first in checksums[0].items():
            same = all(each.get(name) == first for each in checksums)
            self.record.add_check(None, name, against, same, 1.0 if same else -math.inf, {})

    def _save(self, sample: Sample, outputs: Tensors) -> None:
        suffix = f".rank{self.world.rank}.npy" if self.world.size > 1 else ".npy"
        for name, value in outputs.items() if self.save_to else ():
            npy.save(Path(self.save_to or "", file_name(sample.name), file_name(name) + suffix), value)


def _differing(first: dict[str, str], second: dict[str, str]) -> str:
    return ", ".join(f"output {name!r}" for name in {**first, **second} if first.get(name) != second.get(name))
