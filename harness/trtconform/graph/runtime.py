"""Opening a graph in ONNX Runtime."""

import functools
import os
from contextlib import nullcontext

import onnx
import onnxruntime
from onnx import helper, version_converter

from trtconform.errors import BuildError
from trtconform.graph import walk, weights

_IR_VERSION = 10
_BF16_CAST_OPSET = 13


def open_session(model: onnx.ModelProto, *, threads: int = 0) -> onnxruntime.InferenceSession:
    """A session that computes the nodes as they are written. It may lower the IR version of `model`."""
    model.ir_version = min(max(model.ir_version, 4), _IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads or len(os.sched_getaffinity(0))
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with weights.saved(model) if weights.any_in_file(model) else nullcontext(model.SerializeToString()) as source:
        return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


@functools.cache
def newest_opset() -> int:
    """onnx is often released with an opset that ONNX Runtime does not take yet."""
    value, result = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [value], [result])
    for opset in range(onnx.defs.onnx_opset_version(), _BF16_CAST_OPSET, -1):
        try:
            open_session(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), threads=1)
        except Exception:  # ONNX Runtime's errors share no base class
            continue
        return opset
    return _BF16_CAST_OPSET


def in_supported_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model`, converted if its opset is too old for a bf16 Cast or too new for ONNX Runtime."""
    given = walk.opset(model)
    wanted = min(max(given, _BF16_CAST_OPSET), newest_opset())
    if wanted == given:
        return model
    unchanged = all(
        onnx.defs.get_schema(node.op_type, given).since_version <= min(given, wanted)
        and onnx.defs.get_schema(node.op_type, wanted).since_version <= min(given, wanted)
        for node in walk.all_nodes(model.graph)
        if onnx.defs.has(node.op_type, min(given, wanted))
    )
    if unchanged:
        relabelled = walk.copy_of(model)
        for entry in relabelled.opset_import:
            if entry.domain in ("", "ai.onnx"):
                entry.version = wanted
        return relabelled
    try:
        return version_converter.convert_version(model, wanted)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise BuildError(f"cannot convert the graph from opset {given} to {wanted} ({error}). Export it so.") from None
