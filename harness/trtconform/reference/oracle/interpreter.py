"""Running a graph node by node on a device. A weight is read for each node that uses it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.graph import saving, walk, weights
from trtconform.ops.blocks import Compute
from trtconform.reference.oracle import blocks
from trtconform.reference.oracle.devices import Device
from trtconform.reference.oracle.kernels import Kernel

Values = dict[ir.Value, Any]
Body = Callable[[Sequence[Any]], list[Any]]

_FEW = 64


class _Step(NamedTuple):
    kernel: Kernel
    reads: list[ir.Value]
    results: list[ir.Value]
    last_used: list[ir.Value]


class Program:
    """A graph with what all its runs share. With `wide` it is computed in float64, and else in float32."""

    def __init__(self, model: ir.Model, *, wide: bool) -> None:
        self.model = model
        self.values = walk.defined(model.graph)
        self.steps = {graph: self._schedule(graph, wide) for graph in walk.all_graphs(model.graph)}
        self.scalars = {value: tensor.numpy() for value, tensor in saving.weights(model) if tensor.size <= _FEW}
        """The tiniest weights, which are read only once."""

    def _schedule(self, graph: ir.Graph, wide: bool) -> list[_Step]:
        steps = []
        needed: set[ir.Value] = set()
        for node in reversed(graph):
            reads = walk.reads(node)
            results = walk.results(node)
            last_used = [value for value in (*reads, *results) if value not in needed]
            steps.append(_Step(Kernel(node, self.model.opset_imports, wide=wide), reads, results, last_used))
            needed.update(reads)
        return steps[::-1]


class Run:
    """One run of a program. Each tensor is dropped after its last use, and attention's scores never exist whole."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program = program
        self.device = device
        self.in_blocks = False
        """Whether some tensor was too large to exist whole."""
        self.takes_rows = True
        """Whether a lookup may be given just its rows of a table of weights."""

    def outputs(
        self, inputs: Mapping[str, Any], names: Collection[str], *, in_place: Collection[str] = ()
    ) -> dict[str, Any]:
        """The tensors of these names, on the host. Those named `in_place` may stay on the device."""
        wanted = [self.program.values[name] for name in names]
        results = self._results(self.program.model.graph, self._fed(inputs), wanted)
        return {
            name: result if name in in_place else on_host(result) for name, result in zip(names, results, strict=True)
        }

    def stream(self, inputs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Each result of the main graph with its name, as it is made. It may be on the device, or deferred."""
        for made in self._steps(self.program.model.graph, self._fed(inputs), ()):
            yield from ((walk.name_of(value), result) for value, result in made.items())

    def compute(self, kernel: Kernel, inputs: Sequence[Any]) -> Sequence[Any]:
        """The results of a node that is no control flow."""
        if kernel.info.measures:
            return kernel.run(inputs)
        deferred = blocks.in_blocks(kernel.operands(inputs), self._placed(kernel), self.device.block)
        if deferred is None:
            return self._placed(kernel)([blocks.whole(value) for value in inputs])
        self.in_blocks = True
        return [deferred if blocks.is_worth_deferring(deferred) else blocks.whole(deferred)]

    def entered(self, values: Collection[ir.Value]) -> None:
        """Called with the inputs of a body, and with the results of control flow."""

    def _placed(self, kernel: Kernel) -> Compute:
        device = self.device

        def compute(inputs: Sequence[Any]) -> list[Any]:
            if kernel.node.op_type == "DequantizeLinear" and not kernel.node.domain:
                inputs = [device.decode(inputs[0]), *inputs[1:]]
            return [device.put(result) for result in kernel.run(inputs)]

        return compute

    def _fed(self, inputs: Mapping[str, Any]) -> Values:
        return {self.program.values[name]: self.device.put(array) for name, array in inputs.items()}

    def _results(self, graph: ir.Graph, values: Values, wanted: Sequence[ir.Value]) -> list[Any]:
        for made in self._steps(graph, values, set(wanted)):
            made.clear()
        return [blocks.whole(self._fetch(value, values)) for value in wanted]

    def _steps(self, graph: ir.Graph, values: Values, kept: Collection[ir.Value]) -> Iterator[Values]:
        for step in self.program.steps[graph]:
            made = dict(zip(step.results, self._step(step, values), strict=False))
            values.update(made)
            for value in step.last_used:
                if value not in kept:
                    values.pop(value, None)
            yield made

    def _step(self, step: _Step, values: Values) -> Sequence[Any]:
        node = step.kernel.node
        if step.kernel.info.control_flow:
            results = self._control_flow(node, {value: values[value] for value in step.reads if value in values})
            self.entered(step.results)
            return [result for value, result in zip(node.outputs, results, strict=False) if value.name]
        inputs = node.op_type == "Gather" and self.takes_rows and self._rows_looked_up(node, values)
        return self.compute(step.kernel, inputs or [self._fetch(value, values) for value in node.inputs])

    def _fetch(self, value: ir.Value | None, values: Values) -> Any:
        if value is None:
            return None
        if value in values or value.const_value is None:
            return values[value]
        if value in self.program.scalars:
            return self.program.scalars[value]
        return self.device.weight(value.const_value)

    def _rows_looked_up(self, node: ir.Node, values: Values) -> list[Any] | None:
        """For a lookup in a large table of weights: just the rows that it takes, and the indices among those."""
        table = walk.reads(node)[0].const_value
        if table is None or node.inputs[0] in values or table.nbytes < weights.SHARED_FROM or node.domain:
            return None
        indices = on_host(self._fetch(node.inputs[1], values))
        length = table.shape.numpy()[0]
        if walk.attributes(node).get("axis", 0) or ((indices < -length) | (indices >= length)).any():
            return None
        rows, among_them = np.unique(indices, return_inverse=True)
        return [self.device.weight(weights.rows_of(table, rows)), among_them.reshape(indices.shape)]

    def _control_flow(self, node: ir.Node, outer: Values) -> list[Any]:
        inputs = [on_host(self._fetch(value, outer)) for value in node.inputs]
        attributes = walk.attributes(node)
        graph = attributes.get("body")
        if node.op_type == "If":
            graph = attributes["then_branch" if inputs[0].item() else "else_branch"]
        assert isinstance(graph, ir.Graph)

        def body(arguments: Sequence[Any]) -> list[Any]:
            own = dict(zip(walk.real_inputs(graph), arguments, strict=True))
            self.entered(own)
            return self._results(graph, outer | own, graph.outputs)

        if node.op_type == "If":
            return body([])
        if node.op_type == "Loop":
            return _loop(body, inputs, len(node.outputs))
        return _scan(body, inputs, attributes)


def on_host(value: Any) -> Any:
    """A result as NumPy has it."""
    value = blocks.whole(value)
    return tensors.to_host(value) if tensors.is_torch(value) else value


def _loop(body: Body, inputs: list[Any], outputs: int) -> list[Any]:
    limit, condition, *state = inputs
    going = np.array(True) if condition is None else condition
    steps = []
    for step in count() if limit is None else range(limit.item()):
        if not going.item():
            break
        going, *results = body([np.array(step), going, *state])
        going = np.array(True) if condition is None else going
        steps.append([on_host(result) for result in results[len(state) :]])
        state = results[: len(state)]
    if not steps:
        return [*state, *(np.empty(0) for _ in range(outputs - len(state)))]
    return [*state, *(np.stack(array) for array in zip(*steps, strict=True))]


def _scan(body: Body, inputs: list[Any], attributes: dict[str, Any]) -> list[Any]:
    def setting(name: str, index: int) -> int:
        return attributes[name][index] if name in attributes else 0

    split = len(inputs) - attributes["num_scan_inputs"]
    state = inputs[:split]
    steps = []
    scanned = [
        np.moveaxis(array, setting("scan_input_axes", index), 0)[:: 1 - 2 * setting("scan_input_directions", index)]
        for index, array in enumerate(inputs[split:])
    ]
    for items in zip(*scanned, strict=True):
        results = body([*state, *(np.asarray(item, order="C") for item in items)])
        state = results[:split]
        steps.append([on_host(result) for result in results[split:]])
    return state + [
        np.stack(array[:: 1 - 2 * setting("scan_output_directions", index)], setting("scan_output_axes", index))
        for index, array in enumerate(zip(*steps, strict=True))
    ]
