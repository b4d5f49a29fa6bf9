"""Building a graph together with its samples, knowing every tensor's shape in each of them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from trtconform import ops, seeded
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph.builder import GraphBuilder, declaration, spanning
from trtconform.graph.types import numpy_type, onnx_type
from trtconform.model.samples import Sample
from trtconform.parallel.collectives import Collective

Dim = int | tuple[int, ...]
"""A size or, for a dynamic axis, the size in each sample."""
OPSET = 23
_FLOAT = np.dtype(np.float32)
_MOST_ELEMENTS = 1 << 21


class InvalidGraph(InputError):
    """These choices make no valid graph."""


def dim_of(sizes: Sequence[int]) -> Dim:
    """The axis that has these sizes in turn."""
    return int(sizes[0]) if len(set(sizes)) == 1 else tuple(map(int, sizes))


def _dims_of(shapes: Iterable[Sequence[int]]) -> list[Dim]:
    """The axes of a tensor that has these shapes in turn."""
    return [dim_of(sizes) for sizes in zip(*shapes, strict=True)]


def product(*dims: Dim) -> Dim:
    """The axis that these merge into."""
    return dim_of(np.atleast_1d(math.prod(map(np.array, dims))).tolist())


def fixed(dim: Dim) -> int:
    """The size of an axis that must not be dynamic."""
    if not isinstance(dim, int):
        raise InvalidGraph("an axis that has to be fixed is dynamic")
    return dim


def _require_small(dims: Sequence[Dim]) -> None:
    if np.max(product(*dims)) > _MOST_ELEMENTS:
        raise InvalidGraph(f"a tensor would have more than {_MOST_ELEMENTS:,} elements")


@dataclass(frozen=True)
class Value:
    """A tensor of a `SampledGraph`."""

    name: str
    dims: tuple[Dim, ...]
    dtype: np.dtype = _FLOAT

    def shape(self, sample: int) -> tuple[int, ...]:
        return tuple(each if isinstance(each, int) else each[sample] for each in self.dims)

    @property
    def declared_shape(self) -> list[int | str]:
        return [dim if isinstance(dim, int) else spanning([[size] for size in dim])[0] for dim in self.dims]


class SampledGraph:
    """A `GraphBuilder` that infers shapes: ``y = graph("Relu", x)`` adds a node.

    An operand that is no `Value` becomes a constant, and None is left out.
    """

    def __init__(self) -> None:
        self._graph = GraphBuilder("", OPSET)
        self._inputs: dict[Value, Callable[[int], Any]] = {}
        """What makes each one's values for a sample."""
        self._kept: list[str] = []
        self._count = 0
        self._samples = 1

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{kind.lower()}{self._count}"

    def _value(self, kind: str, dims: Sequence[Dim], dtype: Any = _FLOAT) -> Value:
        self._samples = max([self._samples, *(len(each) for each in dims if isinstance(each, tuple))])
        _require_small(dims)
        return Value(self._name(kind), tuple(dims), np.dtype(dtype))

    def _drawn(self, value: Value, draw: Callable[[str, tuple[int, ...]], np.ndarray]) -> Value:
        self._inputs[value] = lambda at: draw(f"{value.name}/{at}", value.shape(at))
        return value

    def input(self, *dims: Dim, scale: float = 1.0) -> Value:
        return self._drawn(self._value("x", dims), functools.partial(seeded.normal, scale=scale))

    def whole_numbers(self, *dims: Dim, below: int, dtype: Any = np.int64) -> Value:
        return self._drawn(self._value("x", dims, dtype), functools.partial(seeded.integers, below=below))

    def given(self, *samples: Any, dtype: Any = _FLOAT) -> Value:
        """An input with these values in turn."""
        arrays = [np.asarray(each, dtype) for each in samples]
        value = self._value("x", _dims_of(each.shape for each in arrays), dtype)
        self._samples = max(self._samples, len(arrays))
        self._inputs[value] = lambda at: arrays[at % len(arrays)]
        return value

    def constant(self, values: Any) -> Value:
        """Python floats become float32, and Python integers int64."""
        array = np.asarray(values)
        array = array.astype(_FLOAT) if array.dtype == np.float64 else array
        value = self._value("constant", array.shape, array.dtype)
        self._graph.constant(array, value.name)
        return value

    def weights(self, *shape: Dim, terms: int = 1, offset: float = 0.0) -> Value:
        """Such that a sum of so many `terms` keeps the size of its operand."""
        _require_small(shape)
        return self.constant(seeded.normal(f"weights{self._count}", tuple(map(fixed, shape)), terms**-0.5) + offset)

    def __call__(self, operator: str, *operands: Any, dims: Sequence[Dim] | None = None, **attributes: Any) -> Value:
        """`dims` is for a result whose shape ONNX cannot infer."""
        return self.several(1, operator, *operands, dims=dims, **attributes)[0]

    def several(
        self, count: int, operator: str, *operands: Any, dims: Sequence[Dim] | None = None, **attributes: Any
    ) -> list[Value]:
        values = [each if isinstance(each, Value) or each is None else self.constant(each) for each in operands]
        node = helper.make_node(
            operator, [each.name if each else "" for each in values], list(map(str, range(count))), **attributes
        )
        found = [self._infer(node, list(filter(None, values)), sample) for sample in range(self._samples)]
        results = []
        for types in zip(*found, strict=True):
            shapes = [[each.dim_value if each.HasField("dim_value") else -1 for each in own.shape.dim] for own in types]
            if dims is None and (not types[0].HasField("shape") or any(size < 0 for own in shapes for size in own)):
                raise InvalidGraph(f"the shape of {operator} is not known")
            own = _dims_of(shapes) if dims is None else dims
            results.append(self._value(operator, own, numpy_type(types[0].elem_type)))
        node.output[:] = [each.name for each in results]
        node.name = results[0].name
        self._graph.nodes.append(node)
        return results

    def _infer(self, node: onnx.NodeProto, values: Sequence[Value], sample: int) -> list[onnx.TypeProto.Tensor]:
        types = {each.name: helper.make_tensor_type_proto(onnx_type(each.dtype), each.shape(sample)) for each in values}
        if ops.named(node.op_type).shape_of_input:
            return [types[node.input[0]].tensor_type]
        small = (each for each in values if each.name in self._graph.weights and math.prod(each.shape(0)) <= 16)
        try:
            found = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, OPSET),
                node,
                types,
                {each.name: self._graph.weights[each.name] for each in small},
            )
        except onnx.shape_inference.InferenceError as error:
            raise InvalidGraph(f"{node.op_type}: {error}") from None
        return [found[name].tensor_type for name in node.output]

    @contextlib.contextmanager
    def in_fp32(self, wanted: bool = True) -> Iterator[None]:
        """The nodes added meanwhile stay in fp32 in every precision."""
        start = len(self._graph.nodes)
        yield
        self._kept += [node.name for node in self._graph.nodes[start:] if wanted]

    def reshape(self, x: Value, *dims: Dim) -> Value:
        """A dynamic axis has to keep its place, but for one."""
        kept = [at < len(x.dims) and x.dims[at] == each for at, each in enumerate(dims)]
        target = [each if isinstance(each, int) else 0 if same else -1 for each, same in zip(dims, kept, strict=True)]
        if target.count(-1) > 1 or product(*dims) != product(*x.dims):
            raise InvalidGraph("no constant shape describes this reshape")
        return x if x.dims == dims else self("Reshape", x, np.array(target, np.int64), dims=dims)

    def transpose(self, x: Value, *order: int) -> Value:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=order)

    def exchange(self, x: Value, collective: Collective) -> Value:
        try:
            shapes = [collective.result_shape(x.shape(sample)) for sample in range(self._samples)]
        except InputError as error:
            raise InvalidGraph(str(error)) from None
        result = self._value(collective.operation, _dims_of(shapes), x.dtype)
        self._graph.nodes.append(collective.node(x.name, result.name))
        return result

    def _subgraph(self, body: Callable[..., Sequence[Value]], *inputs: Value) -> tuple[onnx.GraphProto, list[Value]]:
        outer = self._graph.nodes
        self._graph.nodes = []
        results = [self("Identity", each) for each in body(*inputs)]
        nodes = self._graph.nodes
        self._graph.nodes = outer
        ports = (
            [declaration(value.name, value.declared_shape, value.dtype) for value in side] for side in (inputs, results)
        )
        return helper.make_graph(nodes, self._name("body"), next(ports), next(ports)), results

    def _control(self, operator: str, operands: Sequence[Value], like: Value, **attributes: Any) -> Value:
        result = self._value(operator, like.dims, like.dtype)
        names = [each.name for each in operands]
        self._graph.nodes.append(helper.make_node(operator, names, [result.name], result.name, **attributes))
        return result

    def branch(self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        (first, (like,)), (second, _) = (self._subgraph(lambda side=side: [side()]) for side in (then, otherwise))
        return self._control("If", [condition], like, then_branch=first, else_branch=second)

    def loop(self, times: Value, x: Value, step: Callable[[Value], Value]) -> Value:
        ports = self._value("step", (), np.int64), self._value("going", (), bool), self._value("state", x.dims)
        body, _ = self._subgraph(lambda _, going, state: [going, step(state)], *ports)
        return self._control("Loop", [times, self.constant(True), x], x, body=body)

    def scan(self, start: Value, items: Value, step: Callable[[Value, Value], Value]) -> Value:
        """The last state, over the first axis of `items`."""
        ports = self._value("state", start.dims), self._value("item", items.dims[1:])
        body, _ = self._subgraph(lambda state, item: [step(state, item)], *ports)
        return self._control("Scan", [start, items], start, body=body, num_scan_inputs=1)

    def case(self, name: str, *outputs: Value) -> Case:
        made = {name for node in self._graph.nodes for name in node.output}
        ends = [each if each.name in made else self("Identity", each) for each in dict.fromkeys(outputs)]
        self._graph.name = name
        for value in self._inputs:
            self._graph.input(value.name, value.declared_shape, value.dtype)
        model = self._graph.model({end.name: end.declared_shape for end in ends}, {end.name: end.dtype for end in ends})
        samples = [Sample(f"sample{at}", functools.partial(self._sample, at)) for at in range(self._samples)]
        return Case(name, model, samples, keep_fp32=self._kept)

    def _sample(self, at: int) -> dict[str, np.ndarray]:
        return {value.name: np.asarray(make(at), value.dtype) for value, make in self._inputs.items()}
