"""From the user's case to the one that is built in a precision."""

from trtconform.case import Case
from trtconform.graph.fp32_regions import AUTO
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult
from trtconform.sources.quantizing import quantized
from trtconform.status import Status


def in_precision(case: Case, precision: Precision) -> Case:
    """The case quantized, if the precision asks for that, and with the nodes that ``keep_fp32="auto"`` finds.

    The same arguments give the same object, and a case that this has returned is returned as it is.
    """
    case = quantized(case, precision)
    if AUTO not in case.keep_fp32:
        return case
    from trtconform.runner.fp32_search import with_nodes_found  # it calls the runner, which calls this

    return with_nodes_found(case, precision)


def fp32_hint(case: Case, precision: Precision, result: CaseResult) -> str | None:
    """For a refused graph or a step that overflows: what ``auto`` can do about it. An unstable graph says so itself."""
    if precision not in (Precision.FP16, Precision.BF16) or AUTO in case.keep_fp32 or case.engine:
        return None
    if result.status == Status.UNSUPPORTED:
        return "If TensorRT takes the graph in fp32, --keep-fp32 auto finds the nodes to keep."
    if result.layers and result.layers.first_overflow:
        return "--keep-fp32 auto finds the nodes whose values do not fit."
    return None
