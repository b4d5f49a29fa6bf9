"""The oracle: a graph evaluated node by node, in float64 throughout."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from trtconform import tensors
from trtconform.errors import InputError
from trtconform.graph import walk, weights
from trtconform.graph.signature import Signature
from trtconform.graph.types import HALF_TYPES
from trtconform.graph.widen import widen
from trtconform.parallel.collectives import collectives
from trtconform.plugins import catalog, reference
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import field_values
from trtconform.reference.oracle.kernels import Kernel
from trtconform.reference.oracle.reductions import PRODUCTS, reduction_length
from trtconform.summation import Summation

Values = MutableMapping[str, Any]
Body = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class Evaluation:
    values: dict[str, np.ndarray]
    summation: Summation
    fallbacks: tuple[str, ...]
    """The operators that onnx.reference computed, for want of a float64 kernel in ONNX Runtime."""
    inexact: tuple[str, ...]
    """The operators that could be computed only in float32."""
    referred: tuple[str, ...] = ()
    """The plugins, which their reference functions computed."""

    @property
    def description(self) -> str:
        fallbacks = f"; onnx.reference for {', '.join(self.fallbacks)}" if self.fallbacks else ""
        inexact = f"; only float32 for {', '.join(self.inexact)}" if self.inexact else ""
        referred = f"; reference functions for {', '.join(self.referred)}" if self.referred else ""
        return f"the graph in float64 (ONNX Runtime{fallbacks}{referred}{inexact})"


def evaluate(model: onnx.ModelProto, inputs: tensors.Tensors, *, also: Sequence[str] = ()) -> Evaluation:
    """The graph's outputs, and the inner tensors named in `also`."""
    if collectives(model):
        raise InputError(
            "the oracle evaluates whole graphs, and this one has collectives. Give it the unsharded graph."
        )
    wide = walk.copy_of(model)
    widen(wide, (*HALF_TYPES, TensorProto.FLOAT), TensorProto.DOUBLE)
    wanted = [*(value.name for value in model.graph.output), *also]
    interpreter = _Interpreter(wide)
    with np.errstate(all="ignore"):
        results = interpreter.run(wide.graph, dict(Signature.of(wide).conform(inputs)), wanted)
    fallbacks = {each.node.op_type for each in interpreter.kernels.values() if each.source == "onnx.reference"}
    inexact = {each.node.op_type for each in interpreter.kernels.values() if not each.exact}
    referred = {each.node.op_type for each in interpreter.kernels.values() if each.plugin}
    named = (tuple(sorted(names)) for names in (fallbacks, inexact, referred))
    return Evaluation(dict(zip(wanted, results, strict=True)), interpreter.summation, *named)


class _Interpreter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.opsets = model.opset_import
        self.kernels: dict[tuple[int, ...], Kernel] = {}
        self.summation = Summation()
        self._chains: dict[str, int] = {}

    def run(
        self, graph: onnx.GraphProto, values: Values, wanted: Sequence[str], path: tuple[int, ...] = ()
    ) -> list[Any]:
        unread = {tensor.name: tensor for tensor in graph.initializer}
        own = walk.defined(graph) - set(wanted)
        last_use = {name: index for index, node in enumerate(graph.node) for name in walk.reads(node)}

        def fetch(name: str) -> Any:
            if name in unread:
                values[name] = weights.to_array(unread.pop(name))
            if name not in values:
                raise InputError(f"the graph uses {name!r}, which no earlier node makes. Export it again.")
            return values[name]

        for index, node in enumerate(graph.node):
            read = {name: fetch(name) for name in walk.reads(node)}
            values.update(self._node(node, read, (*path, index)))
            for name in read:
                if last_use[name] == index and name in own:
                    del values[name]
        return [fetch(name) for name in wanted]

    def _node(self, node: onnx.NodeProto, read: Values, path: tuple[int, ...]) -> dict[str, Any]:
        inputs = [read[name] if name else None for name in node.input]
        if node.op_type in ("If", "Loop", "Scan"):
            results = self._control_flow(node, inputs, read, path)
            self._chains.update(dict.fromkeys(node.output, self.summation.product_chain))
            return dict(zip(node.output, results, strict=False))
        if path not in self.kernels:
            self.kernels[path] = Kernel(node, self.opsets)
        computed = self.kernels[path].run(inputs)
        if plugin := self.kernels[path].plugin:
            self._count_terms(node, reference.terms(plugin, inputs, field_values(node)))
        else:
            self._count_terms(node, reduction_length(node, inputs, computed[0]))
        return dict(zip(filter(None, node.output), computed, strict=False))

    def _count_terms(self, node: onnx.NodeProto, length: int) -> None:
        by_tensor_cores = node.op_type in PRODUCTS or isinstance(catalog.find(node), Network)
        product, known = length * by_tensor_cores, self.summation
        chain = product + max((self._chains.get(name, 0) for name in node.input if name), default=0)
        self._chains.update(dict.fromkeys(node.output, chain))
        self.summation = Summation(
            max(known.longest, length), max(known.longest_product, product), max(known.product_chain, chain)
        )

    def _control_flow(self, node: onnx.NodeProto, inputs: list[Any], read: Values, path: tuple[int, ...]) -> list[Any]:
        given = walk.attributes(node)
        taken = node.op_type == "If" and bool(inputs[0].item())
        graph = given["body"] if node.op_type != "If" else given["then_branch" if taken else "else_branch"]

        def body(arguments: Sequence[Any]) -> list[Any]:
            own = dict(zip((value.name for value in walk.real_inputs(graph)), arguments, strict=True))
            self._chains.update(dict.fromkeys(own, self.summation.product_chain))
            return self.run(graph, ChainMap(own, read), [value.name for value in graph.output], (*path, taken))

        if node.op_type == "If":
            return body([])
        return _loop(body, inputs, len(node.output)) if node.op_type == "Loop" else _scan(body, inputs, given)


def _loop(body: Body, inputs: list[Any], outputs: int) -> list[Any]:
    limit, condition, *state = inputs
    going, steps = np.array(True) if condition is None else condition, []
    for step in count() if limit is None else range(limit.item()):
        if not going.item():
            break
        going, *results = body([np.array(step), going, *state])
        going = np.array(True) if condition is None else going
        state, collected = results[: len(state)], results[len(state) :]
        steps.append(collected)
    if not steps:
        return [*state, *(np.empty(0) for _ in range(outputs - len(state)))]
    return [*state, *(np.stack(each) for each in zip(*steps, strict=True))]


def _scan(body: Body, inputs: list[Any], given: dict[str, Any]) -> list[Any]:
    def setting(name: str, index: int) -> int:
        return given[name][index] if name in given else 0

    split = len(inputs) - given["num_scan_inputs"]
    state, steps = inputs[:split], []
    scanned = [
        np.moveaxis(each, setting("scan_input_axes", index), 0)[:: 1 - 2 * setting("scan_input_directions", index)]
        for index, each in enumerate(inputs[split:])
    ]
    for items in zip(*scanned, strict=True):
        results = body([*state, *(np.asarray(item, order="C") for item in items)])
        state = results[:split]
        steps.append(results[split:])
    return state + [
        np.stack(each[:: 1 - 2 * setting("scan_output_directions", index)], setting("scan_output_axes", index))
        for index, each in enumerate(zip(*steps, strict=True))
    ]
