"""Opening a graph in ONNX Runtime."""

import functools

import onnx
import onnx_ir as ir
import onnxruntime
from onnx import version_converter

from trtconform.errors import BuildError
from trtconform.graph import saving, walk
from trtconform.graph.builder import GraphBuilder
from trtconform.graph.types import FOREIGN

IR_VERSION = 10
"""The newest that every supported ONNX Runtime takes."""
_BF16_CAST_OPSET = 13


def open_session(
    model: ir.Model | onnx.ModelProto, *, threads: int = 1, arena: bool = True
) -> onnxruntime.InferenceSession:
    """A session that computes the nodes as they are written. It may lower the IR version of `model`.

    With an `arena` it keeps the memory of its largest run.
    """
    model.ir_version = min(max(model.ir_version, 4), IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = arena
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    start = functools.partial(onnxruntime.InferenceSession, sess_options=options, providers=["CPUExecutionProvider"])
    if isinstance(model, onnx.ModelProto):
        return start(model.SerializeToString())
    with saving.serialized(model) as source:
        return start(source)


@functools.cache
def newest_opset() -> int:
    """The newest that ONNX Runtime takes. onnx is often released with a later one."""
    for opset in range(onnx.defs.onnx_opset_version(), _BF16_CAST_OPSET, -1):
        op = GraphBuilder("probe", opset)
        op("Relu", op.input("x", [1]), name="y")
        try:
            open_session(op.model({"y": [1]}))
        except Exception:  # ONNX Runtime's errors share no base class
            continue
        return opset
    return _BF16_CAST_OPSET


def in_supported_opset(model: ir.Model) -> ir.Model:
    """`model`, converted if its opset is too old for a bf16 Cast or too new for ONNX Runtime."""
    return in_opset(model, min(max(walk.opset(model), _BF16_CAST_OPSET), newest_opset()))


def in_opset(model: ir.Model, wanted: int) -> ir.Model:
    """`model`, or a copy in another opset."""
    given = walk.opset(model)
    if wanted == given:
        return model
    older, newer = sorted((given, wanted))
    operators = {node.op_type for node in walk.all_nodes(model.graph) if onnx.defs.has(node.op_type, older)}
    if all(onnx.defs.get_schema(operator, newer).since_version <= older for operator in operators):
        relabelled = model.clone()
        relabelled.opset_imports.pop("ai.onnx", None)
        relabelled.opset_imports[""] = wanted
        return relabelled
    try:
        return saving.with_weights(_converted(saving.skeleton(model), wanted), model)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise BuildError(f"cannot convert the graph from opset {given} to {wanted} ({error}). Export it so.") from None


def _converted(message: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The converter refuses collectives and plugins in ONNX's own domain, so meanwhile they are in another."""

    def nodes() -> list[onnx.NodeProto]:
        return [node for graph in saving.proto_graphs(message.graph) for node in graph.node]

    message.opset_import.add(domain=FOREIGN, version=1)
    for node in nodes():
        if not node.domain and not onnx.defs.has(node.op_type):
            node.domain = FOREIGN
    message = version_converter.convert_version(message, opset)
    for node in nodes():
        if node.domain == FOREIGN:
            node.domain = ""
    message.opset_import.remove(next(entry for entry in message.opset_import if entry.domain == FOREIGN))
    return message
