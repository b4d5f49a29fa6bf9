"""The quantization operators that ModelOpt writes for TensorRT, and that ONNX does not define."""

import numpy as np
import onnx_ir as ir

from trtconform.errors import BuildError, InputError
from trtconform.graph import editing, qdq, walk
from trtconform.graph.types import numpy_type

_STORED = {"TRT_FP8": ir.DataType.FLOAT8E4M3FN, "TRT_INT4": ir.DataType.INT4}
_STANDARD = ("QuantizeLinear", "DequantizeLinear")
_RENAMED = {prefix + operator: (operator, dtype) for prefix, dtype in _STORED.items() for operator in _STANDARD}
_BLOCK_FORMATS = {"TRT_FP4": "NVFP4", "TRT_MXFP8": "MXFP8"}
_UNFINISHED = "TRT_FP4QDQ"


def is_quantization(node: ir.Node) -> bool:
    """Whether it is one of these operators. TensorRT's parser knows them, so they are no plugins."""
    in_own_domain = node.domain == "trt" and node.op_type in _STANDARD
    return in_own_domain or node.op_type in _RENAMED or node.op_type.startswith(tuple(_BLOCK_FORMATS))


def blackwell_format(model: ir.Model) -> str | None:
    """``NVFP4`` or ``MXFP8``, if the graph has a format that no earlier GPU computes."""
    for node in walk.all_nodes(model.graph):
        for prefix, name in _BLOCK_FORMATS.items():
            if node.op_type.startswith(prefix):
                return name
        in_blocks = node.op_type == "DequantizeLinear" and walk.attributes(node).get("block_size")
        if in_blocks and (stored := node.inputs[0]) and stored.dtype == ir.DataType.FLOAT4E2M1:
            return "NVFP4"
    return None


def standardized(model: ir.Model, subject: str) -> ir.Model:
    """The model with ONNX's Q/DQ nodes for ModelOpt's fp8 and int4 ones, of which TensorRT makes the same layers."""
    nodes = [node for node in walk.all_nodes(model.graph) if is_quantization(node)]
    if any(node.op_type == _UNFINISHED for node in nodes):
        raise InputError(
            f"{subject} has {_UNFINISHED} nodes, which TensorRT does not take. Finish the export with ModelOpt's "
            "NVFP4QuantExporter."
        )
    if not (nodes or "trt" in model.opset_imports) or blackwell_format(model):
        return model
    for node in walk.all_nodes(model.graph):
        if node.op_type.endswith("QuantizeLinear") and not node.outputs[0].is_graph_output():
            node.outputs[0].type = None  # ModelOpt declares fp8 as uint8, even after it has renamed the operator
    if not nodes:
        return model
    from trtconform.graph import runtime  # loading any other model needs no ONNX Runtime

    try:
        model = runtime.in_opset(model, max(walk.opset(model), qdq.OPSET))
    except BuildError as error:
        raise InputError(f"{subject} has ModelOpt's operators, which need a newer opset: {error}") from None
    model.ir_version = max(model.ir_version, runtime.IR_VERSION)
    names = editing.Names(model.graph)
    for node in filter(is_quantization, walk.all_nodes(model.graph)):
        node.domain = ""
        node.op_type, dtype = _RENAMED.get(node.op_type, (node.op_type, None))
        if dtype is not None and node.op_type == "QuantizeLinear":
            _set_stored_type(node, dtype, names)
        elif dtype is not None:
            node.resize_inputs(2)
    return model


def _set_stored_type(quantize: ir.Node, dtype: ir.DataType, names: editing.Names) -> None:
    """A single scale gets a zero point, from which every TensorRT reads the type."""
    editing.declare(quantize.outputs[0], dtype)
    quantize.resize_inputs(2)
    scale = ir.convenience.get_const_tensor(walk.reads(quantize)[-1])
    if scale is None or scale.size > 1:
        quantize.attributes["output_dtype"] = ir.AttrInt64("output_dtype", int(dtype))
        return
    zeros = ir.Tensor(np.zeros(scale.shape.numpy(), numpy_type(dtype)), dtype)
    zero = editing.weight(names.fresh(f"{quantize.outputs[0].name}/zero"), zeros)
    assert quantize.graph is not None
    quantize.graph.register_initializer(zero)
    quantize.resize_inputs(3)
    quantize.replace_input_with(2, zero)
