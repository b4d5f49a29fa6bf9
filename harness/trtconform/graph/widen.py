"""Computing a graph in a wider type than it declares: the basis of the cpu backend and of the oracle."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.graph import editing, walk
from trtconform.graph.editing import Names, NewNodes
from trtconform.graph.types import FLOAT, HALF_TYPES, TYPE_ATTRIBUTES, Types, element_types, is_standard
from trtconform.graph.weights import Converted
from trtconform.ops.registry import RUNTIME_DOMAIN

ROUNDING_ATTRIBUTE = "trtconform/rounding"
"""On an emulated node that ONNX does not define: the half type that it computes in."""

LABEL = "trtconform/label"
"""In an emulated node's ``meta``: its label in the model. Rounding renames the result that labels a nameless node."""

Visitor = Callable[[ir.Model, ir.Node, Types, Names], None]


def widen(model: ir.Model, narrow: Collection[ir.DataType], wide: ir.DataType) -> None:
    """Replace the `narrow` types by `wide`, in place. Weights are converted when they are read."""

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype not in narrow:
            return tensor
        return Converted(tensor, wide)

    for graph in walk.all_graphs(model.graph):
        for value in walk.defined(graph).values():
            if value.dtype in narrow:
                editing.declare(value, wide)
            if value.const_value is not None:
                value.const_value = widened(value.const_value)
        for node in graph:
            spell_out_float_value(node)
            for name, attribute in list(node.attributes.items()):
                if name in TYPE_ATTRIBUTES and attribute.value in narrow:
                    node.attributes[name] = ir.AttrInt64(name, int(wide))
                elif attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, widened(attribute.as_tensor()))


def upcast(model: ir.Model) -> ir.Model:
    """A model in a half type as an fp32 one."""
    copy = model.clone()
    widen(copy, HALF_TYPES, FLOAT)
    return copy


def spell_out_float_value(node: ir.Node) -> None:
    """Write as a tensor a constant that is fp32 without saying so."""
    if node.op_type == "Constant" and not node.attributes.keys().isdisjoint(("value_float", "value_floats")):
        value = np.array(node.attributes.popitem()[1].value, np.float32)
    elif node.op_type == "ConstantOfShape" and not node.attributes:
        value = np.zeros(1, np.float32)
    else:
        return
    node.attributes["value"] = ir.AttrTensor("value", ir.tensor(value))


def emulate(model: ir.Model, *, tf32: bool = False, visit: Visitor | None = None) -> ir.Model:
    """A float32 graph in which each node's result is rounded to the type that `model` declares for it.

    With `tf32`, the fp32 operands of matrix products and convolutions are rounded to 11 significant bits.
    `visit` may add nodes around each node, which are not rounded.
    """
    emulation = model.clone()
    types = element_types(emulation)
    names = Names(emulation.graph)
    widen(emulation, HALF_TYPES, FLOAT)
    for node in list(walk.all_nodes(emulation.graph)):
        info = ops.of(node)
        node.meta[LABEL] = walk.label(node)
        if not (info.rearranges or info.control_flow or info.containers or node.op_type == "Constant"):
            _round_results(node, types, names)
        _narrow_positions(node, types, names)
        if visit:
            visit(emulation, node, types, names)
        if tf32 and info.product:
            _round_operands(node, types, names)
        if node.op_type in ("Sigmoid", "Swish") and not node.domain:
            _spell_out_sigmoid(node, types, names)
    return emulation


def emulation_inputs(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A graph's inputs as its emulation takes them, with float32 for the half types."""
    halves = [dtype.numpy() for dtype in HALF_TYPES]
    feeds = dict(inputs)
    for name, array in inputs.items():
        if array.dtype in halves:
            feeds[name] = tensors.convert(array, np.dtype(np.float32))
    return feeds


def _spell_out_sigmoid(node: ir.Node, types: Types, names: Names) -> None:
    """As ONNX defines it. ONNX Runtime's kernel is 0.4% off at -12, and gives 0 from -18 on."""
    x = walk.reads(node)[0]
    if types.get(x) not in (FLOAT, *HALF_TYPES):
        return
    op = NewNodes(lambda: names.fresh("sigmoid"))
    one = op.constant(1.0)
    power = op("Exp", op("Mul", x, op.constant(-walk.attributes(node).get("alpha", 1.0))))
    numerator = x if node.op_type == "Swish" else one
    denominator = op("Add", power, one)
    node.prepend(op)
    node.op_type = "Div"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(0, numerator)
    node.replace_input_with(1, denominator)


def _narrow_positions(node: ir.Node, types: Types, names: Names) -> None:
    """torch exports some sampling grids in float64. TensorRT reads them as fp32, and ONNX Runtime refuses them."""
    for index, value in enumerate(node.inputs):
        is_wider = value and types.get(value) == ir.DataType.DOUBLE != types.get(walk.reads(node)[0])
        if value and is_wider and index in ops.of(node).positions:
            op = NewNodes(lambda: names.fresh("positions"))
            node.replace_input_with(index, op("Cast", value, to=int(FLOAT)))
            node.prepend(op)


def _round_results(node: ir.Node, types: Types, names: Names) -> None:
    halves = [types[value] for value in (*node.outputs, *node.inputs) if value in types and types[value] in HALF_TYPES]
    if halves and not is_standard(node) and not node.domain.startswith(RUNTIME_DOMAIN):
        node.attributes[ROUNDING_ATTRIBUTE] = ir.AttrInt64(ROUNDING_ATTRIBUTE, int(halves[0]))
    for exact in node.outputs:
        if types.get(exact) not in HALF_TYPES:
            continue
        name = walk.name_of(exact)
        exact.name = names.fresh(f"{name}/exact")
        op = NewNodes(lambda name=name: names.fresh(f"{name}/rounded"))  # type: ignore[misc]
        rounded = op("Cast", op("Cast", exact, to=int(types[exact])), output=name, to=int(FLOAT))
        rounded.type = exact.type
        rounded.shape = exact.shape
        types[rounded] = types[exact]
        exact.replace_all_uses_with(rounded, replace_graph_outputs=True)
        op[0].replace_input_with(0, exact)
        editing.declare(exact, FLOAT)
        node.append(op)


def _round_operands(node: ir.Node, types: Types, names: Names) -> None:
    """Veltkamp's split: with c = x * (2**13 + 1), c - (c - x) is x rounded to 24 - 13 bits."""
    op = NewNodes(lambda: names.fresh("tf32"))
    for index, x in enumerate(node.inputs[:2]):
        if x is not None and types.get(x) == FLOAT:
            scaled = op("Mul", x, op.constant(2**13 + 1))
            node.replace_input_with(index, op("Sub", scaled, op("Sub", scaled, x)))
    node.prepend(op)
