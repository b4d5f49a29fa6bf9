"""The object behind the ``golden`` fixture, for tests that run their engines themselves."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from trtconform import pipeline
from trtconform._util import npy, tensors
from trtconform._util.files import file_name
from trtconform._util.tensors import Tensors
from trtconform.case import Case
from trtconform.compare.assess import Tolerances
from trtconform.compare.expected import Expectation
from trtconform.compare.verdict import Verdict
from trtconform.diagnose.message import by_importance, error_of, error_of_open_items
from trtconform.errors import InputError, Mismatch, NotJudged, Unavailable
from trtconform.judging.context import Context
from trtconform.judging.outputs import checks_of, equal_row_checks, judge_against, judge_outputs
from trtconform.judging.references import References
from trtconform.model.checklist import ERROR_BUDGET, Check, Item, Subject, settled
from trtconform.model.precision import Precision
from trtconform.model.record import Record
from trtconform.model.samples import Sample, Step
from trtconform.prepare.checklist import limit_of
from trtconform.prepare.preparing import prepare_model
from trtconform.prepare.typing import is_calibrated, typed_for
from trtconform.processes.naming import name_ranks
from trtconform.processes.world import World
from trtconform.runner.fp32_search import in_precision


@dataclass(repr=False)
class Judge:
    """The type of the ``golden`` fixture: holds outputs against their goldens, or against the oracle on the spot.

    A check that fails raises `Mismatch`. On several ranks every rank makes the same calls, each with its own outputs;
    only rank 0 touches the goldens. What a case asks of its model, such as its export or its loss, is judged with its
    first outputs.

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
    record: Record
    _: KW_ONLY
    updating: bool = False
    save_to: Path | None = None
    triage: Callable[[Case, Sample, Tolerances | None], str] | None = None
    """Explains a case's first failure. All ranks call it."""
    _contexts: dict[Case, Context] = field(default_factory=dict, init=False)
    _triaged: set[Case] = field(default_factory=set, init=False)
    _of_models: list[tuple[Case, Check]] = field(default_factory=list, init=False)
    _of_outputs: dict[Case, list[Check]] = field(default_factory=dict, init=False)

    def check(self, case: Case, sample: Sample, outputs: Tensors, *, tolerances: Tolerances | None = None) -> Verdict:
        """Fail unless `outputs` are within the error budget, or within the tolerances given here or by the case."""
        context = self._context(case, sample)
        whole = context.prepared.whole
        save_outputs(self.save_to, sample.name, outputs, self.world)
        expectation = self._expectation(context, sample, whole=bool(tolerances or whole.tolerances))
        judged = judge_outputs(context, expectation, context.of_all_ranks(outputs), tolerances=tolerances)
        checks = list(checks_of(context, judged, Subject.OUTPUT, sample.name))
        self._of_outputs.setdefault(case, []).extend(checks)
        finding = ""
        if self.triage and case not in self._triaged and any(self.world.allgather(judged.verdict.wrong)):
            self._triaged.add(case)
            finding = self.triage(context.prepared.case, sample, tolerances)
        held = whole if tolerances is None else whole.replace(tolerances=tolerances)
        self._require(case, checks, lambda output: limit_of(held, output), finding)
        return judged.verdict

    def check_equal_rows(self, case: Case, sample: Sample, outputs: Tensors, rows: int) -> None:
        """For a sample with so many equal batch rows: fail unless they give equal outputs, where the oracle's do."""
        context = self._context(case, sample)
        step = Step(sample, equal_rows=rows)
        checks = list(equal_row_checks(context, self._expectation(context, sample), step, outputs))
        self.record.note(*(check.message or "" for check in checks if not check.judged))
        self._require(case, [check for check in checks if check.judged])

    def check_against(self, case: Case, sample: Sample, outputs: Tensors, others: Tensors, *, named: str) -> Verdict:
        """Fail unless `outputs` are as close to another engine's as two correct results are to each other."""
        context = self._context(case, sample)
        judged = judge_against(context, self._expectation(context, sample), outputs, others, named)
        self._require(case, checks_of(context, judged, Subject.AGREEMENT, sample.name))
        return judged.verdict

    def check_ranks_agree(self, outputs: Tensors) -> None:
        """Fail unless every rank has the same bits."""
        sums = self.world.allgather(_checksums(outputs))
        differing = [rank for rank, theirs in enumerate(sums) if theirs != sums[0]]
        where = f"on {name_ranks(differing)} differs from rank 0's" if differing else ""
        self._require_same(sums, "other ranks", f"the ranks disagree: output {{}} {where}")

    def check_same_bits(self, outputs: Tensors, again: Tensors) -> None:
        """Fail unless two runs gave the same bits."""
        problem = "the engine is not deterministic: output {} differs between two runs"
        self._require_same([_checksums(outputs), _checksums(again)], "second run", problem)

    def finish(self) -> None:
        """Call after the last check.

        Raises:
            Mismatch: A case's model is wrong, or quantizing it cost too much.
            NotJudged: A case asks for more than these checks show, or an output showed nothing in any sample.
        """
        for case, check in self._of_models:
            self._raise_unless_passed(case, [check])
        for case, checks in self._of_outputs.items():
            self.record.note(*pipeline.all_zero_notes(case.name, checks))
            for name in dict.fromkeys(check.output for check in checks):
                if not any(check.judged for check in checks if check.output == name):
                    error = error_of_open_items([Item(Subject.OUTPUT, name)], checks)
                    raise NotJudged(f"{case.name} in {self.precision}: {error.text}")
            asked = {
                "layers": case.layers,
                "decode": case.decode,
                "lifecycle": case.lifecycle,
                "a dataset": case.dataset,
            }
            if unjudged := [name for name, value in asked.items() if value]:
                raise NotJudged(
                    f"{case.name} asks for {' and '.join(unjudged)}, which golden.check cannot judge from outputs. "
                    "Give the case to the run_case fixture, or take that out of it."
                )

    def _context(self, case: Case, sample: Sample) -> Context:
        if not isinstance(case, Case) or not isinstance(sample, Sample):
            raise InputError(f"expected a Case and a Sample, got {type(case).__name__} and {type(sample).__name__}.")
        if case not in self._contexts:
            built = in_precision(typed_for(case, self.record.result.backend or ""), self.precision)
            if is_calibrated(built, self.precision):
                raise Unavailable("golden.check cannot judge calibrated int8. Give the case to the run_case fixture")
            steps = built.all_steps or [Step(sample)]
            prepared = prepare_model(built, self.precision, self.world, steps)
            references = References(prepared.whole, self.precision, self.world)
            self._contexts[case] = context = Context(prepared, references, self.record.arithmetic)
            checklist, checks, notes = settled(prepared.checklist, pipeline.model_checks(context))
            self.record.update(workload=case.name)
            self.record.add(
                pipeline.begin(prepared, None, self.world).with_checks(checklist, checks).with_notes(*notes)
            )
            self._of_models += [(case, check) for check in by_importance(checks)]
        return self._contexts[case]

    def _expectation(self, context: Context, sample: Sample, *, whole: bool = False) -> Expectation:
        prepared = dataclasses.replace(context.prepared, steps=(Step(sample),))
        options = pipeline.Options(goldens=self.folder, updates_goldens=self.updating)
        blank = pipeline.begin(prepared, None, self.world)
        self.record.add(pipeline.with_goldens(blank, dataclasses.replace(context, prepared=prepared), options))
        expectation = context.references.of(sample, whole=whole)
        self.record.update(oracle=expectation.oracle)
        return expectation

    def _require(
        self,
        case: Case,
        checks: Iterable[Check],
        limit: Callable[[str], str] = lambda output: ERROR_BUDGET,
        finding: str = "",
    ) -> None:
        checks = list(checks)
        for check in checks:
            self.record.add_check(check, limit(check.output))
        self._raise_unless_passed(case, checks, finding)

    def _raise_unless_passed(self, case: Case, checks: Sequence[Check], finding: str = "") -> None:
        if problems := by_importance(checks):
            error = error_of(problems, ranks=1)
            text = f"{case.name} in {self.precision}: {error.text}{finding}"
            raise dataclasses.replace(error, text=text).as_exception()

    def _require_same(self, checksums: Sequence[dict[str, str]], against: str, problem: str) -> None:
        problems = []
        for name in dict.fromkeys(name for sums in checksums for name in sums):
            is_same = len({sums.get(name) for sums in checksums}) == 1
            check = Check.on(Subject.AGREEMENT, name, against, problem=None if is_same else problem.format(repr(name)))
            self.record.add_check(check, "the same bits")
            problems += [check.message] if check.message else []
        if problems:
            raise Mismatch("\n".join(problems))


def save_outputs(folder: Path | None, sample: str, outputs: Tensors, world: World) -> None:
    """``--save-outputs``: write each output as ``SAMPLE/NAME.npy`` in `folder`, if there is one."""
    suffix = f".rank{world.rank}.npy" if world.size > 1 else ".npy"
    for name, value in outputs.items() if folder else ():
        npy.save(Path(folder or "", file_name(sample), file_name(name) + suffix), value)


def _checksums(outputs: Tensors) -> dict[str, str]:
    return {name: tensors.checksum(value) for name, value in outputs.items()}
