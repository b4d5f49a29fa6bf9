"""Turning an fp32 graph into an fp16 or bf16 one. A strongly typed network has no other way to choose a precision."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from trtconform import ops
from trtconform._util.plurals import plural
from trtconform.graph import editing, fp32_regions, walk, weights
from trtconform.graph.loading import ModelSource, load_graph
from trtconform.graph.saving import to_proto
from trtconform.graph.sensitive import Reason, sensitive_nodes, shape_arithmetic
from trtconform.graph.types import FLOAT, TYPE_ATTRIBUTES, element_types, is_standard, onnx_type
from trtconform.graph.weights import clamp as clamp
from trtconform.graph.widen import spell_out_float_value, upcast
from trtconform.model.precision import HALF_PRECISIONS, Precision

TYPE_IDS = {ir.DataType.FLOAT16: 1, ir.DataType.BFLOAT16: 7}
"""By convention a plugin's field ``type_id`` is the number of a TensorRT type. That of fp32 is 0."""
TYPED_AS = "trtconform.precision"
"""A key of a model's metadata."""


@dataclass(frozen=True)
class Retyped:
    """What `retype` returns: the graph, and the constants that lost values on the way."""

    graph: ir.Model
    target: ir.DataType = FLOAT
    narrowed: dict[str, ir.TensorProtocol] = field(default_factory=dict, repr=False)
    """By name, the fp32 constants that got the `target` type. They are read only when something asks for them."""
    kept: dict[str, list[str]] = field(default_factory=dict)
    """By reason, the labels of the nodes that stay in fp32 unasked."""

    @functools.cached_property
    def _losses(self) -> dict[str, weights.Loss]:
        return {name: weights.loss(constant, self.target) for name, constant in self.narrowed.items()}

    @property
    def clamped(self) -> dict[str, int]:
        """By constant, how many finite values lay beyond the type's range."""
        return {name: loss.clamped for name, loss in self._losses.items() if loss.clamped}

    @property
    def flushed(self) -> dict[str, int]:
        """By constant, how many values became zero."""
        return {name: loss.flushed for name, loss in self._losses.items() if loss.flushed}

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """The graph as ONNX's message."""
        return to_proto(self.graph)

    def notes(self) -> list[str]:
        """A line for each constant that lost values."""
        fates = {"clamped to the type's range": self.clamped, "flushed to zero": self.flushed}
        return [
            f"constant {name!r}: {plural(count, 'value')} {fate}"
            for fate, counts in fates.items()
            for name, count in counts.items()
        ]


def own_precision(model: ir.Model) -> Precision:
    """The precision of most of a model's weights or, if it has next to none, of its inputs.

    A model that was typed with many weights kept in fp32 says its precision in its metadata.
    """
    ports = {value.dtype for value in (*model.graph.inputs, *model.graph.outputs)}
    for precision in HALF_PRECISIONS:
        if model.metadata_props.get(TYPED_AS) == precision and onnx_type(precision.dtype) in ports:
            return precision
    counts: Counter[ir.DataType | None] = Counter()
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            counts[value.const_value.dtype] += value.const_value.size
    for value in walk.real_inputs(model.graph):
        counts[value.dtype] += 64
    return max((Precision.FP32, *HALF_PRECISIONS), key=lambda kind: counts[onnx_type(kind.dtype)])


def retype(model: ModelSource, precision: Precision | str, *, keep_fp32: Iterable[str] = ()) -> Retyped:
    """Give every fp32 weight, input, output and node the type of a precision, but for those that it would ruin.

    Args:
        model: An ONNX model or its path. It is left as it is. One that is in `precision` already keeps its fp32 parts.
        precision: ``"fp16"`` or ``"bf16"``. For ``"fp32"`` and ``"tf32"`` nothing changes.
        keep_fp32: Names of nodes, or shell wildcards. These compute in fp32, from unrounded constants.

    Returns:
        The retyped ``.model``, with the constants that were ``.clamped`` or ``.flushed`` to zero, and the nodes that
        were ``.kept`` in fp32 unasked.

    Example:
        >>> half = retype("model.onnx", "bf16", keep_fp32=["*norm*"])
        >>> onnx.save(half.model, "model-bf16.onnx")
    """
    return retyped(load_graph(model), Precision.parse(precision), keep_fp32)


def retyped(graph: ir.Model, precision: Precision, keep_fp32: Iterable[str], *, careful: bool = True) -> Retyped:
    """As `retype`. Unless `careful`, only arithmetic on shapes stays in fp32 unasked, as may be in another's engine."""
    target = onnx_type(precision.dtype)
    patterns = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
    marked = fp32_regions.marked_nodes(graph.graph, patterns)
    ports = fp32_regions.marked_ports(graph.graph, patterns)
    already = own_precision(graph) == precision
    if target == FLOAT or (already and not marked and not ports):
        return Retyped(graph)
    if already:
        types = element_types(graph)
        marked |= {walk.label(node) for node in graph.graph if all(types.get(v) == FLOAT for v in node.outputs)}
        graph = upcast(graph)
    result = Retyped(graph.clone(), target)
    result.graph.ir_version = max(result.graph.ir_version, 4)  # from which on weights need not be inputs
    _Pass(result, marked, ports, careful=careful and not already).rewrite(result.graph.graph, target)
    return result


@dataclass
class _Tensor:
    """One fp32 tensor of the original graph. It is made available in a type when a node first asks for that."""

    name: str
    graph: ir.Graph
    returned_as: ir.DataType | None
    constant: ir.TensorProtocol | None = None
    versions: dict[ir.DataType, ir.Value] = field(default_factory=dict)


class _Pass:
    def __init__(self, result: Retyped, marked: set[str], ports: set[str], *, careful: bool) -> None:
        model = result.graph
        types = element_types(model)
        self._result = result
        self._target = result.target
        self._floats = {value for value, dtype in types.items() if dtype == FLOAT}
        reasons = sensitive_nodes(model, types, result.target) if careful else {}
        self._kept = set(reasons) if careful else shape_arithmetic(model.graph)
        for node in walk.all_nodes(model.graph):
            if walk.label(node) in marked:
                self._kept.add(node)
            elif node in reasons and node.op_type != "Constant" and not self._floats.isdisjoint(node.outputs):
                result.kept.setdefault(reasons[node].value, []).append(walk.label(node))
        self._fp32_ports = {value for value in (*model.graph.inputs, *model.graph.outputs) if value.name in ports}
        for value in model.graph.inputs:
            if any(reasons.get(reader) == Reason.ANGLES for reader in value.consumers()):
                self._fp32_ports.add(value)
        self._names = editing.Names(model.graph)
        self._tensors: dict[ir.Value, _Tensor] = {}
        self._cursor: dict[ir.Graph, ir.Node | None] = {}
        """For each graph, the node before which a cast goes."""

    def rewrite(self, graph: ir.Graph, default: ir.DataType) -> None:
        def as_port(value: ir.Value) -> ir.DataType:
            return FLOAT if value in self._fp32_ports else default

        def track(value: ir.Value, constant: ir.TensorProtocol | None = None) -> _Tensor:
            returned_as = as_port(value) if value.is_graph_output() else None
            return self._tensors.setdefault(value, _Tensor(walk.name_of(value), graph, returned_as, constant))

        editing.drop_weight_inputs(graph)
        for value in self._floats.intersection(graph.initializers.values()):
            track(value, graph.initializers.pop(walk.name_of(value)).const_value)
        for value in self._floats.intersection(graph.inputs):
            track(value).versions[as_port(value)] = value
            editing.declare(value, as_port(value))
        declared = [value.shape for value in graph.outputs]
        for node in list(graph):
            spell_out_float_value(node)
            if node.op_type == "Constant" and node.outputs[0] in self._floats and "value" in node.attributes:
                track(node.outputs[0], node.attributes["value"].as_tensor())
                graph.remove(node)
                continue
            for value in self._floats.intersection(node.outputs):
                track(value)
            self._cursor[graph] = node
            self._rewrite_node(node, FLOAT if node in self._kept else default)
        self._cursor[graph] = None
        for index, value in enumerate(graph.outputs):
            if value in self._floats:
                graph.outputs[index] = version = self._version(value, as_port(value))
                version.type = value.type
                version.shape = declared[index]
                editing.declare(version, as_port(value))
        for value in self._floats.intersection(value for node in graph for value in node.outputs):
            if value not in graph.outputs:
                self._forget_declaration(value)

    def _forget_declaration(self, value: ir.Value) -> None:
        """Only an output whose type cannot be inferred keeps one: a plugin's, unless its first input shows it."""
        node = value.producer()
        assert node is not None
        element = next(iter(self._tensors[value].versions))
        follows = value.index() == 0 and node.meta.get("from_float")
        value.type = None if is_standard(node) or follows else ir.TensorType(element)
        value.shape = None

    def _rewrite_node(self, node: ir.Node, wanted: ir.DataType) -> None:
        fixed_inputs, fixed_outputs = fp32_regions.fp32_only(node, walk.opset(self._result.graph))
        for inner in walk.subgraphs(node):
            self.rewrite(inner, wanted)
        node.meta["from_float"] = not self._floats.isdisjoint(node.inputs[:1])
        if not is_standard(node) and wanted != FLOAT and walk.attributes(node).get("type_id") == 0:
            node.attributes["type_id"] = ir.AttrInt64("type_id", TYPE_IDS[wanted])
        for index, value in enumerate(node.inputs):
            if value in self._floats:
                node.replace_input_with(index, self._version(value, FLOAT if fixed_inputs[index] else wanted))
        if node in self._kept and node.meta["from_float"]:
            fp32_regions.separate_from_cast(node, self._names)
        for index, value in enumerate(node.outputs):
            if value in self._floats:
                element = FLOAT if fixed_outputs[index] else wanted
                if element != FLOAT:
                    self._set_output_type(node, element)
                value.name = self._name(self._tensors[value], element)
                self._tensors[value].versions[element] = value

    def _set_output_type(self, node: ir.Node, element: ir.DataType) -> None:
        for name in TYPE_ATTRIBUTES:
            given = node.attributes.get(name)
            if given.value == FLOAT if given else name == ops.of(node).type_attribute:
                node.attributes[name] = ir.AttrInt64(name, int(element))
        if node.op_type == "ConstantOfShape":
            fill = self._narrow(walk.name_of(node.outputs[0]), node.attributes["value"].as_tensor())
            node.attributes["value"] = ir.AttrTensor("value", fill)

    def _name(self, tensor: _Tensor, element: ir.DataType) -> str:
        """A tensor's own name goes to its first version, but an output's to the version that the graph returns."""
        own = element == tensor.returned_as if tensor.returned_as else not tensor.versions
        return tensor.name if own else self._names.fresh(f"{tensor.name}/{element.numpy().name}")

    def _version(self, value: ir.Value, element: ir.DataType) -> ir.Value:
        tensor = self._tensors[value]
        if element in tensor.versions:
            return tensor.versions[element]
        name = self._name(tensor, element)
        if tensor.constant is not None:
            values = tensor.constant if element == FLOAT else self._narrow(tensor.name, tensor.constant)
            version = editing.weight(name, values)
            tensor.graph.register_initializer(version)
        else:
            op = editing.NewNodes(lambda: name)
            version = op("Cast", *tensor.versions.values(), name=f"{name}/cast", to=int(element))
            if cursor := self._cursor[tensor.graph]:
                cursor.prepend(op)
            else:
                tensor.graph.extend(op)
        tensor.versions[element] = version
        return version

    def _narrow(self, name: str, constant: ir.TensorProtocol) -> ir.TensorProtocol:
        self._result.narrowed[name] = constant
        return weights.Converted(constant, self._target)
