"""What all patterns share: their choices, and the forms in which they take a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from trtconform.tools.fuzz.sampled_graph import Dim, InvalidGraph, SampledGraph, Value, product


class Pick(Protocol):
    """Makes one named choice among options, of which the first is the plainest."""

    def __call__(self, name: str, *options: Any) -> Any:
        """One of the options, of which the first is the plainest."""


@dataclass(frozen=True)
class Context:
    """What a pattern is built with: the graph, and the choices of the pattern and of the whole graph."""

    g: SampledGraph
    pick: Pick
    """The pattern's own choices."""
    shared: Pick
    """The choices of the whole graph."""
    ranks: int

    def _size(self, axis: str, size: int) -> Dim:
        if self.shared("dynamic", "nothing", "nothing", "nothing", "batch", "sizes", "all") not in (axis, "all"):
            return size
        if axis == "batch":
            return self.varying(1, 2, size + 2)
        return self.varying(self.shared("least", 2, 1), 4, size + 4)

    def varying(self, *sizes: int) -> Dim:
        """All axes rise together or fall together, so that the corners of the profile are samples, and so valid."""
        return sizes if self.shared("order", "rising", "falling") == "rising" else sizes[::-1]

    def batch(self) -> Dim:
        return self._size("batch", self.shared("batch", 2, 1, 3, 8))

    def length(self) -> Dim:
        return self._size("sizes", self.shared("length", 16, 1, 7, 64, 129, 300))

    def width(self) -> int:
        return self.shared("width", 32, 1, 3, 8, 24, 64, 130)

    def any_form(self, x: Value | None) -> Value:
        if x is None and self.shared("form", "tokens", "image") == "image":
            return self.image(x)
        return self.tokens(x) if x is None or len(x.dims) < 2 else x

    def tokens(self, x: Value | None) -> Value:
        """As [batch, length, width], with a fixed width."""
        if x is None:
            return self.g.input(self.batch(), self.length(), self.width())
        if len(x.dims) < 3:
            x = self.g("Unsqueeze", x, list(range(3 - len(x.dims))))
        if len(x.dims) > 3:
            x = self.g.transpose(self.g.reshape(x, *x.dims[:2], product(*x.dims[2:])), 0, 2, 1)
        return self._fixed_at(x, 2)

    def image(self, x: Value | None) -> Value:
        """As [batch, channels, height, width], with fixed channels."""
        if x is None:
            sides = (self.shared(name, 8, 1, 5, 16, 33) for name in ("rows", "columns"))
            return self.g.input(self.batch(), self.width(), *(self._size("sizes", each) for each in sides))
        if len(x.dims) != 4:
            x = self.g.transpose(self.tokens(x), 0, 2, 1)
            rows = 4 if isinstance(x.dims[2], int) and x.dims[2] % 4 == 0 else 1
            x = self.g.reshape(x, *x.dims[:2], rows, x.dims[2] // rows if isinstance(x.dims[2], int) else x.dims[2])
        return self._fixed_at(x, 1)

    def _fixed_at(self, x: Value, place: int) -> Value:
        order = list(range(len(x.dims)))
        for axis in (place, *reversed(order)):
            if isinstance(x.dims[axis], int):
                order[place] = axis
                order[axis] = place
                return self.g.transpose(x, *order)
        raise InvalidGraph("every axis is dynamic")

    def axis(self, x: Value, name: str = "axis") -> int:
        return self.pick(name, *range(-1, -len(x.dims) - 1, -1))

    def activation(self, x: Value) -> Value:
        kind = self.pick("activation", "none", "Relu", "Gelu", "silu", "Tanh", "LeakyRelu", "relu6", "HardSwish", "erf")
        g = self.g
        if kind == "silu":
            return g("Mul", x, g("Sigmoid", x))
        if kind == "erf":
            return g("Mul", g("Mul", x, 0.5), g("Add", g("Erf", g("Div", x, 2**0.5)), 1.0))
        return x if kind == "none" else g("Clip", x, 0.0, 6.0) if kind == "relu6" else g(kind, x)


Pattern = Callable[[Context, Value | None], Value]


def smallest(dim: Dim) -> int:
    return dim if isinstance(dim, int) else min(dim)
