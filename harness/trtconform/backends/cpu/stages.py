"""The parts that the cpu backend runs one after the other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx

from trtconform import tensors
from trtconform.errors import BuildError, InputError, RunError
from trtconform.execution.world import World
from trtconform.graph import partition, walk, weights
from trtconform.graph.runtime import open_session
from trtconform.graph.types import numpy_type
from trtconform.graph.widen import ROUNDING_ATTRIBUTE
from trtconform.parallel.collectives import OP_TYPE, Collective
from trtconform.plugins import catalog, reference
from trtconform.plugins.plugin import field_values


class Stage(Protocol):
    def run(self, values: Mapping[str, Any]) -> dict[str, Any]: ...


class Computation:
    """A stretch of ordinary nodes."""

    def __init__(self, model: onnx.ModelProto, threads: int) -> None:
        self._inputs = [value.name for value in model.graph.input]
        self._outputs = [value.name for value in model.graph.output]
        try:
            self._session = open_session(model, threads=threads)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise BuildError(f"ONNX Runtime refused the graph: {error}") from None

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        try:
            results = self._session.run(None, {name: values[name] for name in self._inputs})
        except Exception as error:
            raise RunError(f"ONNX Runtime could not run the graph: {error}") from None
        return dict(zip(self._outputs, results, strict=True))


@dataclass(frozen=True)
class Exchange:
    collective: Collective
    source: str
    result: str
    world: World

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if self.world.size == 1:
            return {self.result: values[self.source]}
        from trtconform.backends.cpu.exchange import exchange  # starts MPI

        return {self.result: exchange(self.collective, values[self.source], self.world.comm)}


class Referral:
    """A plugin's node, computed by its reference function."""

    def __init__(self, node: onnx.NodeProto, types: Mapping[str, int]) -> None:
        self._node, self._plugin, self._fields = node, catalog.with_reference(node), field_values(node)
        self._rounding = numpy_type(self._fields.pop(ROUNDING_ATTRIBUTE, onnx.TensorProto.FLOAT))
        self._dtypes = [numpy_type(types[name]) for name in node.output]

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        inputs = [values[name] if name else None for name in self._node.input]
        results = reference.compute(self._plugin, inputs, self._fields, self._rounding, count=len(self._dtypes))
        for index, (result, dtype) in enumerate(zip(results, self._dtypes, strict=True)):
            if tensors.is_float(result.dtype) != tensors.is_float(dtype):
                raise InputError(
                    f"the reference of node {walk.label(self._node)!r} gives output {index} as {result.dtype}, and the "
                    f"graph as {dtype}. Declare its type in the graph's value_info, or correct the reference."
                )
        return dict(zip(self._node.output, map(tensors.convert, results, self._dtypes), strict=True))


def cut(model: onnx.ModelProto, threads: int, world: World) -> tuple[list[Stage], dict[str, np.ndarray]]:
    """The stages in order, and the weights that are used outside any computation."""
    parts = partition.cut(model, lambda node: node.op_type == OP_TYPE or catalog.needs_reference(node))

    def stage(part: onnx.ModelProto | onnx.NodeProto) -> Stage:
        if isinstance(part, onnx.ModelProto):
            return Computation(part, threads)
        if part.op_type == OP_TYPE:
            return Exchange(Collective.of(part), part.input[0], part.output[0], world)
        return Referral(part, parts.types)

    return [*map(stage, parts.stages)], {tensor.name: weights.to_array(tensor) for tensor in parts.weights}
