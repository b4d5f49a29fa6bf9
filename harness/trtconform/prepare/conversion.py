"""From a case as the user wrote it to one of an ONNX graph that is ready for a precision."""

from trtconform._util import progress
from trtconform._util.memo import per_object
from trtconform._util.user_code import refusing_exit
from trtconform.case import Case
from trtconform.graph.pytorch import is_module
from trtconform.graph.retype import own_precision
from trtconform.graph.widen import upcast
from trtconform.model.precision import Precision
from trtconform.prepare.converted import ConvertedCase
from trtconform.prepare.datasets import with_first_samples
from trtconform.prepare.prompts import with_decoding
from trtconform.prepare.quantizing import quantized
from trtconform.prepare.saved_models import require_no_overwrite


@per_object
def exported(case: Case) -> Case:
    """For a torch module, the case of its graph. The axes that vary in its samples or profiles are dynamic."""
    if not is_module(case.source):
        return case
    from trtconform.graph.pytorch.export import Export

    inputs = [sample.inputs for sample in case.samples]
    with refusing_exit():
        export = Export(case.source, inputs, case.profiles, decoding=bool(case.decode))
    return ConvertedCase.made_from(case, source=export.path, export=export)


@per_object
def resolved(case: Case) -> Case:
    """The case as it is in every precision, which another process can run without torch.

    A dataset gives its first samples, a module is exported and held to its export, and prompts are continued.
    """
    case = with_decoding(exported(with_first_samples(case)))
    if not isinstance(case, ConvertedCase) or case.export is None or case.export_verdicts:
        return case
    from trtconform.reference.module import judge_export

    verdicts = {}
    for sample in case.samples:
        progress.report(f"{case.name}: holding the export to the module on the sample {sample.name}")
        with refusing_exit():
            verdicts[sample.name] = judge_export(case.export, sample.inputs)
    return case.replace(export_verdicts=verdicts)


@per_object
def converted(case: Case, precision: Precision) -> Case:
    """The case resolved, and widened or quantized where the precision asks for that.

    The same arguments give the same object, and a case that this has returned is returned as it is.
    """
    if isinstance(case, ConvertedCase) and case.precision == precision:
        return case
    case = resolved(case)
    require_no_overwrite(case, precision)
    made = quantized(widened(case, precision), precision)
    return case if made is case else ConvertedCase.made_from(made, precision=precision)


def widened(case: Case, precision: Precision) -> Case:
    """The case in fp32, if its model is in another half type than the precision's. Retyping starts from fp32."""
    return case if own_precision(case.graph) in (Precision.FP32, precision.compute) else _in_fp32(case)


@per_object
def _in_fp32(case: Case) -> Case:
    note = f"{case.name} is in {own_precision(case.graph)}; for other precisions it is widened and retyped"
    return case.replace(source=[upcast(graph) for graph in case.graphs], notes=[*case.notes, note])
