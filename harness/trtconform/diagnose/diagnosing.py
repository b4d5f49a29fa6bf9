"""The one place that decides whose fault a failure is."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from trtconform._util import progress, tensors
from trtconform.backends import choice, sessions
from trtconform.backends.cpu.backend import CpuBackend
from trtconform.backends.tensorrt.parsing import refused_operators
from trtconform.case import Case
from trtconform.compare.assess import assess
from trtconform.diagnose.known import findings_for, fix_command
from trtconform.diagnose.made_elsewhere import advice_for_elsewhere
from trtconform.errors import TrtconformError
from trtconform.execute.executing import execute
from trtconform.findings.matching import MAYBE, Match
from trtconform.graph.quantized import is_quantized
from trtconform.judging.context import Context
from trtconform.judging.judging import judge
from trtconform.judging.received import as_received
from trtconform.judging.references import References
from trtconform.model.checklist import ORACLE, SOURCE_MODEL, Check, Subject
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.precision import Precision
from trtconform.model.result import Cause
from trtconform.model.samples import Sample
from trtconform.model.settings import BuilderSettings
from trtconform.plugins import catalog
from trtconform.prepare.checklist import held_against
from trtconform.prepare.converted import ON_ONE_DEVICE, trial_of
from trtconform.prepare.prepared import PreparedCase
from trtconform.prepare.preparing import prepare
from trtconform.prepare.sharding import sharding_fault
from trtconform.processes.world import World
from trtconform.reference import instability
from trtconform.reference.oracle import cost
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.status import Status

_NOT_TENSORRT = "TensorRT is not at fault."
_TRIAGE = "`trtconform triage`, with the same options, cuts it down to a small graph and a bug report"


class Diagnosis(NamedTuple):
    """Whose fault a failure is, how that is known, and what to do."""

    cause: Cause | None = None
    reason: str = ""
    advice: str = ""
    known: Sequence[Match] = ()
    """The findings that it matches."""


_BY_SUBJECT = {
    Subject.EXPORT: Diagnosis(
        Cause.EXPORT, f"the export: both were computed in float64. {_NOT_TENSORRT}", "correct the module's export"
    ),
    Subject.SOURCE: Diagnosis(
        Cause.CONVERSION, f"the conversion from the source: no engine had a part. {_NOT_TENSORRT}"
    ),
    Subject.SHARDING: Diagnosis(Cause.SHARDING, f"the sharding: all ranks were computed in float64. {_NOT_TENSORRT}"),
    Subject.LOSS: Diagnosis(Cause.QUANTIZATION, f"the quantization: both were computed in float64. {_NOT_TENSORRT}"),
}
"""The items that say by themselves whose fault their failure is."""


def diagnose(context: Context, failures: Sequence[Check], backend: str) -> Diagnosis:
    """The diagnosis of the first of a case's `failures`. One rank calls this, and it may compute the case again."""
    diagnosis = _whose_fault(context, failures, backend)
    if diagnosis.cause != Cause.TENSORRT or failures[0].subject == Subject.LIFECYCLE:
        return diagnosis
    first = failures[0]
    prepared = context.prepared
    case = prepared.case.replace(samples=(), steps=prepared.steps) if prepared.steps else prepared.case
    verdicts = (check.details for check in failures if isinstance(check.details, LayersVerdict))
    status = first.failure or Status.WRONG_VALUES
    known = findings_for(case, prepared.precision, context.tensorrt, status, first.message or "", next(verdicts, None))
    return _with_findings(diagnosis, known, prepared.case, prepared.precision)


def _with_findings(diagnosis: Diagnosis, known: Sequence[Match], case: Case, precision: Precision) -> Diagnosis:
    command = fix_command(case, precision)
    if known and known[0].certainty != MAYBE:
        return Diagnosis(Cause.TENSORRT, advice=command, known=known)
    advice = diagnosis.advice or command
    if command and advice == _TRIAGE:
        advice = f"`trtconform fix` looks for a cure, and {_TRIAGE}"
    return diagnosis._replace(advice=advice, known=known)


def _whose_fault(context: Context, failures: Sequence[Check], backend: str) -> Diagnosis:
    first = failures[0]
    if first.step:
        context = context.only(first.step)
        failures = [first := dataclasses.replace(first, subject=Subject.OUTPUT)]
    prepared = context.prepared
    if first.subject == Subject.METRIC:
        return _of_a_metric(prepared)
    if first.subject == Subject.ENGINE:
        return _of_a_refusal(prepared, first, backend)
    if first.by_rounding:
        reason = f"the precision: a correct {prepared.precision} engine fails too."
        if prepared.case.is_mixed and prepared.precision.dtype.itemsize == 2:
            reason = f"the precision: any engine fails that computes those nodes in {prepared.precision.compute}."
        return Diagnosis(Cause.PRECISION, f"{reason} {_NOT_TENSORRT}", instability.remedy(prepared.precision))
    if first.subject == Subject.FLOAT_MODEL:
        return _of_the_float_model(prepared, first)
    if first.subject == Subject.LOSS and prepared.calibrated:
        return _of_a_calibration(context)
    if first.subject in _BY_SUBJECT:
        return _BY_SUBJECT[first.subject]
    if first.subject in (Subject.OUTPUT, Subject.DECODING):
        with contextlib.suppress(TrtconformError, MemoryError):  # a failure must not be lost with its diagnosis
            return _of_the_graph(context, first, backend) or _of_the_engine(context, failures, backend)
        return Diagnosis()
    return _of_the_engine(context, failures, backend)


def of_a_lost_worker(case: Case, precision: Precision, backend: str, status: Status) -> Diagnosis:
    """For a crash or a hang, which leaves no checks."""
    if backend == "cpu":
        return Diagnosis()
    known = findings_for(case, precision, str(sessions.release()), status, "", None)
    return _with_findings(Diagnosis(Cause.TENSORRT), known, case, precision)


def _of_a_metric(prepared: PreparedCase) -> Diagnosis:
    """All that comes before a metric on the checklist has passed."""
    why = "the samples that got the full check are right."
    if prepared.precision.quantized or is_quantized(prepared.case.graph):
        advice = "calibrate on real inputs with --calibration, or leave the layers that lose most out with --keep-fp32"
        return Diagnosis(Cause.QUANTIZATION, f"the quantization: {why}", advice)
    return Diagnosis(Cause.PRECISION, f"the precision: {why}", "use a wider precision, or keep nodes in fp32")


def _of_a_calibration(context: Context) -> Diagnosis:
    """For an engine that loses too much, and has kept the budget of its scales if they are known."""
    if not (context.started.calibration_cache or context.prepared.calibration_cache):
        return Diagnosis()
    return Diagnosis(Cause.QUANTIZATION, "the quantization: the scales of the calibration explain that much.")


def _of_the_float_model(prepared: PreparedCase, failure: Check) -> Diagnosis:
    is_of_a_token = failure.sample not in (None, *(step.sample.name for step in prepared.steps))
    cause = Cause.CONVERSION if failure.against == SOURCE_MODEL and not is_of_a_token else Cause.GRAPH
    reason = f"{cause}: the float model fails in ONNX Runtime. {_NOT_TENSORRT}"
    return Diagnosis(cause, reason, "check it in fp32 first")


def _of_a_refusal(prepared: PreparedCase, failure: Check, backend: str) -> Diagnosis:
    if backend == "cpu":
        return Diagnosis()
    is_half = prepared.precision in (Precision.FP16, Precision.BF16)
    if failure.failure == Status.UNSUPPORTED and is_half and not prepared.case.is_mixed and _parses_in_fp32(prepared):
        return Diagnosis(Cause.TENSORRT, advice="if TensorRT builds the graph in fp32, add --keep-fp32 auto")
    return Diagnosis(Cause.TENSORRT)


def _parses_in_fp32(prepared: PreparedCase) -> bool:
    graph = prepared.case.graph
    if choice.why_no_builder() or catalog.candidates(graph):
        return False
    return cost.is_heavy(graph, {}) or not refused_operators(graph)


def _of_the_graph(context: Context, failure: Check, backend: str) -> Diagnosis | None:
    """The fault that the outputs would have with any engine, if they would."""
    prepared = context.prepared
    case = prepared.case
    sample = prepared.steps[failure.position].sample
    progress.report(f"{case.name} in {prepared.precision}: looking for the cause")
    if held_against(prepared.whole) != ORACLE and not prepared.calibrated and _differs_in_float64(context, sample):
        if case.reference:
            reason = f"the graph: it differs from its reference in float64 too. {_NOT_TENSORRT}"
            return Diagnosis(Cause.GRAPH, reason, "correct the graph or the reference")
        reason = f"the conversion from the source: the two differ in float64 too. {_NOT_TENSORRT}"
        advice = "" if prepared.item(Subject.KERNELS) else "--layers names the first tensor that differs"
        return Diagnosis(Cause.CONVERSION, reason, advice)
    if _is_sharded_here(prepared) and (fault := sharding_fault(case, prepared.ranks, sample)):
        return Diagnosis(Cause.SHARDING, f"the sharding, and not TensorRT: {fault}")
    if not _is_of_decoding(prepared, failure) or case.came_sharded:
        return None
    if (backend == "cpu" and prepared.ranks == 1) or _decodes_wrongly(context, failure):
        reason = "the graph's use of its cache: in ONNX Runtime too, the tokens do not add up to one long prefill."
        return Diagnosis(Cause.GRAPH, f"{reason} {_NOT_TENSORRT}", "look at the export's positions, masks and cache")
    return None


def _of_the_engine(context: Context, failures: Sequence[Check], backend: str) -> Diagnosis:
    prepared = context.prepared
    if context.made_elsewhere:
        return Diagnosis(advice=advice_for_elsewhere(context, failures))
    first = failures[0]
    if backend == "cpu" or (_is_of_decoding(prepared, first) and prepared.case.came_sharded):
        return Diagnosis()
    cleared = []
    if prepared.item(Subject.EXPORT):
        cleared.append("the export is right")
    if prepared.sharding_faults or (_is_sharded_here(prepared) and first.subject in (Subject.OUTPUT, Subject.DECODING)):
        cleared.append("the sharding is right in float64")
    if _is_of_decoding(prepared, first):
        cleared.append("the graph decodes correctly in ONNX Runtime")
    whose = "TensorRT or a plugin" if catalog.candidates(prepared.case.graph) else "TensorRT"
    reason = f"{whose}: {', '.join([*cleared, 'and rounding' if cleared else 'rounding'])} does not explain it."
    if prepared.calibrated:
        return Diagnosis(Cause.TENSORRT, f"{whose}: the scales of the calibration do not explain it.")
    return Diagnosis(Cause.TENSORRT, reason, "" if first.subject == Subject.LIFECYCLE else _TRIAGE)


def _is_of_decoding(prepared: PreparedCase, failure: Check) -> bool:
    """Whether it is the failure of some tokens together, or of the outputs of one."""
    is_of_a_token = failure.subject == Subject.OUTPUT and failure.sample != prepared.steps[failure.position].sample.name
    return is_of_a_token or failure.subject == Subject.DECODING


def _is_sharded_here(prepared: PreparedCase) -> bool:
    return prepared.ranks > 1 and bool(prepared.case.shard or prepared.case.sharding)


def _differs_in_float64(context: Context, sample: Sample) -> bool:
    """Whether the graph's own values are beyond the budget around those of its source or reference."""
    expectation = context.references.known(sample)
    if expectation is None:
        return False
    whole = context.prepared.whole
    exact = {name: tensors.to_host(values) for name, values in evaluate(whole.graph, sample.inputs).values.items()}
    return assess(exact, as_received(expectation, exact), tolerances=whole.tolerances).wrong


def _decodes_wrongly(context: Context, failure: Check) -> bool:
    """Whether the failing prompt fails on the cpu backend too, on one rank."""
    prepared = context.prepared
    case = trial_of(prepared.case, **ON_ONE_DEVICE, layers=False, builder=BuilderSettings())
    alone = prepare(case, prepared.precision, World(), steps=[prepared.steps[failure.position]])
    backend = CpuBackend()
    replay = Context(alone, References(alone.whole, alone.precision, World()), backend.arithmetic)
    checks = judge(replay, execute(alone, backend, World()))
    return any(check.failed and _is_of_decoding(alone, check) for check in checks)
