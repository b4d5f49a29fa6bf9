"""For a case that came from a PyTorch module: the verdict on its export, and which step broke it."""

import dataclasses
from collections.abc import Callable

from trtconform.case import Case
from trtconform.errors import Mismatch
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult
from trtconform.status import Status

MODULE = "module"
"""What the checks of the export are against."""


def record_export(case: Case, result: CaseResult) -> None:
    """Raises `Mismatch` if the graph is not the module. No engine of it could then be right."""
    for sample, verdict in case.export_verdicts.items():
        if wrong := [output for output in verdict.outputs if output.wrong]:
            first = wrong[0]
            facts = {"error": first.error, "failure": first.status, "message": str(first)}
            result.add_check(sample, first.name, MODULE, False, first.headroom, first.usage, None, **facts)
            raise Mismatch(
                f"{case.name} {sample}: the export broke it. In float64 the graph is not the module: {first}",
                failure=verdict.result,
            )
    if case.export_verdicts:
        error = max(output.error or 0 for verdict in case.export_verdicts.values() for output in verdict.outputs)
        result.note(f"{case.name}: the export is right: in float64 the graph is within {error:.0e} of the module")


def with_cause(case: Case, result: CaseResult, run_on_cpu: Callable[..., CaseResult]) -> CaseResult:
    """A failed result says which step broke it: the first after which the cpu backend fails too, or else TensorRT."""
    export_is_wrong = any(verdict.wrong for verdict in case.export_verdicts.values())
    if not (case.export_verdicts and result.error and result.failed) or export_is_wrong:
        return result
    precision = Precision.parse(result.precision or "")
    steps = {(Precision.FP32, 1): "the export broke it: the graph fails in fp32 too, without TensorRT"}
    steps.setdefault((precision, 1), f"the precision broke it: the graph is right in fp32, and not in {precision}")
    steps.setdefault((precision, result.ranks), "the sharding broke it: the graph is right on one rank")
    plain = case.trial(export_verdicts={}, layers=False, lifecycle=False, outputs=case.outputs)

    def fails(step: tuple[Precision, int]) -> bool:
        if result.backend == "cpu" and step == (precision, result.ranks):
            return True
        return run_on_cpu(plain, step[0], ranks=step[1]).failed

    if result.backend != "cpu" and result.status not in (Status.WRONG_VALUES, Status.WRONG_SHAPE):
        cause = "TensorRT broke it: the export is right"
    elif result.layers and result.layers.vouches:
        cause = f"the precision broke it: the export and every kernel are right, and {precision} does not suffice"
    else:
        otherwise = "TensorRT broke it: the export is right, and so is the graph on the cpu backend"
        cause = next((text for step, text in steps.items() if fails(step)), otherwise)
    result.error = dataclasses.replace(result.error, text=f"{cause}.\n{result.message}")
    return result
