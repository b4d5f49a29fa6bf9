"""Building a graph as engines with its plugins between them, for a TensorRT that cannot build plugins."""

import dataclasses
from collections.abc import Callable, Sequence

import onnx_ir as ir

from trtconform.backends.base import BuildOptions, Plan
from trtconform.backends.tensorrt.parsing import source_of
from trtconform.backends.tensorrt.partitioned_plan import EnginePartition, PartitionedPlan, PluginPartition
from trtconform.backends.tensorrt.plugins import registry
from trtconform.backends.tensorrt.plugins.creator import Creator
from trtconform.backends.tensorrt.plugins.instance import PluginTensorDesc
from trtconform.backends.tensorrt.plugins.services import UpperBound
from trtconform.backends.tensorrt.recipes import recipe_for
from trtconform.backends.tensorrt.types import DTYPES, type_name
from trtconform.errors import BuildError
from trtconform.graph import editing, walk
from trtconform.graph.partition import Partitions, partition
from trtconform.graph.signature import Profile, Shape, Signature
from trtconform.graph.types import numpy_type, onnx_type
from trtconform.parallel.collectives import collectives
from trtconform.plugins.plugin import BETWEEN_ENGINES, field_values
from trtconform.target import compat
from trtconform.target.building import Draft


def build_partitioned(
    model: ir.Model, options: BuildOptions, compile: Callable[[ir.Model, BuildOptions], Plan]
) -> Plan:
    """A `PartitionedPlan`, whose engines `compile` builds."""
    nodes = registry.plugin_nodes(model)
    parts = partition(model, lambda node: node in nodes)
    known = _Tensors(Signature.of(model), parts, options.profiles or [{}])
    steps: list[EnginePartition | PluginPartition] = []
    origins = set()
    for index, stage in enumerate(parts.stages):
        if isinstance(stage, ir.Node):
            steps.append(_plugin_partition(stage, known))
            continue
        profiles = _declare_shapes(stage, known, options)
        plan = compile(stage, dataclasses.replace(options, profiles=profiles, name=f"{options.name}-piece{index}"))
        steps.append(EnginePartition(plan.data, any(each.ranks > 1 for each in collectives(stage))))
        origins.add(plan.origin)
    origin = origins.pop() if len(origins) == 1 else "built"
    how = dict.fromkeys((node.op_type for node in nodes), BETWEEN_ENGINES)
    return Plan(PartitionedPlan(steps, parts.weights).pack(), origin, how)


class _Tensors:
    """The types of the tensors between the partitions, and their shapes at each profile's min, opt and max."""

    def __init__(self, signature: Signature, parts: Partitions, profiles: Sequence[Profile]) -> None:
        self.profiles = len(profiles)
        self.corners = 3 * len(profiles)
        self.types = {name: type_name(port.dtype) for name, port in signature.inputs.items()}
        self.types |= {name: type_name(array.dtype) for name, array in parts.weights.items()}
        self.declared = {value.name: dtype for value, dtype in parts.types.items()}
        self.shapes: dict[str, list[Shape]] = {
            name: [array.shape] * self.corners for name, array in parts.weights.items()
        }
        for name, port in signature.inputs.items():
            static = (tuple(size or 0 for size in port.shape or ()),) * 3
            spans = (dataclasses.astuple(profile[name]) if name in profile else static for profile in profiles)
            self.shapes[name] = [shape for span in spans for shape in span]

    def slot(self, name: str, profile: int) -> PluginTensorDesc:
        low, usual, high = self.shapes[name][3 * profile : 3 * profile + 3]
        everywhere = PluginTensorDesc.over(self.types[name], self.shapes[name], usual)
        return dataclasses.replace(
            PluginTensorDesc.over(self.types[name], [low, usual, high], usual), fixed=everywhere.fixed
        )


def _declare_shapes(subgraph: ir.Model, known: _Tensors, options: BuildOptions) -> list[Profile]:
    """Have TensorRT's parser work out the outputs at each corner. Returns the subgraph's profiles."""

    def declare(values: Sequence[ir.Value], shape_of: Callable[[str], Sequence[int | None] | None]) -> None:
        for value in values:
            shape = shape_of(walk.name_of(value))
            editing.declare(value, onnx_type(DTYPES[known.types[walk.name_of(value)]]))
            value.shape = None if shape is None else ir.Shape(shape)

    def dynamic(name: str) -> list[int | None]:
        slot = known.slot(name, 0)
        return [size if fixed else None for size, fixed in zip(slot.span.opt, slot.fixed, strict=True)]

    graph = subgraph.graph
    outputs = [walk.name_of(value) for value in graph.outputs]
    for name in outputs:
        known.types[name] = type_name(numpy_type(known.declared[name]))
    declare(graph.outputs, lambda name: None)
    for corner in range(known.corners):
        declare(
            graph.inputs, {name: shapes[corner] for name, shapes in known.shapes.items() if corner < len(shapes)}.get
        )
        draft = Draft(recipe_for(subgraph, options))
        with source_of(subgraph, options.precision) as source:
            draft.require_filled(source)
        for index, name in enumerate(outputs):
            shape = tuple(draft.network.get_output(index).shape)
            if -1 in shape:
                raise BuildError(
                    f"the shape of {name!r} depends on data, so the graph cannot be cut at its plugins, as "
                    f"{compat.RELEASE} needs. Use a TensorRT that builds plugins."
                )
            known.shapes[name] = [*known.shapes.get(name, [])[:corner], shape]
    declare(graph.inputs, dynamic)
    varying = [name for name in map(walk.name_of, graph.inputs) if None in dynamic(name)]
    return [{name: known.slot(name, index).span for name in varying} for index in range(known.profiles) if varying]


def _plugin_partition(node: ir.Node, known: _Tensors) -> PluginPartition:
    """Take the plugin through the steps that TensorRT's builder would."""
    layer = walk.label(node)
    values = field_values(node)
    if "tensorrt_plugin_shape_input_indices" in values:
        raise BuildError(f"plugin {layer!r} has shape inputs, so it can run only in a TensorRT that builds plugins.")
    creator = Creator(registry.require(registry.identity_of(node)))
    names = [walk.name_of(value) for value in node.inputs if value]
    outputs = [walk.name_of(value) for value in node.outputs]
    given = creator.fields_from(values)
    plugin = creator.create(layer, given, "BUILD")
    first = [known.slot(name, 0) for name in names]
    types = plugin.output_types(first)
    if len(types) != len(outputs):
        raise BuildError(f"plugin {layer!r} has {len(types)} outputs, and its node {len(outputs)}. Correct one.")
    corners = [plugin.output_shapes(first, [known.shapes[name][at] for name in names]) for at in range(known.corners)]
    if any(isinstance(size, UpperBound) for shape in corners[0] for size in shape):
        raise BuildError(
            f"plugin {layer!r} has an output whose shape depends on the data, so it can run only in a TensorRT that "
            "builds plugins."
        )
    for index, name in enumerate(outputs):
        known.types[name] = types[index]
        known.shapes[name] = [shapes[index] for shapes in corners]

    slots = [[known.slot(name, index) for name in (*names, *outputs)] for index in range(known.profiles)]
    sides = [(each[: len(names)], each[len(names) :]) for each in slots]
    if not all(plugin.accepts(*each) for each in sides):
        raise BuildError(
            f"plugin {layer!r} does not accept inputs of {[each.type for each in first]} and outputs of {types} in the "
            "LINEAR format. Keep its node in fp32, or use a precision that it supports."
        )
    workspace = max(plugin.configure(*each) for each in sides)
    aliased = plugin.aliased_inputs(len(names))
    tactic = plugin.tactics()[0]
    fields = plugin.serialize()
    plugin.destroy()
    return PluginPartition(creator.identity, layer, names, outputs, slots, given, fields, aliased, workspace, tactic)
