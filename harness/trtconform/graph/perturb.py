"""Adding small errors to an emulation, of sizes that are given as further inputs. With sizes of 0 nothing changes."""

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from trtconform import ops
from trtconform.graph import walk
from trtconform.graph.editing import Names, NewNodes, redirect
from trtconform.graph.types import FLOAT, HALF_TYPES, Types
from trtconform.ops.noise import Approximation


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
    after_softmax: bool = False
    approximation: Approximation | None = None
    """None at a product."""


@dataclass
class Perturber:
    """Give it to `emulate`, and it collects the sites."""

    sites: list[Site] = field(default_factory=list)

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
            self.sites.append(Site(walk.label(node), dtype, *inputs))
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
            node.prepend(op)
            if types.get(node.outputs[0]) in HALF_TYPES:
                grid = scalar("grid")
                self.sites[-1] = replace(self.sites[-1], grid=grid.name)
                (narrowed,) = node.outputs[0].consumers()
                (widened,) = narrowed.outputs[0].consumers()
                redirect(node.outputs[0], names, "Mul", node.outputs[0], grid)
                types[redirect(widened.outputs[0], names, "Div", widened.outputs[0], grid)] = dtype
        elif info.approximation and (approximation := info.approximation(node, dtype)):
            x = walk.reads(node)[0]
            change = error(x, None)
            if approximation.envelope:
                change = op("Mul", change, approximation.envelope(op, x))
            self.sites[-1] = replace(self.sites[-1], approximation=approximation)
            node.prepend(op)
            types[redirect(node.outputs[0], names, "Add", node.outputs[0], change)] = dtype


def _comes_from_softmax(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type == "Cast":
        return _comes_from_softmax(walk.reads(node)[0])
    return node is not None and node.op_type == "Softmax"
