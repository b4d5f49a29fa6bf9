"""What all samples share: a typed graph in float64, and how its tensors depend on each other."""

from collections.abc import Container, Iterable, Sequence
from typing import Self

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from trtconform import ops
from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.graph.retype import retyped
from trtconform.graph.signature import Signature
from trtconform.graph.types import FLOAT, HALF_TYPES, element_types, numpy_type, onnx_type
from trtconform.graph.widen import widen
from trtconform.model.arithmetic import Arithmetic
from trtconform.model.precision import Precision
from trtconform.reference.kernels.operators import Operator


class KernelGraph:
    """A graph that is already in its precision, ready to be judged kernel by kernel."""

    def __init__(
        self, typed: ir.Model, precision: Precision, arithmetic: Arithmetic, may_be_half: Container[str] = ()
    ) -> None:
        """The fp32 tensors that `may_be_half` keep their values, and get the noise of the precision's type."""
        self.tf32 = precision == Precision.TF32
        self.arithmetic = arithmetic
        self.signature = Signature.of(typed)
        self.model = typed.clone()
        self.types = element_types(self.model)
        self.may_be_half = {value for value, own in self.types.items() if own == FLOAT and value.name in may_be_half}
        self.types = {**self.types, **dict.fromkeys(self.may_be_half, onnx_type(precision.dtype))}
        widen(self.model, (*HALF_TYPES, FLOAT), ir.DataType.DOUBLE)
        graph = self.model.graph
        self.values = walk.defined(graph)
        self.order = {node: index for index, node in enumerate(graph)}
        self.operators = {node: Operator(self.model, node, self.types) for node in graph}
        self.reads = {node: walk.reads(node) for node in graph}
        self.sources = {node: [] if ops.of(node).ignores_values else self.reads[node] for node in graph}
        """The tensors whose values a node needs, and not just their shapes."""
        self._bits = {value: 1 << index for index, value in enumerate(self.values.values())}
        self._ancestors = dict.fromkeys(self.values.values(), 0)
        for node in graph:
            ancestors = 0
            for source in self.sources[node]:
                ancestors |= self._ancestors[source] | self._bits[source]
            self._ancestors.update(dict.fromkeys(node.outputs, ancestors))
        inputs = sum(self._bits[value] for value in walk.real_inputs(graph))
        self.varying = {node for node in graph if self._ancestors[node.outputs[0]] & inputs}
        """The nodes that depend on the values of the inputs."""
        self.recognised: dict[tuple[int, str, int], ir.Value] = {}
        """What each kernel's arrays held in the last sample: by kernel, array, and part of that."""
        self.selects = any(ops.of(node).selects for node in walk.all_nodes(graph))
        """Whether a near tie can change a shape."""
        self.float_nodes = {node for node in graph if self._gives_floats(node)}
        self.arithmetic_nodes = {node for node in self.nodes_before(graph.outputs, ()) if self._computes(node)}
        """The nodes that compute floats from the inputs, and lead to an output."""

    @classmethod
    def mixed(cls, model: ir.Model, precision: Precision, arithmetic: Arithmetic, keep_fp32: Sequence[str]) -> Self:
        """For an engine in which each layer has the precision's type or fp32."""
        lifted = model.clone()
        LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(lifted)
        types = element_types(retyped(lifted, precision, keep_fp32, careful=False).graph)
        halves = {value.name for value, dtype in types.items() if dtype in HALF_TYPES and value.name}
        graph = cls(lifted, precision, arithmetic, halves)
        graph.tf32 = precision != Precision.FP32
        return graph

    def depends(self, value: ir.Value, on: ir.Value) -> bool:
        """Whether `on` is among the tensors that `value` is computed from."""
        return bool(self._ancestors[value] & self._bits[on])

    def following(self, values: Iterable[ir.Value], among: Iterable[ir.Value]) -> list[ir.Value]:
        """The tensors `among` some that are one of `values`, or are computed from one."""
        own = set(values)
        bits = sum(self._bits[value] for value in own)
        ancestors = self._ancestors
        return [value for value in among if ancestors[value] & bits or value in own]

    def position(self, value: ir.Value) -> int:
        """The position of the node which makes a tensor; -1 for an input or a weight."""
        node = value.producer()
        return -1 if node is None else self.order[node]

    def nodes_before(self, values: Iterable[ir.Value], known: Container[ir.Value]) -> list[ir.Node]:
        """In order, the nodes that make `values` from the tensors that are `known`."""
        nodes: set[ir.Node] = set()
        pending = list(values)
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in nodes:
                nodes.add(node)
                pending += [source for source in self.sources[node] if source not in known]
        return sorted(nodes, key=self.order.__getitem__)

    def _computes(self, node: ir.Node) -> bool:
        is_float = node in self.float_nodes or node.op_type == "QuantizeLinear"
        return is_float and not ops.of(node).moves and node in self.varying

    def _gives_floats(self, node: ir.Node) -> bool:
        return any(tensors.is_float(numpy_type(dtype)) for dtype in self.operators[node].dtypes if dtype)
