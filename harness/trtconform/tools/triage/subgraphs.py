"""Some of a graph's nodes as a case of their own."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtconform import tensors
from trtconform.case import Case, Sample
from trtconform.graph import fp32_regions, walk
from trtconform.graph.partition import repeatable
from trtconform.graph.types import Types, numpy_type, onnx_type
from trtconform.reference.oracle.evaluate import evaluate


class Subgraphs:
    """A part is fed the values that the whole graph has there, and returns what none of its own nodes reads.

    No tensor inside it is exposed unless the whole graph returns it too, so TensorRT fuses it as it did there.
    """

    def __init__(self, case: Case, samples: Sequence[Sample]) -> None:
        self._case, self._samples, graph = case, samples, case.model.graph
        self._maker = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._known = repeatable(graph, ())
        self._read = {name for node in graph.node for name in walk.reads(node)} | {each.name for each in graph.output}
        self._types = Types.infer(case.model).of
        self._kept_fp32 = fp32_regions.marked_nodes(graph, case.keep_fp32)
        also = [name for name in self._maker if name in self._read]
        self._values = [{**each.inputs, **evaluate(case.model, each.inputs, also=also).values} for each in samples]
        self.nodes = [index for index, node in enumerate(graph.node) if not self._is_constant(node.output[0])]
        """The positions of the nodes that are worth removing."""

    def _is_constant(self, name: str) -> bool:
        """A dequantized weight stays a node: TensorRT fuses that with its reader."""
        if name not in self._known or self._case.model.graph.node[self._maker[name]].op_type == "DequantizeLinear":
            return False
        first, *others = (each.get(name) for each in self._values)
        return isinstance(first, np.ndarray) and all(np.array_equal(first, np.asarray(each)) for each in others)

    def _typed(self, name: str) -> list[np.ndarray]:
        dtype = numpy_type(self._types[name]) if name in self._types else None
        return [tensors.convert(each[name], dtype or _narrow(each[name].dtype)) for each in self._values]

    def case(self, positions: Iterable[int]) -> Case | None:
        """None if the cut runs through a sequence."""
        graph, taken = self._case.model.graph, set(positions)
        pending = list(taken)
        while pending:  # a size that varies has to be computed, as TensorRT cannot be fed it
            for name in walk.reads(graph.node[pending.pop()]):
                if name in self._known and not self._is_constant(name) and self._maker[name] not in taken:
                    taken.add(self._maker[name])
                    pending.append(self._maker[name])
        nodes = [graph.node[index] for index in sorted(taken)]
        reads = dict.fromkeys(name for node in nodes for name in walk.reads(node))
        needed = [name for name in reads if self._maker.get(name) not in taken and name not in self._weights]
        ends = {each.name for each in graph.output} | (self._read - reads.keys())
        outputs = [name for node in nodes for name in node.output if name in ends]
        if not outputs or not all(isinstance(self._values[0][name], np.ndarray) for name in (*needed, *outputs)):
            return None
        values = {name: self._typed(name) for name in (*needed, *outputs)}
        inputs = [name for name in needed if name not in self._known]
        constants = [numpy_helper.from_array(values[name][0], name) for name in needed if name in self._known]
        constants += [self._weights[name] for name in reads if name in self._weights]
        ports = ([_declare(name, values[name]) for name in side] for side in (inputs, outputs))
        part = helper.make_graph(nodes, graph.name, next(ports), next(ports), constants)
        inner = {name for node in nodes for name in node.output} - set(outputs)
        part.value_info.extend(
            helper.make_tensor_value_info(each.name, self._types[each.name], None)
            for each in graph.value_info
            if each.name in inner and each.type.HasField("tensor_type") and each.name in self._types
        )
        model = self._case.model
        return dataclasses.replace(
            self._case,
            source=helper.make_model(part, opset_imports=model.opset_import, ir_version=max(4, model.ir_version)),
            samples=[
                Sample(each.name, {name: values[name][at] for name in inputs}) for at, each in enumerate(self._samples)
            ],
            profiles=(),
            keep_fp32=[label for label in map(walk.label, walk.all_nodes(part)) if label in self._kept_fp32],
            sharding=None,
            reference=None,
        )


def _narrow(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == np.float64 else dtype


def _declare(name: str, arrays: Sequence[np.ndarray]) -> onnx.ValueInfoProto:
    """Axes that vary alike get the same name."""
    sizes = zip(*(each.shape for each in arrays), strict=False)
    shape = [own[0] if len(set(own)) == 1 else "n" + "_".join(map(str, own)) for own in sizes]
    return helper.make_tensor_value_info(name, onnx_type(arrays[0].dtype), shape)
