"""The checks that hold outputs against what is expected, and record each verdict."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from trtconform._util import npy, progress, tensors
from trtconform._util.files import file_name
from trtconform._util.tensors import Tensors
from trtconform.case import Case
from trtconform.compare.assess import Tolerances, assess
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.compare.heat import heat_map
from trtconform.compare.rows import equal_axes
from trtconform.compare.verdict import OutputVerdict, Verdict
from trtconform.errors import BuildError, GoldenMissing, GoldenStale, InputError, Mismatch, NotJudged, RunError
from trtconform.model.kernel_verdict import LayersVerdict, worse
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult, Json
from trtconform.model.samples import Sample
from trtconform.processes.naming import name_ranks
from trtconform.processes.world import World
from trtconform.reference.expectation import expect
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.goldens.update import update
from trtconform.reference.loss import measure_loss
from trtconform.runner.evidence import evidence_of
from trtconform.runner.precision import in_precision
from trtconform.status import Status

JUDGING = "judging"
"""The stage of a job in which a crash is the reference's, and not the engine's."""


@dataclass(repr=False)
class Judge:
    """The type of the ``golden`` fixture: holds outputs against their goldens, or against the oracle on the spot.

    A check that fails raises `Mismatch`. On several ranks every rank makes the same calls, each with its own outputs;
    only rank 0 touches the goldens.

    Example:
        >>> def test_model(build_engine: EngineBuilder, golden: Judge):
        ...     engine = build_engine(case)
        ...     for sample in case.samples:
        ...         golden.check(case, sample, engine.run(sample.inputs))
    """

    folder: Path | None
    """Of the goldens, for a case that names none. Without either, the oracle is run on the spot."""
    precision: Precision
    world: World
    record: CaseResult
    updating: bool = False
    save_to: Path | None = None
    triage: Callable[[Case, Sample, Tolerances | None], str] | None = None
    """Explains a case's first failure. All ranks call it."""
    _: KW_ONLY
    searching: bool = False
    """For a search for faults of TensorRT: keep a failure's tensors, and leave a graph that is unsound not judged."""
    timeout: float | None = None
    """In a worker: the seconds allowed for judging one step, if not those of the job."""
    goldens: bool = True
    """False for samples that an engine made, which have none and get none."""
    ready: dict[tuple[Case, str], Expectation] = field(default_factory=dict)
    """By case and sample, what was worked out during the build."""
    _loaded: dict[tuple[Case, str], Expectation] = field(default_factory=dict)
    _seen: dict[tuple[str, str], list[OutputVerdict]] = field(default_factory=dict)
    _on_the_spot: set[tuple[str, str]] = field(default_factory=set)
    _triaged: set[Case] = field(default_factory=set)
    _measured: set[Case] = field(default_factory=set)

    def check(
        self,
        case: Case,
        sample: Sample,
        outputs: Tensors,
        *,
        tolerances: Tolerances | None = None,
        adapt: Callable[[Expectation], Expectation] | None = None,
        layers: LayersVerdict | None = None,
        against: str = "golden",
    ) -> Verdict:
        """Fail unless `outputs` are within the error budget, or within the tolerances given here or by the case."""
        expectation = self.expectation(case, sample)
        case = in_precision(case, self.precision)
        self._save(sample, outputs)
        self._measure_loss(case, sample)
        tolerances = case.tolerances if tolerances is None else tolerances
        if self.searching and expectation.unstable and not tolerances:
            raise NotJudged(expectation.unstable)
        if any(expected.sketch for name, expected in expectation.outputs.items() if name in tolerances):
            self.record.note(f"{case.name}: a tolerance needs every value, so the oracle was run on the spot")
            expectation = self.world.once(lambda: expect(case, sample.inputs, self.precision))
        if adapt:
            expectation = adapt(expectation)
        verdict = assess(
            outputs, expectation, tolerances=tolerances, ranks=self.world.size, arithmetic=self.record.arithmetic
        )
        if layers:
            verdict = verdict.with_layers(layers)
            self._record_layers(case, sample, verdict, layers)
        for output in verdict.outputs:
            self._seen.setdefault((case.name, output.name), []).append(output)
        finding = ""
        if self.triage and case not in self._triaged and any(self.world.allgather(verdict.wrong)):
            self._triaged.add(case)
            finding = self.triage(case, sample, tolerances)
        return self._conclude(case, sample, against, verdict, outputs, expectation, finding=finding)

    def finish(self) -> None:
        """Call after the last check.

        Raises:
            Mismatch: Quantizing cost more than the case allows.
            NotJudged: An output was empty or all NaN in every sample.
        """
        if (loss := self.record.loss) and loss.excessive:
            raise Mismatch(
                f"{self.record.workload} is off its float model by {loss.error:.3g} of the values' RMS, and the "
                f"limit is {loss.limit:g}. That is the cost of quantizing, not a fault of the engine. Leave the layers "
                "that lose most in float, or raise --max-loss.",
                failure=Status.EXCESSIVE_LOSS,
            )
        for (case, name), verdicts in self._seen.items():
            if all(verdict.vacuous and not verdict.wrong for verdict in verdicts):
                raise NotJudged(
                    f"{case} in {self.precision}: even in float64, output {name!r} is {verdicts[0].vacuous} in every "
                    "sample, so nothing was judged. Give inputs for which it has values."
                )
            if all(verdict.all_zero or verdict.vacuous for verdict in verdicts):
                self.record.note(f"{case}: the expected {name!r} is all zero in every sample, so few faults can show")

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
            verdict = assess(
                own, replace(expectation, outputs=chosen), against=first, slack=1.0, arithmetic=self.record.arithmetic
            )
            self._conclude(case, sample, "first of its equal batch rows", verdict, own, expectation, first)
        if any(own[name].tobytes() != first[name].tobytes() for name in axes):
            self.record.note(f"{case.name} in {self.precision}: equal batch rows differ in their last bits")

    def check_against(self, case: Case, sample: Sample, outputs: Tensors, others: Tensors, *, named: str) -> Verdict:
        """Fail unless `outputs` are as close to another engine's as two sound results are to each other."""
        expectation = self.expectation(case, sample)
        verdict = assess(outputs, expectation, ranks=self.world.size, against=others, arithmetic=self.record.arithmetic)
        return self._conclude(case, sample, named, verdict, outputs, expectation, others)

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
        """The expected values and error budgets of a sample."""
        if not isinstance(case, Case) or not isinstance(sample, Sample):
            raise InputError(f"expected a Case and a Sample, got {type(case).__name__} and {type(sample).__name__}.")
        case = in_precision(case, self.precision)
        if (case, sample.name) not in self._loaded:
            self.record.workload = case.name
            if not case.goldens:
                self.record.samples.setdefault(case.name, []).extend({sample.name, *(own.name for own in case.samples)})
            loaded = self.world.once(lambda: (self._load(case, sample), self._on_the_spot))
            self._loaded[case, sample.name], self._on_the_spot = loaded
            self.record.oracle = self._loaded[case, sample.name].oracle
        return self._loaded[case, sample.name]

    def _measure_loss(self, case: Case, sample: Sample) -> None:
        """Once for a case, over all its samples. Of several cases, the worst is kept."""
        if case.unquantized and case not in self._measured and not self.searching:
            self._measured.add(case)
            loss = self.world.once(lambda: measure_loss(case, tuple(case.samples or [sample])))
            losses = filter(None, (self.record.loss, loss))
            self.record.loss = max(losses, key=lambda found: (found.excessive, found.error))

    def _load(self, case: Case, sample: Sample) -> Expectation:
        progress.report(f"{case.name} in {self.precision}: judging the sample {sample.name}")
        if self.goldens and (folder := case.goldens or self.folder):
            golden = GoldenFile(Path(folder), case, sample, self.precision)
            if self.updating and (reason := update(golden)):
                self.record.golden_changes.append(f"{golden.path}: {reason}")
            try:
                return golden.load()
            except GoldenMissing:
                if sample.needs_golden:
                    raise
                self.record.note(f"{case.name} has no stored goldens; its oracle was run on the spot")
            except GoldenStale as stale:
                if sample.needs_golden or not stale.only_inputs:
                    raise
                self.record.note(f"{case.name} has goldens for other inputs; its oracle was run on the spot")
        self._on_the_spot.add((case.name, sample.name))
        try:
            ready = self.ready.pop((case, sample.name), None)
            expectation = ready or expect(case, sample.inputs, self.precision, explain=not self.searching)
        except (BuildError, RunError, InputError) as error:
            if isinstance(error, InputError) and not self.searching:
                raise
            raise NotJudged(str(error)) from None  # the reference failed, which says nothing of the engine
        large = (case.reference or self.world.size > 1) and not case.decode
        return expectation.compact() if large and not self.searching else expectation

    def _conclude(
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
        """Record a verdict, and raise it if an output is wrong. `others` took the place of the expected values."""
        expected = dict(expectation.outputs)
        for name in expected.keys() & (others or {}).keys():
            expected[name] = replace(expected[name], values=(others or {})[name], sketch=None)
        for output in verdict.outputs:
            name = output.name
            failure: Json = {}
            if output.wrong:
                failure = {"failure": output.status, "message": str(output)}
            if output.wrong and name in outputs and name in expected:
                failure["heat"] = self._heat_map(case, name, outputs[name], expected[name])
            self.record.add_check(
                sample.name,
                name,
                against,
                not output.wrong,
                output.headroom,
                output.usage,
                error=output.error,
                tolerance=output.tolerance and asdict(output.tolerance),
                judged=output.wrong or not output.vacuous,
                **failure,
            )
        if not verdict.wrong:
            return verdict
        if self.searching:
            self.record.evidence = self.record.evidence or evidence_of(verdict, outputs, expected)
            raise Mismatch(str(verdict), failure=verdict.result)
        if (case.name, sample.name) in self._on_the_spot and against == "golden":
            against = "oracle"  # the check keeps the word that pinned baselines have
        subject = f"{case.name} {sample.name} in {self.precision}, against the {against}"
        raise Mismatch(f"{subject}: {verdict}{finding}", failure=verdict.result)

    def _record_layers(self, case: Case, sample: Sample, verdict: Verdict, layers: LayersVerdict) -> None:
        self.record.layers = worse(self.record.layers, layers)
        if layers.note:
            self.record.note(f"{case.name}: {layers.note if layers.steps else layers}")
        for output in verdict.outputs:
            if output.excused:
                self.record.note(f"{case.name} {sample.name} in {self.precision}: {output}")
        first = layers.first_wrong or layers.first_overflow
        if first and not any(output.wrong for output in verdict.outputs):
            facts: Json = {"failure": Status.WRONG_VALUES, "message": str(layers), "error": first.error}
            self.record.add_check(sample.name, first.tensor, "inputs of its step", False, 1 - first.usage, {}, **facts)

    def _heat_map(self, case: Case, name: str, actual: tensors.Tensor, expected: ExpectedOutput) -> Json | None:
        gathered = getattr(case.sharding, "outputs", {})
        shards = self.world.size if name in gathered else 1
        return heat_map(
            actual if tensors.is_torch(actual) else np.asarray(actual), expected, gathered.get(name, 0), shards
        )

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
