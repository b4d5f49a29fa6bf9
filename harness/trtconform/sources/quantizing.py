"""From a float case to one in fp8, int8 or int4. ONNX Runtime's quantizer calibrates it, on the case's samples."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from trtconform._util import progress
from trtconform._util.cache import Cache
from trtconform.case import Case
from trtconform.errors import BuildError, InputError
from trtconform.graph import fp32_regions, modelopt, qdq, runtime, saving, walk
from trtconform.graph.loading import load_graph
from trtconform.graph.quantized import is_quantized, quantized_precisions
from trtconform.graph.signature import Signature
from trtconform.graph.widen import upcast
from trtconform.plugins import catalog
from trtconform.precision import Precision

_GIVE_QUANTIZED = "Give a model that is quantized already."
_known: WeakKeyDictionary[Case, dict[Precision, Case]] = WeakKeyDictionary()


def quantized(case: Case, precision: Precision) -> Case:
    """The case that is built in a precision. It is `case` itself, unless that has to be quantized.

    The new case is held against its own graph, and has the float model as its `unquantized`. What is not quantized
    computes in fp16, so it asks for the nodes that need fp32 to be found.
    """
    if not precision.quantized or modelopt.blackwell_format(case.graph):
        return case
    if is_quantized(case.graph):
        if precision not in (own := quantized_precisions(case.graph)):
            raise InputError(
                f"{case.name} came quantized{' to ' if own else ''}{' and '.join(sorted(own))}, so it cannot be made "
                f"{precision}. Check it as it is, in fp32, fp16 or bf16, or give its float model."
            )
        return case
    known = _known.setdefault(case, {})
    if precision not in known:
        _require_quantizable(case, precision)
        progress.report(f"{case.name} in {precision}: quantizing")
        graph, note = _quantize(case, precision)
        known[precision] = case.replace(
            source=graph,
            against=case.graph if case.against is None else case.against,
            max_loss=math.inf if case.max_loss is None else case.max_loss,
            reference=None,
            keep_fp32=(*case.keep_fp32, fp32_regions.AUTO),
            notes=[*case.notes, note],
        )
    return known[precision]


def _require_quantizable(case: Case, precision: Precision) -> None:
    subject = f"{case.name} cannot be quantized to {precision}"
    if case.engine or case.outputs:
        raise InputError(f"{subject}: what was made elsewhere has scales of its own. {_GIVE_QUANTIZED}")
    if case.ranks > 1:
        raise InputError(f"{subject}, because it came sharded. Give the whole model.")
    if precision == Precision.INT4:
        return
    if not case.samples:
        raise InputError(f"{subject} without samples to calibrate on. Give a Case that has some.")
    case.register_plugins()
    if plugins := [node for node in walk.all_nodes(case.graph.graph) if catalog.needs_reference(node)]:
        raise InputError(f"{subject}: the calibrator cannot run {walk.describe(plugins[0])}. {_GIVE_QUANTIZED}")


def _quantize(case: Case, precision: Precision) -> tuple[ir.Model, str]:
    """The quantized graph, and a line on what was done."""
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
    how = f"weights only, in blocks of {qdq.BLOCK}" if precision == Precision.INT4 else "calibrated on its samples"
    return model, f"{case.name} in {precision}: {len(nodes)} of its {count} products are quantized ({how})"


def _ranges(case: Case, model: ir.Model, nodes: Sequence[ir.Node], precision: Precision) -> dict[str, qdq.Range]:
    """By operand, the range that ONNX Runtime's quantizer gives it.

    Its graph is not used. That quantizes residuals too, has negative int4 scales, and differs between its versions.
    """
    by_position = {f"node{position}": node for position, node in enumerate(model.graph)}
    renamed = model.clone()
    for name, node in zip(by_position, renamed.graph, strict=True):
        node.name = name
        if precision == Precision.INT4 and node.op_type == "Gemm":  # the quantizer knows only MatMul, and runs nothing
            node.op_type = "MatMul"
    chosen = {name: node for name, node in by_position.items() if node in nodes}
    ranges = {}
    with Cache().scratch() as folder, _silenced_root_logger():
        saving.save(renamed, folder / "float.onnx")
        try:
            if precision == Precision.INT4:
                result = _in_blocks(folder, list(chosen))
            else:
                result = _calibrated(case, folder, list(chosen), precision, external=saving.is_large(model))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(
                f"ONNX Runtime could not quantize {case.name}: {str(error).strip():.300}. {_GIVE_QUANTIZED}"
            ) from None
        for product in result.graph:
            original = chosen.get((product.name or "").partition("_")[0])  # a node that it rewrites gets a suffix
            if original is None:
                continue
            for index in (1,) if precision == Precision.INT4 else (0, 1):
                operand = product.inputs[index]
                source = operand and operand.producer()
                if source and source.op_type == "DequantizeLinear":
                    ranges[walk.name_of(original.inputs[index])] = _range(source, precision)
    if unbounded := [name for name, span in ranges.items() if not np.isfinite(span.amax).all()]:
        raise InputError(f"{case.name} cannot be quantized: {unbounded[0]!r} is not finite. Correct the samples.")
    return ranges


def _range(dequantize: ir.Node, precision: Precision) -> qdq.Range:
    scale = dequantize.inputs[1]
    assert scale is not None
    assert scale.const_value is not None
    attributes = walk.attributes(dequantize)
    largest_step = 8 if precision == Precision.INT4 else 127
    amax = np.abs(scale.const_value.numpy(), dtype=np.float64) * largest_step
    if amax.size == 1 and precision != Precision.INT4:
        return qdq.Range(amax.reshape(()))
    return qdq.Range(amax, attributes.get("axis", 1), attributes.get("block_size", 0))


def _calibrated(case: Case, folder: Path, names: list[str], precision: Precision, *, external: bool) -> ir.Model:
    """In int8, also for fp8: its own fp8 scales cut off all beyond 4.5 standard deviations."""
    from onnxruntime.quantization import quantize_static

    signature = Signature.of(upcast(case.graph))
    feeds = (signature.conform(sample.inputs) for sample in case.samples)
    quantize_static(
        folder / "float.onnx",
        folder / "quantized.onnx",
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=list(qdq.PRODUCTS),
        nodes_to_quantize=names,
        per_channel=precision == Precision.INT8,
        use_external_data_format=external,
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": list(qdq.PRODUCTS),
        },
    )
    return load_graph(folder / "quantized.onnx")


def _in_blocks(folder: Path, names: list[str]) -> ir.Model:
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

    config = matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(qdq.BLOCK, True, quant_format=QuantFormat.QDQ)
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(str(folder / "float.onnx"), algo_config=config)
    model = quantizer.model.model
    quantizer.nodes_to_exclude = {node.name for node in model.graph.node} - set(names)
    quantizer.process()
    return ir.from_proto(model)


@contextlib.contextmanager
def _silenced_root_logger() -> Iterator[None]:
    """The quantizer logs each node, and would give a root logger that has no handler one of its own."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
