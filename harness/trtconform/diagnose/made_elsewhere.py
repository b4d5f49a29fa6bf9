"""Advice for outputs, or a plan, that were made elsewhere and fail."""

from collections.abc import Sequence

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.compare.assess import assess
from trtconform.errors import TrtconformError
from trtconform.judging.context import Context
from trtconform.judging.received import as_received
from trtconform.model.checklist import Check, Subject
from trtconform.model.precision import Precision
from trtconform.model.result import Evidence
from trtconform.model.samples import Precomputed, Sample
from trtconform.reference.mixed import expect_mixed

_FROM_HIGH_TO_LOW = (Precision.FP32, Precision.TF32, Precision.FP16, Precision.BF16)
_STRIPPED = (
    "this plan can be refitted. If it was built without its weights (STRIP_PLAN, or trtexec's --stripWeights), "
    "refit it, serialize it with its weights, and give that plan"
)


def advice_for_elsewhere(context: Context, failures: Sequence[Check]) -> str:
    """The lower precisions whose budgets the failing runs keep, if any.

    trtexec computes in TF32 by default, and in fp16 with --fp16, and leaves the inputs and outputs in fp32.
    """
    prepared = context.prepared
    case = prepared.whole
    if prepared.calibrated:
        return "make sure that the calibration cache is the one that this engine was built with"
    runs: dict[Sample, Precomputed] = {}
    for check in failures:
        sample = prepared.steps[check.position].sample
        if check.subject == Subject.OUTPUT and check.sample == sample.name and isinstance(check.details, Evidence):
            runs[sample] = case.outputs[check.position] if case.outputs else Precomputed(check.details.outputs)
    fitting: list[Precision] = []
    for precision in _FROM_HIGH_TO_LOW[_FROM_HIGH_TO_LOW.index(prepared.precision.compute) + 1 :] if runs else ():
        if fitting and precision.roundoff > fitting[0].roundoff:
            break
        if all(_fits(case, precision, sample, received) for sample, received in runs.items()):
            fitting.append(precision)
    if not fitting:
        return _STRIPPED if context.started.may_be_stripped else ""
    # tf32 and fp16 round alike. Only results in fp16 have nothing but values of that type.
    if len(fitting) > 1 and all(_are_fp16(received.values) for received in runs.values()):
        fitting = [Precision.FP16]
    options = " or ".join(f"--precision {precision}" for precision in fitting)
    return f"these results fit the budget of {' and of '.join(fitting)}. If they were computed so, pass {options}"


def _fits(case: Case, precision: Precision, sample: Sample, received: Precomputed) -> bool:
    try:
        expectation = expect_mixed(case, sample.inputs, precision, explain=False)
    except TrtconformError:  # the model cannot be computed in that precision
        return False
    return assess(
        received.values, as_received(expectation.mixed or expectation, *received), tolerances=case.tolerances
    ).passed


def _are_fp16(outputs: tensors.Tensors) -> bool:
    arrays = [tensors.to_host(value) for value in outputs.values()]
    floats = [array for array in arrays if tensors.is_float(array.dtype)]
    return all((tensors.convert(array, Precision.FP16.dtype) == array).all() for array in floats)
