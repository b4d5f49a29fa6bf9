"""Adding small errors to an emulation, of sizes that are given as further inputs. With sizes of 0 nothing changes."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.editing import Names, NewNodes, redirect
from trtconform.graph.types import FLOAT, HALF_TYPES, Types, numpy_type
from trtconform.graph.widen import LABEL
from trtconform.ops.noise import Approximation

_MOST_OF_A_ROUNDING = 2.0**-8
"""A reciprocal that is further off has overflowed or underflowed, which is not allowed for."""


@dataclass(frozen=True)
class Site:
    """One place with an error. It is ``amplitude * sin(frequency * (1 + log|x|))``, which looks random."""

    label: str
    dtype: ir.DataType
    """The type that the model declares there."""
    amplitude: str
    """This and the next two are the names of scalar inputs."""
    frequency: str
    gain: str | None
    """A product's operand is multiplied by this plus the error. A function has none: the error is added to it."""
    grid: str | None = None
    """A half result is multiplied by this before it is rounded, and divided by it after: it rounds to other values."""
    coarseness: str | None = None
    """An fp16 result is first rounded this many times more coarsely than fp32 rounds it."""
    taps: str | None = None
    """A half filter is multiplied by this input, of the shape `filter_shape`. That shows in a picture's flat regions,
    where all values of the other operand are equal, and so get the same error."""
    filter_shape: tuple[int, ...] = ()
    after_softmax: bool = False
    approximation: Approximation | None = None
    """None at a product."""


@dataclass
class Perturber:
    """Give it to `emulate`, and it collects the sites."""

    sites: list[Site] = field(default_factory=list)
    reciprocals: ir.Value | None = None
    """A scalar input. At 1, each division by a half constant is a product with its rounded reciprocal."""

    def __call__(self, emulation: ir.Model, node: ir.Node, types: Types, names: Names) -> None:
        dtype = types.get(node.inputs[0]) if node.inputs and node.inputs[0] else None
        if node.domain or dtype not in (FLOAT, *HALF_TYPES):
            return
        op = NewNodes(lambda: names.fresh("perturbed"))

        def scalar(role: str) -> ir.Value:
            value = ir.val(names.fresh(f"perturbed/{len(self.sites)}/{role}"), FLOAT, [])
            emulation.graph.inputs.append(value)
            return value

        def error(x: ir.Value, gain: ir.Value | None) -> ir.Value:
            amplitude = scalar("amplitude")
            frequency = scalar("frequency")
            inputs = (walk.name_of(amplitude), walk.name_of(frequency), gain.name if gain else None)
            self.sites.append(Site(node.meta[LABEL], dtype, *inputs))
            size = op("Min", op("Max", op("Abs", x), op.constant(1e-30)), op.constant(1e30))
            phase = op("Mul", op("Add", op("Log", size), op.constant(1.0)), frequency)
            return op("Mul", op("Sin", phase), amplitude)

        info = ops.of(node)
        if info.perturbed:
            for index in info.perturbed:
                x = node.inputs[index]
                assert x is not None
                gain = scalar("gain")
                moved = op("Mul", x, op("Add", error(x, gain), gain))
                self.sites[-1] = replace(self.sites[-1], after_softmax=_comes_from_softmax(x))
                types[moved] = dtype
                node.replace_input_with(index, moved)
            if dtype in HALF_TYPES and (shape := _filter_shape(node)):
                taps = ir.val(names.fresh(f"perturbed/{len(self.sites)}/taps"), FLOAT, shape)
                emulation.graph.inputs.append(taps)
                self.sites[-1] = replace(self.sites[-1], taps=taps.name, filter_shape=shape)
                node.replace_input_with(1, op("Mul", walk.reads(node)[1], taps))
            node.prepend(op)
            if types.get(node.outputs[0]) in HALF_TYPES:
                grid = scalar("grid")
                self.sites[-1] = replace(self.sites[-1], grid=grid.name)
                (narrowed,) = node.outputs[0].consumers()
                (widened,) = narrowed.outputs[0].consumers()
                result = node.outputs[0]
                if types[result] == ir.DataType.FLOAT16:
                    coarseness = scalar("coarseness")
                    self.sites[-1] = replace(self.sites[-1], coarseness=coarseness.name)
                    result = _coarsened(result, coarseness, names)
                redirect(result, names, "Mul", result, grid)
                types[redirect(widened.outputs[0], names, "Div", widened.outputs[0], grid)] = dtype
        elif node.op_type == "Div" and dtype in HALF_TYPES:
            self._by_the_reciprocal(emulation, node, types, names)
        elif info.approximation and (approximation := info.approximation(node, dtype)):
            x = walk.reads(node)[0]
            change = error(x, None)
            if approximation.envelope:
                change = op("Mul", change, approximation.envelope(op, x))
            self.sites[-1] = replace(self.sites[-1], approximation=approximation)
            node.prepend(op)
            types[redirect(node.outputs[0], names, "Add", node.outputs[0], change)] = dtype

    def _by_the_reciprocal(self, emulation: ir.Model, node: ir.Node, types: Types, names: Names) -> None:
        x = walk.reads(node)[0]
        constant = ir.convenience.get_const_tensor(walk.reads(node)[-1])
        if constant is None:
            return
        values = constant.numpy().astype(np.float64)
        with np.errstate(all="ignore"):
            errors = np.asarray(1 / values).astype(numpy_type(types[x])).astype(np.float64) * values - 1
        errors = np.where(np.abs(errors) < _MOST_OF_A_ROUNDING, errors, 0).astype(np.float32)
        if not errors.any():
            return
        if self.reciprocals is None:
            self.reciprocals = ir.val(names.fresh("perturbed/reciprocals"), FLOAT, [])
            emulation.graph.inputs.append(self.reciprocals)
        op = NewNodes(lambda: names.fresh("reciprocal"))
        factor = op("Add", op("Mul", op.constant(errors), self.reciprocals), op.constant(1.0))
        node.replace_input_with(0, moved := op("Mul", x, factor))
        types[moved] = types[x]
        node.prepend(op)


def _filter_shape(node: ir.Node) -> tuple[int, ...]:
    """For a convolution whose filter is a constant, and has several positions."""
    weights = ir.convenience.get_const_tensor(walk.reads(node)[1]) if ops.of(node).channels else None
    shape = () if weights is None else tuple(weights.shape.numpy()[2:])
    return shape if math.prod(shape) > 1 else ()


def _coarsened(result: ir.Value, factor: ir.Value, names: Names) -> ir.Value:
    """Veltkamp's split: with c = x * factor, c - (c - x) is x with the rounding error of c."""
    op = NewNodes(lambda: names.fresh("coarse"))
    readers = result.uses()
    scaled = op("Mul", result, factor)
    coarse = op("Sub", scaled, op("Sub", scaled, result))
    for reader, index in readers:
        reader.replace_input_with(index, coarse)
    producer = result.producer()
    assert producer is not None
    producer.append(op)
    return coarse


def _comes_from_softmax(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type == "Cast":
        return _comes_from_softmax(walk.reads(node)[0])
    return node is not None and node.op_type == "Softmax"
