"""Turning an fp32 graph into an fp16 or bf16 one. A strongly typed network has no other way to choose a precision."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trtconform.graph import fp32_regions, walk, weights
from trtconform.graph.types import TYPE_ATTRIBUTES, Types, is_standard, leaf, numpy_type, onnx_type
from trtconform.graph.widen import upcast
from trtconform.precision import Precision

FLOAT = TensorProto.FLOAT
_DEFAULT_TO_FLOAT = dict.fromkeys(("RandomNormal", "RandomUniform"), "dtype") | dict.fromkeys(
    ("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), "output_datatype"
)
"""The operators whose result is fp32 unless this attribute says otherwise."""
TYPE_IDS: dict[int, int] = {TensorProto.FLOAT16: 1, TensorProto.BFLOAT16: 7}
"""By convention a plugin's field ``type_id`` is the number of a TensorRT type. That of fp32 is 0."""


@dataclass(frozen=True)
class Retyped:
    model: onnx.ModelProto
    clamped: dict[str, int] = field(default_factory=dict)
    """By constant, how many finite values lay beyond the type's range."""
    flushed: dict[str, int] = field(default_factory=dict)
    """By constant, how many values became zero."""

    def notes(self) -> list[str]:
        return [
            f"constant {name!r}: {count} value{'s' * (count != 1)} {what}"
            for what, counts in (("clamped to the type's range", self.clamped), ("flushed to zero", self.flushed))
            for name, count in counts.items()
        ]


def own_precision(model: onnx.ModelProto) -> Precision:
    """That of most of its weights or, if it has next to none, of its inputs."""
    counts: Counter[int] = Counter()
    for tensor in model.graph.initializer:
        counts[tensor.data_type] += math.prod(tensor.dims)
    for value in walk.real_inputs(model.graph):
        counts[leaf(value.type).elem_type] += 64
    return max((Precision.FP32, Precision.FP16, Precision.BF16), key=lambda each: counts[onnx_type(each.dtype)])


def retype(model: onnx.ModelProto, precision: Precision | str, *, keep_fp32: Iterable[str] = ()) -> Retyped:
    """Give every fp32 weight, input, output and node the type of `precision`. `model` is left as it is.

    The nodes named in `keep_fp32` compute in fp32, from unrounded constants, with casts around them. A model that
    is in `precision` already keeps the fp32 parts that it has.
    """
    precision = Precision.parse(precision)
    target = onnx_type(precision.dtype)
    marked = fp32_regions.marked_nodes(model.graph, [keep_fp32] if isinstance(keep_fp32, str) else keep_fp32)
    if target == FLOAT or (own_precision(model) == precision and not marked):
        return Retyped(model)
    if own_precision(model) == precision:
        types = Types.infer(model).of
        wide = (node for node in model.graph.node if all(types.get(name) == FLOAT for name in node.output))
        model, marked = upcast(model), marked | set(map(walk.label, wide))
    result = Retyped(walk.copy_of(model))
    job = _Job(result, target, marked, fp32_regions.shape_arithmetic(model.graph), walk.Names(model.graph))
    _Scope(job, result.model.graph, Types.infer(model), None, target).rewrite()
    return result


@dataclass(frozen=True)
class _Job:
    result: Retyped
    target: int
    marked: set[str]
    shape_arithmetic: set[str]
    names: walk.Names

    def narrow(self, name: str, values: np.ndarray) -> np.ndarray:
        dtype = numpy_type(self.target)
        if (within := weights.clamped(values, dtype)) is not values:
            self.result.clamped[name] = int(np.count_nonzero(np.abs(within) < np.abs(values)))
            values = within
        narrowed = values.astype(dtype)
        if flushed := np.count_nonzero(values) - np.count_nonzero(narrowed.view(np.uint16) & 0x7FFF):
            self.result.flushed[name] = int(flushed)
        return narrowed

    def constant(self, name: str, tensor: TensorProto, element: int, new_name: str) -> TensorProto:
        values = weights.to_array(tensor)
        values = values if element == FLOAT else self.narrow(name, values)
        if weights.in_file(tensor):
            return weights.converted(tensor, element, new_name)
        return numpy_helper.from_array(values, new_name)


class _Scope:
    """One graph being rewritten. Each fp32 tensor is made available in a type when a node first asks for it."""

    def __init__(self, job: _Job, graph: onnx.GraphProto, types: Types, outer: "_Scope | None", default: int) -> None:
        self.job, self.graph, self.types, self.outer, self.default = job, graph, types, outer, default
        self.nodes: list[onnx.NodeProto] = []
        self.weights = [tensor for tensor in graph.initializer if tensor.data_type != FLOAT]
        self.constants = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == FLOAT}
        self.foreign: list[onnx.ValueInfoProto] = []
        self.versions: dict[str, dict[int, str]] = {}
        self.results = {value.name for value in graph.output}

    def rewrite(self) -> None:
        inputs = walk.real_inputs(self.graph)
        for value in inputs:
            if self._is_float(value.name):
                self._declare(value)
                self.versions[value.name] = {self.default: value.name}
        for node, inner in zip(self.graph.node, self.types.inner, strict=True):
            self._rewrite_node(node, inner)
        for value in self.graph.output:
            if self._is_float(value.name):
                self._declare(value)
                value.name = self._version(value.name, self.default)
        kept = [value for value in self.graph.value_info if leaf(value.type).elem_type != FLOAT]
        walk.replace(self.graph.value_info, [*kept, *self.foreign])
        walk.replace(self.graph.input, inputs)
        walk.replace(self.graph.initializer, self.weights)
        walk.replace(self.graph.node, self.nodes)
        self.job.result.model.ir_version = max(self.job.result.model.ir_version, 4)  # weights need not be inputs

    def _is_float(self, name: str) -> bool:
        return self.types.of.get(name) == FLOAT

    def _declare(self, value: onnx.ValueInfoProto) -> None:
        if leaf(value.type).elem_type:
            leaf(value.type).elem_type = self.default

    def _rewrite_node(self, node: onnx.NodeProto, inner: list[Types]) -> None:
        if node.op_type == "Constant" and (tensor := _float_constant(node)) is not None:
            self.constants[node.output[0]] = tensor
            return
        kept = walk.label(node) in self.job.marked or not self.job.shape_arithmetic.isdisjoint(node.output)
        wanted = FLOAT if kept else self.default
        fixed_inputs, fixed_outputs = fp32_regions.fp32_only(node, walk.opset(self.job.result.model))
        for graph, types in zip(walk.subgraphs(node), inner, strict=True):
            _Scope(self.job, graph, types, self, wanted).rewrite()
        from_float = any(map(self._is_float, node.input[:1]))  # then the first output's type needs no declaration
        for attribute in () if is_standard(node) or wanted == FLOAT else node.attribute:
            if attribute.name == "type_id" and attribute.type == attribute.INT and attribute.i == 0:
                attribute.i = TYPE_IDS[wanted]
        for index, name in enumerate(node.input):
            if self._is_float(name):
                node.input[index] = self._version(name, FLOAT if fixed_inputs[index] else wanted)
        for index, name in enumerate(node.output):
            if self._is_float(name):
                element = FLOAT if fixed_outputs[index] else wanted
                if element != FLOAT:
                    self._set_output_type(node, element)
                node.output[index] = self._name(name, element)
                self.versions[name] = {element: node.output[index]}
                if not is_standard(node) and (index or not from_float) and name not in self.results:
                    self.foreign.append(helper.make_tensor_value_info(node.output[index], element, None))
        self.nodes.append(node)

    def _set_output_type(self, node: onnx.NodeProto, element: int) -> None:
        given = {attribute.name: attribute for attribute in node.attribute}
        for name in TYPE_ATTRIBUTES:
            if name in given and given[name].i == FLOAT:
                given[name].i = element
        if node.op_type in _DEFAULT_TO_FLOAT and _DEFAULT_TO_FLOAT[node.op_type] not in given:
            node.attribute.append(helper.make_attribute(_DEFAULT_TO_FLOAT[node.op_type], element))
        if node.op_type == "ConstantOfShape":
            value = numpy_helper.to_array(given["value"].t) if given else np.zeros(1, np.float32)
            narrowed = numpy_helper.from_array(self.job.narrow(node.output[0], value))
            walk.replace(node.attribute, [helper.make_attribute("value", narrowed)])

    def _name(self, name: str, element: int) -> str:
        """A tensor's own name goes to its first version, but an output's to the version that the graph returns."""
        own = element == self.default if name in self.results else not self.versions.get(name)
        return name if own else self.job.names.fresh(f"{name}/{numpy_type(element).name}")

    def _version(self, name: str, element: int) -> str:
        if name not in self.versions and name not in self.constants:
            return self.outer._version(name, element) if self.outer else name
        versions = self.versions.setdefault(name, {})
        if element not in versions:
            new = self._name(name, element)
            if name in self.constants:
                self.weights.append(self.job.constant(name, self.constants[name], element, new))
            else:
                self.nodes.append(helper.make_node("Cast", [*versions.values()], [new], f"{new}/cast", to=element))
            versions[element] = new
        return versions[element]


def _float_constant(node: onnx.NodeProto) -> onnx.TensorProto | None:
    attribute = node.attribute[0]
    if attribute.name in ("value_float", "value_floats"):
        return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), np.float32))
    return attribute.t if attribute.name == "value" and attribute.t.data_type == FLOAT else None
