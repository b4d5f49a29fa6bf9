"""The parts that the cpu backend runs one after the other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.errors import BuildError, InputError, RunError
from trtconform.graph import packing, walk
from trtconform.graph.partition import partition
from trtconform.graph.runtime import open_session
from trtconform.graph.types import Types, numpy_type
from trtconform.graph.widen import ROUNDING_ATTRIBUTE
from trtconform.parallel.collectives import OP_TYPE, Collective
from trtconform.plugins import catalog, reference
from trtconform.plugins.plugin import field_values
from trtconform.processes.world import World

_MOST_THREAD_POOLS = 3


class Stage(Protocol):
    """Takes the tensors made so far, and returns its own."""

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]: ...


class Computation:
    """A subgraph of ordinary nodes."""

    def __init__(self, model: ir.Model, threads: int) -> None:
        self._inputs = [walk.name_of(value) for value in model.graph.inputs]
        self._outputs = [walk.name_of(value) for value in model.graph.outputs]
        model, self._weights = packing.as_inputs(model)
        try:
            self._session = open_session(model, threads=threads, arena=not self._weights)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise BuildError(f"ONNX Runtime refused the graph: {error}") from None

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        try:
            results = self._session.run(None, {name: values[name] for name in self._inputs} | self._weights)
        except Exception as error:
            raise RunError(f"ONNX Runtime could not run the graph: {error}") from None
        return dict(zip(self._outputs, results, strict=True))


@dataclass(frozen=True)
class Exchange:
    """A collective."""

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

    def __init__(self, node: ir.Node, types: Types) -> None:
        self._node = node
        self._plugin = catalog.with_reference(node)
        self._fields = field_values(node)
        self._rounding = numpy_type(self._fields.pop(ROUNDING_ATTRIBUTE, ir.DataType.FLOAT))
        self._dtypes = [numpy_type(types[value]) for value in node.outputs]

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        inputs = [values[walk.name_of(value)] if value else None for value in self._node.inputs]
        results = reference.compute(self._plugin, inputs, self._fields, self._rounding, count=len(self._dtypes))
        for index, (result, dtype) in enumerate(zip(results, self._dtypes, strict=True)):
            if tensors.is_float(result.dtype) != tensors.is_float(dtype):
                raise InputError(
                    f"the reference of node {walk.label(self._node)!r} gives output {index} as {result.dtype}, and the "
                    f"graph as {dtype}. Declare its type in the graph's value_info, or correct the reference."
                )
        return dict(
            zip(map(walk.name_of, self._node.outputs), map(tensors.convert, results, self._dtypes), strict=True)
        )


def open_stages(model: ir.Model, threads: int, world: World) -> tuple[list[Stage], dict[str, np.ndarray]]:
    """The stages in order, and the weights that are used outside any computation.

    Each session keeps threads of its own, so only the largest few computations get more than one.
    """
    parts = partition(model, lambda node: node.op_type == OP_TYPE or catalog.needs_reference(node))
    subgraphs = [part for part in parts.stages if isinstance(part, ir.Model)]
    threaded = sorted(subgraphs, key=lambda part: -len(part.graph))[:_MOST_THREAD_POOLS]

    def stage(part: ir.Model | ir.Node) -> Stage:
        if isinstance(part, ir.Model):
            return Computation(part, threads if part in threaded else 1)
        if part.op_type == OP_TYPE:
            return Exchange(Collective.of(part), walk.name_of(part.inputs[0]), walk.name_of(part.outputs[0]), world)
        return Referral(part, parts.types)

    return [stage(part) for part in parts.stages], parts.weights
