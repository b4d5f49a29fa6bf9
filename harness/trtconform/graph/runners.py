"""One node in ONNX Runtime or in onnx.reference. Nodes that differ only in their names share a session."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from trtconform import ops
from trtconform._util import resources
from trtconform.graph.runtime import newest_opset, open_session
from trtconform.graph.types import onnx_type
from trtconform.ops.registry import RUNTIME_DOMAIN

_INNER_TYPE_ATTRIBUTES = ("stash_type", "softmax_precision")
_THREADS_FROM = 1 << 22
"""Values. For a node that reads fewer, starting threads takes longer than computing it."""

_Sizes = tuple[int | None, ...]
_Types = tuple[tuple[np.dtype, _Sizes | None] | None, ...]
"""For each input its type and its axes. A sequence has none."""


class Form(NamedTuple):
    """A node without its names."""

    node: bytes
    opsets: tuple[tuple[str, int], ...]
    needs_sizes: bool = False
    """Some of ONNX Runtime's own operators refuse a weight whose shape is not declared."""

    @classmethod
    def of(cls, node: ir.Node, opsets: Mapping[str, int], *, wide: bool) -> "Form":
        inputs = [f"input {index}" if value else "" for index, value in enumerate(node.inputs)]
        outputs = [f"output {index}" if value.name else "" for index, value in enumerate(node.outputs)]
        message = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
        message.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
        for attribute in message.attribute:
            if wide and attribute.name in _INNER_TYPE_ATTRIBUTES:
                attribute.i = TensorProto.DOUBLE
        versions = {"" if domain == "ai.onnx" else domain: version for domain, version in opsets.items()}
        if wide and (node.domain, node.op_type) == ("", "GridSample") and versions[""] < 20:
            versions[""] = 20  # the first for which ONNX Runtime has float64; it renames bilinear and bicubic
            for mode in (attribute for attribute in message.attribute if attribute.name == "mode"):
                mode.s = mode.s.removeprefix(b"bi")
        return cls(message.SerializeToString(), tuple(versions.items()), node.domain == RUNTIME_DOMAIN)


def in_runtime(form: Form, inputs: Sequence[Any]) -> Sequence[Any]:
    """A large node gets a session of its own, whose threads end with it."""
    if sum(getattr(array, "size", 0) for array in inputs) >= _THREADS_FROM and resources.threads() > 1:
        session = _session(form, _types(form, inputs), resources.threads())
    else:
        session = _shared_session(form, _types(form, inputs))
    if isinstance(session, str):
        raise NotImplementedError(session)
    return session.run(None, _feeds(inputs))


def in_reference(form: Form, inputs: Sequence[Any]) -> Sequence[Any]:
    """onnx.reference is slow, and has nearly every operator in float64."""
    return list(_evaluator(form, _types(form, inputs)).run(None, _feeds(inputs)))


def in_float32(form: Form, inputs: Sequence[Any]) -> Sequence[Any]:
    """The last resort. Its results are float32, by which the oracle knows to say so."""
    wide = [getattr(value, "dtype", None) == np.float64 for value in inputs]
    return in_runtime(
        form, [value.astype(np.float32) if is_wide else value for value, is_wide in zip(inputs, wide, strict=True)]
    )


RUNNERS: dict[str, Callable[[Form, Sequence[Any]], Sequence[Any]]] = {
    "onnxruntime": in_runtime,
    "onnx.reference": in_reference,
    "onnxruntime in float32": in_float32,
}
"""In the order in which to try them."""


def _feeds(inputs: Sequence[Any]) -> dict[str, Any]:
    """A weight inside an ONNX file may start at any byte."""
    feeds = {f"input {index}": value for index, value in enumerate(inputs) if value is not None}
    for name, value in feeds.items():
        if isinstance(value, np.ndarray) and not value.flags.aligned:
            feeds[name] = value.copy()
    return feeds


def _types(form: Form, inputs: Sequence[Any]) -> _Types:
    def type_of(value: Any) -> tuple[np.dtype, _Sizes | None]:
        if isinstance(value, list):
            return value[0].dtype if value else np.dtype(np.float64), None
        return value.dtype, value.shape if form.needs_sizes else (None,) * value.ndim

    return tuple(None if value is None else type_of(value) for value in inputs)


def _model(form: Form, types: _Types, opsets: Mapping[str, int]) -> onnx.ModelProto:
    node = onnx.NodeProto.FromString(form.node)
    inputs = []
    for name, (dtype, sizes) in ((name, found) for name, found in zip(node.input, types, strict=True) if found):
        declared = helper.make_tensor_type_proto(onnx_type(dtype), sizes)
        inputs.append(
            helper.make_value_info(name, helper.make_sequence_type_proto(declared) if sizes is None else declared)
        )
    if node.op_type == "Resize" and inputs[0].type.tensor_type.elem_type == TensorProto.FLOAT:
        inputs[0].type.tensor_type.ClearField("shape")  # or inference refuses sizes that are no constant
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return helper.make_model(helper.make_graph([node], "node", inputs, outputs), opset_imports=imports)


def _session(form: Form, types: _Types, threads: int = 1) -> Any:
    """The session, or why there is none."""
    node = onnx.NodeProto.FromString(form.node)
    operator = node.op_type
    opsets = dict(form.opsets)
    opset = opsets.get("", newest_opset())
    if ops.named(operator, node.domain).inexact_in_runtime and types[0] and types[0][0] == np.float64:
        return "not exact in float64"
    try:
        if opset > newest_opset() and onnx.defs.get_schema(operator, opset).since_version > newest_opset():
            return f"opset {opset} is too new"
        return open_session(
            _model(form, types, opsets | {"": min(opset, newest_opset())}), threads=threads, arena=False
        )
    except Exception as error:  # ONNX Runtime's errors share no base class
        return str(error)


_shared_session = functools.lru_cache(maxsize=512)(_session)


@functools.lru_cache(maxsize=64)
def _evaluator(form: Form, types: _Types) -> ReferenceEvaluator:
    evaluator = ReferenceEvaluator(_model(form, types, dict(form.opsets)))
    for operator in evaluator.rt_nodes_:  # arithmetic on an attribute held as a NumPy float32 is done in float32
        vars(operator).update(
            {name: float(value) for name, value in vars(operator).items() if isinstance(value, np.float32)}
        )
    return evaluator
