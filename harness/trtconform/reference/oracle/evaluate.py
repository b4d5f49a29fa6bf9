"""The oracle: a graph evaluated node by node in float64. Only index arithmetic keeps the model's own types."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.index_arithmetic import index_arithmetic
from trtconform.graph.loading import ModelSource, load_graph
from trtconform.graph.signature import Signature
from trtconform.graph.types import FLOAT, HALF_TYPES, numpy_type
from trtconform.graph.widen import widen
from trtconform.model.summation import Summation
from trtconform.parallel.collectives import collectives
from trtconform.plugins import catalog, reference
from trtconform.plugins.network import Network
from trtconform.plugins.plugin import field_values
from trtconform.reference.oracle import blocks, devices
from trtconform.reference.oracle.devices import HOST, Device
from trtconform.reference.oracle.interpreter import Program, Run
from trtconform.reference.oracle.kernels import Kernel

NodeHook = Callable[[ir.Node, Sequence[Any], Callable[[Sequence[Any]], Sequence[Any]]], Sequence[Any]]
"""Gives a node's results. It takes the node, its inputs, and the function that computes it."""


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
    """The multiply-adds of those nodes."""
    device: Device = HOST
    in_blocks: bool = False
    """Whether some tensor, such as attention's scores, was too large to exist whole."""
    padded_products: Mapping[str, int] = field(default_factory=dict)
    """As `products`, for the convolutions, whose kernels pad the channels."""

    @property
    def description(self) -> str:
        fallbacks = f"; onnx.reference for {', '.join(self.fallbacks)}" if self.fallbacks else ""
        inexact = f"; only float32 for {', '.join(self.inexact)}" if self.inexact else ""
        referred = f"; reference functions for {', '.join(self.referred)}" if self.referred else ""
        return f"the graph in float64 ({self.device.name}{fallbacks}{referred}{inexact})"


def evaluate(
    source: ModelSource, inputs: tensors.Tensors, *, also: Sequence[str] = (), hook: NodeHook | None = None
) -> Evaluation:
    """`Oracle.evaluate`, for a graph that is evaluated once."""
    return Oracle(source).evaluate(inputs, also=also, hook=hook)


class Oracle:
    """A graph that is ready to be evaluated any number of times. It holds no weights."""

    def __init__(self, source: ModelSource) -> None:
        model = load_graph(source).clone()
        if collectives(model):
            raise InputError(
                "the oracle evaluates whole graphs, and this one has collectives. Give it the unsharded graph."
            )
        self._own_types = {value: numpy_type(dtype) for value, dtype in index_arithmetic(model).items()}
        widen(model, (*HALF_TYPES, FLOAT), ir.DataType.DOUBLE)
        self.signature = Signature.of(model)
        self._program = Program(model, wide=True)

    def evaluate(
        self,
        inputs: tensors.Tensors,
        *,
        also: Sequence[str] = (),
        hook: NodeHook | None = None,
        device: Device | None = None,
    ) -> Evaluation:
        """The graph's outputs, and the inner tensors named in `also`.

        `hook` is asked for every node's results, on the host. By default `devices.choose` picks the device.
        """
        feeds = self.signature.conform(inputs)
        names = list(dict.fromkeys([*self.signature.outputs, *also]))

        def work(device: Device) -> Evaluation:
            run = self.start(device, hook)
            return run.evaluation(run.outputs(feeds, names))

        with np.errstate(all="ignore"):
            return devices.compute(HOST if hook else device or devices.choose(self._program.model, feeds), work)

    def start(self, device: Device, hook: NodeHook | None = None) -> "OracleRun":
        """A run whose tensors the caller takes as they come."""
        return OracleRun(self._program, device, self._own_types, hook)


class OracleRun(Run):
    """A run that also counts the terms of its sums, and notes how each node was computed."""

    def __init__(
        self, program: Program, device: Device, own_types: Mapping[ir.Value, np.dtype], hook: NodeHook | None
    ) -> None:
        super().__init__(program, device)
        self._own_types = own_types
        self._hook = hook
        self.takes_rows = hook is None
        self._summation = Summation()
        self._kernels: set[Kernel] = set()
        self._products: dict[str, int] = {}
        self._padded_products: dict[str, int] = {}
        self._work = 0
        self._chains: dict[ir.Value, int] = {}

    def evaluation(self, values: dict[str, np.ndarray]) -> Evaluation:
        """`values`, with what the run has noted."""

        def operators(holds: Callable[[Kernel], object]) -> tuple[str, ...]:
            return tuple(sorted({kernel.node.op_type for kernel in self._kernels if holds(kernel)}))

        return Evaluation(
            values,
            self._summation,
            operators(lambda kernel: kernel.source == "onnx.reference"),
            operators(lambda kernel: not kernel.exact),
            operators(lambda kernel: kernel.plugin),
            self._products,
            self._work,
            self.device,
            self.in_blocks or any(kernel.source == "blocks" for kernel in self._kernels),
            self._padded_products,
        )

    def compute(self, kernel: Kernel, inputs: Sequence[Any]) -> Sequence[Any]:
        node = kernel.node
        results = list(self._hook(node, inputs, kernel.run) if self._hook else super().compute(kernel, inputs))
        self._kernels.add(kernel)
        if kernel.plugin:
            operands = [value if value is None else tensors.to_host(blocks.whole(value)) for value in inputs]
            self._count_terms(node, reference.terms(kernel.plugin, operands, field_values(node)), results[0])
        else:
            described = kernel.operands(inputs, results[0])
            self._count_terms(node, described.terms(), results[0])
            if ops.of(node).channels:
                self._padded_products[walk.label(node)] = described.padded_terms()
        for index, value in enumerate(walk.results(node)):
            if value in self._own_types:
                exact = tensors.to_host(blocks.whole(results[index]))
                results[index] = tensors.wide(tensors.convert(exact, self._own_types[value]))
        return results

    def entered(self, values: Collection[ir.Value]) -> None:
        self._chains.update(dict.fromkeys(values, self._summation.product_chain))

    def _count_terms(self, node: ir.Node, length: int, result: Any) -> None:
        by_tensor_cores = ops.of(node).tensor_cores or isinstance(catalog.find(node), Network)
        product = length if by_tensor_cores else 0
        if by_tensor_cores:
            self._products[walk.label(node)] = max(length, self._products.get(walk.label(node), 0))
            self._work += length * math.prod(result.shape)
        chain = product + max((self._chains.get(value, 0) for value in node.inputs if value), default=0)
        self._chains.update(dict.fromkeys(node.outputs, chain))
        known = self._summation
        self._summation = Summation(
            max(known.longest, length), max(known.longest_product, product), max(known.product_chain, chain)
        )
