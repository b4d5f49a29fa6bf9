"""From a float case to one in fp8, int8 or int4. It is calibrated on the case's samples."""

import contextlib
import glob
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtconform._util import progress, resources
from trtconform.case import Case
from trtconform.errors import BuildError, InputError
from trtconform.graph import editing, fp32_regions, modelopt, qdq, runtime, walk
from trtconform.graph.quantized import is_quantized, quantized_precisions
from trtconform.graph.signature import Signature
from trtconform.graph.widen import upcast
from trtconform.model.precision import Precision
from trtconform.plugins import catalog
from trtconform.prepare.converted import ConvertedCase
from trtconform.prepare.datasets import calibration_samples, describe_calibration
from trtconform.prepare.typing import is_calibrated

_GIVE_QUANTIZED = "Give a model that is quantized already."


def quantized(case: Case, precision: Precision) -> Case:
    """The case that is built in a precision. It is `case` itself, unless that has to be quantized.

    The new case is held against its own graph, and has the float model as `against`. What is not quantized
    computes in fp16, so it asks for the nodes that need fp32 to be found.
    """
    if not precision.quantized or modelopt.blackwell_format(case.graph) or is_calibrated(case, precision):
        return case
    if is_quantized(case.graph):
        if precision not in (own := quantized_precisions(case.graph)):
            raise InputError(
                f"{case.name} came quantized{' to ' if own else ''}{' and '.join(sorted(own))}, so it cannot be made "
                f"{precision}. Check it as it is, in fp32, fp16 or bf16, or give its float model."
            )
        return case
    _require_quantizable(case, precision)
    progress.report(f"{case.name} in {precision}: quantizing")
    graph, wide, note = _quantize(case, precision)
    keep_fp32 = (*case.keep_fp32, *map(glob.escape, wide), fp32_regions.AUTO)
    return as_quantized(case, graph).replace(keep_fp32=keep_fp32, notes=[*case.notes, note])


def as_quantized(case: Case, graph: ir.Model) -> ConvertedCase:
    """The case of `graph`, which is that of a float case with Q/DQ nodes."""
    return ConvertedCase.made_from(
        case,
        source=graph,
        float_case=case.replace(),
        against=case.graph,
        dropped_outputs=(),
        reference=None,
        max_loss=math.inf if case.max_loss is None else case.max_loss,
    )


def _require_quantizable(case: Case, precision: Precision) -> None:
    subject = f"{case.name} cannot be quantized to {precision}"
    if case.engine or case.outputs:
        raise InputError(f"{subject}: what was made elsewhere has scales of its own. {_GIVE_QUANTIZED}")
    if case.ranks > 1:
        raise InputError(f"{subject}, because it came sharded. Give the whole model.")
    if precision == Precision.INT4:
        return
    if not (case.samples or case.calibration):
        raise InputError(f"{subject} without samples to calibrate on. Give a Case that has some.")
    case.register_plugins()
    if plugins := [node for node in walk.all_nodes(case.graph.graph) if catalog.needs_reference(node)]:
        raise InputError(f"{subject}: the calibrator cannot run {walk.describe(plugins[0])}. {_GIVE_QUANTIZED}")


def _quantize(case: Case, precision: Precision) -> tuple[ir.Model, list[str], str]:
    """The quantized graph, the labels of the products whose result is fp32, and a line on what was done.

    A kernel may write its sum of int8 products before it is scaled, and fp16 cannot hold that.
    """
    opset = min(max(walk.opset(case.graph), qdq.OPSET), runtime.newest_opset())
    try:
        model = upcast(runtime.in_opset(case.graph, opset))
    except BuildError as error:
        raise InputError(f"{case.name} cannot be quantized: {error}") from None
    model.ir_version = runtime.IR_VERSION
    spared = fp32_regions.marked_nodes(model.graph, case.keep_fp32)
    qdq.fold_weights(model.graph)
    nodes = qdq.products(model, precision, spared)
    if not nodes:
        wanted = "MatMul, Gemm or Conv"
        if precision == Precision.INT4:
            wanted = f"MatMul or Gemm with a weight whose summed axis is a multiple of {qdq.BLOCK}"
        raise InputError(f"{case.name} has no {wanted} that can be quantized to {precision}. Use another precision.")
    qdq.insert(model.graph, nodes, _ranges(case, model, nodes, precision), precision)

    count = sum(node.op_type in qdq.PRODUCTS for node in walk.all_nodes(model.graph))
    how = f"weights only, in blocks of {qdq.BLOCK}" if precision == Precision.INT4 else describe_calibration(case)
    wide = list(map(walk.label, nodes)) if precision == Precision.INT8 else []
    return model, wide, f"{case.name} in {precision}: {len(nodes)} of its {count} products are quantized ({how})"


def _ranges(case: Case, model: ir.Model, nodes: Sequence[ir.Node], precision: Precision) -> dict[str, qdq.Range]:
    """By name, the range of each operand that is quantized."""
    ranges = {} if precision == Precision.INT4 else _calibrated(case, model, nodes)
    for node in nodes:
        if (weight := qdq.weight_of(node)) is not None:
            channels = 0 if node.op_type == "Conv" else 1
            span = qdq.weight_range(weight.numpy(), precision, channels if precision == Precision.INT8 else None)
            ranges[walk.name_of(node.inputs[1])] = span
    if unbounded := [name for name, span in ranges.items() if not np.isfinite(span.amax).all()]:
        raise InputError(f"{case.name} cannot be quantized: {unbounded[0]!r} is not finite. Correct the samples.")
    return ranges


def _calibrated(case: Case, model: ir.Model, nodes: Sequence[ir.Node]) -> dict[str, qdq.Range]:
    """The largest magnitude that each operand reaches on the samples, in fp32. Weights are left out."""
    operands = [
        walk.name_of(value) for node in nodes for value in node.inputs[: 2 if qdq.weight_of(node) is None else 1]
    ]
    watched, results = _with_largest_values(model, list(dict.fromkeys(operands)))
    signature = Signature.of(model)
    largest = np.zeros(len(results))
    with _as_input_error(case):
        session = runtime.open_session(watched, threads=resources.threads())
    for sample in calibration_samples(case):
        inputs = signature.conform(sample.inputs)
        with _as_input_error(case):
            largest = np.maximum(largest, session.run(list(results.values()), inputs))
    largest[largest == 0] = qdq.LARGEST[Precision.INT8]  # the samples say nothing of its range
    return {name: qdq.Range(np.asarray(value)) for name, value in zip(results, largest, strict=True)}


def _with_largest_values(model: ir.Model, tensors: Sequence[str]) -> tuple[ir.Model, dict[str, str]]:
    """A copy that also returns the largest magnitude in each tensor, and by tensor the name of that output."""
    copy = model.clone()
    editing.forget_inner_shapes(copy.graph)
    known = walk.defined(copy.graph)
    names = editing.Names(copy.graph)
    op = editing.NewNodes(lambda: names.fresh("largest"))
    results = {name: op("ReduceMax", op("Abs", known[name]), keepdims=0) for name in tensors}
    copy.graph.extend(op)
    for value in results.values():
        editing.declare(value, ir.DataType.FLOAT)
        copy.graph.outputs.append(value)
    return copy, {name: walk.name_of(value) for name, value in results.items()}


@contextlib.contextmanager
def _as_input_error(case: Case) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise InputError(
            f"ONNX Runtime could not calibrate {case.name}: {str(error).strip():.300}. {_GIVE_QUANTIZED}"
        ) from None
