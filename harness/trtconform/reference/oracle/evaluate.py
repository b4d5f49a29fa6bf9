"""The oracle: a graph evaluated node by node in float64. Only index arithmetic keeps the model's own types."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import tensors
from trtconform._util import resources
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.index_arithmetic import index_arithmetic
from trtconform.graph.loading import ModelSource, load_graph
from trtconform.graph.signature import Signature
from trtconform.graph.types import FLOAT, HALF_TYPES, numpy_type
from trtconform.graph.widen import widen
from trtconform.parallel.collectives import collectives
from trtconform.plugins import catalog, reference
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import field_values
from trtconform.reference.oracle.kernels import Kernel
from trtconform.reference.oracle.reductions import PRODUCTS, reduction_length
from trtconform.summation import Summation

Values = dict[ir.Value, Any]
Steer = Callable[[ir.Node, Sequence[Any], Callable[[Sequence[Any]], Sequence[Any]]], Sequence[Any]]
"""Gives a node's results. It takes the node, its inputs, and the function that computes it."""
Body = Callable[[Sequence[Any]], list[Any]]

_THREADS_FROM = 1 << 16
"""Values. For a node that reads fewer, starting threads takes longer than computing it."""


@dataclass(frozen=True)
class Evaluation:
    """The oracle's values, and how they were computed."""

    values: dict[str, np.ndarray]
    summation: Summation
    fallbacks: tuple[str, ...]
    """The operators that onnx.reference computed, for want of a float64 kernel in ONNX Runtime."""
    inexact: tuple[str, ...]
    """The operators that could be computed only in float32."""
    referred: tuple[str, ...] = ()
    """The plugins, which their reference functions computed."""
    products: Mapping[str, int] = field(default_factory=dict)
    """By label, the terms of each node that tensor cores may compute."""
    work: int = 0
    """Their multiply-adds."""

    @property
    def description(self) -> str:
        fallbacks = f"; onnx.reference for {', '.join(self.fallbacks)}" if self.fallbacks else ""
        inexact = f"; only float32 for {', '.join(self.inexact)}" if self.inexact else ""
        referred = f"; reference functions for {', '.join(self.referred)}" if self.referred else ""
        return f"the graph in float64 (ONNX Runtime{fallbacks}{referred}{inexact})"


def evaluate(
    source: ModelSource, inputs: tensors.Tensors, *, also: Sequence[str] = (), steer: Steer | None = None
) -> Evaluation:
    """The graph's outputs, and the inner tensors named in `also`. `steer` is asked for every node's results."""
    model = load_graph(source).clone()
    if collectives(model):
        raise InputError(
            "the oracle evaluates whole graphs, and this one has collectives. Give it the unsharded graph."
        )
    own_types = {value: numpy_type(dtype) for value, dtype in index_arithmetic(model).items()}
    widen(model, (*HALF_TYPES, FLOAT), ir.DataType.DOUBLE)
    known = walk.defined(model.graph)
    wanted = [*model.graph.outputs, *(known[name] for name in also)]
    feeds = {known[name]: array for name, array in Signature.of(model).conform(inputs).items()}
    interpreter = _Interpreter(model, own_types, steer)
    with np.errstate(all="ignore"):
        results = interpreter.run(model.graph, feeds, wanted)
    return Evaluation(
        dict(zip(map(walk.name_of, wanted), results, strict=True)),
        interpreter.summation,
        tuple(sorted(interpreter.fallbacks)),
        tuple(sorted(interpreter.inexact)),
        tuple(sorted(interpreter.referred)),
        interpreter.products,
        interpreter.work,
    )


class _Interpreter:
    def __init__(self, model: ir.Model, own_types: Mapping[ir.Value, np.dtype], steer: Steer | None) -> None:
        self.summation = Summation()
        self.fallbacks: set[str] = set()
        self.inexact: set[str] = set()
        self.referred: set[str] = set()
        self.products: dict[str, int] = {}
        self.work = 0
        self._model = model
        self._own_types = own_types
        self._steer = steer
        self._repeated: dict[ir.Node, Kernel] = {}
        self._chains: dict[ir.Value, int] = {}

    def run(self, graph: ir.Graph, values: Values, wanted: Sequence[ir.Value]) -> list[Any]:
        """Each tensor is dropped after its last use, and a weight is read for each node that uses it."""
        last_use = {value: node for node in graph for value in walk.reads(node)}
        kept = set(wanted)

        def fetch(value: ir.Value) -> Any:
            if value in values or value.const_value is None:
                return values[value]
            return value.const_value.numpy()

        for node in graph:
            read = {value: fetch(value) for value in walk.reads(node)}
            values.update(self._node(node, read))
            for value in read:
                if last_use[value] is node and value not in kept:
                    values.pop(value, None)
        return [fetch(value) for value in wanted]

    def _node(self, node: ir.Node, read: Values) -> Values:
        inputs = [read[value] if value else None for value in node.inputs]
        if node.op_type in ("If", "Loop", "Scan"):
            results = self._control_flow(node, inputs, read)
            self._chains.update(dict.fromkeys(node.outputs, self.summation.product_chain))
            return dict(zip(node.outputs, results, strict=False))
        kernel = self._kernel(node, inputs)
        computed = self._steer(node, inputs, kernel.run) if self._steer else kernel.run(inputs)
        if kernel.source == "onnx.reference":
            self.fallbacks.add(node.op_type)
        if not kernel.exact:
            self.inexact.add(node.op_type)
        if kernel.plugin:
            self.referred.add(node.op_type)
            self._count_terms(node, reference.terms(kernel.plugin, inputs, field_values(node)), computed[0])
        else:
            self._count_terms(node, reduction_length(node, inputs, computed[0]), computed[0])
        made = dict(zip(walk.results(node), computed, strict=False))
        for value in made.keys() & self._own_types.keys():
            made[value] = tensors.wide(tensors.convert(made[value], self._own_types[value]))
        return made

    def _kernel(self, node: ir.Node, inputs: list[Any]) -> Kernel:
        """Only the kernels of loop bodies are kept, and those have no threads of their own."""
        if node.graph is self._model.graph:
            large = sum(getattr(array, "size", 0) for array in inputs) >= _THREADS_FROM
            return Kernel(node, self._model.opset_imports, resources.threads() if large else 1)
        if node not in self._repeated:
            self._repeated[node] = Kernel(node, self._model.opset_imports)
        return self._repeated[node]

    def _count_terms(self, node: ir.Node, length: int, result: Any) -> None:
        by_tensor_cores = node.op_type in PRODUCTS or isinstance(catalog.find(node), Network)
        product = length if by_tensor_cores else 0
        if by_tensor_cores:
            self.products[walk.label(node)] = max(length, self.products.get(walk.label(node), 0))
            self.work += length * np.size(result)
        chain = product + max((self._chains.get(value, 0) for value in node.inputs if value), default=0)
        self._chains.update(dict.fromkeys(node.outputs, chain))
        known = self.summation
        self.summation = Summation(
            max(known.longest, length), max(known.longest_product, product), max(known.product_chain, chain)
        )

    def _control_flow(self, node: ir.Node, inputs: list[Any], read: Values) -> list[Any]:
        attributes = walk.attributes(node)
        graph = attributes.get("body")
        if node.op_type == "If":
            graph = attributes["then_branch" if inputs[0].item() else "else_branch"]
        assert isinstance(graph, ir.Graph)

        def body(arguments: Sequence[Any]) -> list[Any]:
            own = dict(zip(walk.real_inputs(graph), arguments, strict=True))
            self._chains.update(dict.fromkeys(own, self.summation.product_chain))
            return self.run(graph, read | own, graph.outputs)

        if node.op_type == "If":
            return body([])
        if node.op_type == "Loop":
            return _loop(body, inputs, len(node.outputs))
        return _scan(body, inputs, attributes)


def _loop(body: Body, inputs: list[Any], outputs: int) -> list[Any]:
    limit, condition, *state = inputs
    going = np.array(True) if condition is None else condition
    steps = []
    for step in count() if limit is None else range(limit.item()):
        if not going.item():
            break
        going, *results = body([np.array(step), going, *state])
        going = np.array(True) if condition is None else going
        steps.append(results[len(state) :])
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
        steps.append(results[split:])
    return state + [
        np.stack(array[:: 1 - 2 * setting("scan_output_directions", index)], setting("scan_output_axes", index))
        for index, array in enumerate(zip(*steps, strict=True))
    ]
