"""What is known of a graph's tensors in all the samples of a case."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from trtconform._util import tensors
from trtconform.graph import walk
from trtconform.graph.shapes import Shapes
from trtconform.graph.signature import Shape
from trtconform.graph.types import Types, element_types


class SampledShapes:
    """Nothing is inferred before it is asked for."""

    def __init__(self, model: ir.Model, samples: Sequence[tensors.Tensors]) -> None:
        self.model = model
        self._samples = samples

    @functools.cached_property
    def types(self) -> Types:
        return element_types(self.model)

    @functools.cached_property
    def _shapes(self) -> list[Shapes]:
        """From the inputs' shapes alone: their values are those of one sample only."""
        given = [tensors.shapes(sample) for sample in self._samples]
        declared = {
            walk.name_of(value): value.shape.numpy()
            for value in walk.real_inputs(self.model.graph)
            if value.shape is not None and value.shape.is_static()
        }
        return [Shapes(self.model, own) for own in given or [declared]]

    def of(self, value: ir.Value | None) -> list[Shape]:
        """A tensor's shape in each sample, in their order. Empty unless it is known in all."""
        found = [shapes.by_name.get(walk.name_of(value)) for shapes in self._shapes]
        return [] if None in found else [shape for shape in found if shape is not None]

    def rank(self, value: ir.Value | None) -> int | None:
        """None if it is not known, or not the same in all samples."""
        ranks = set(map(len, self.of(value)))
        return ranks.pop() if len(ranks) == 1 else None

    def varies(self, value: ir.Value | None) -> bool:
        """Whether it is known to have several shapes."""
        return len(set(self.of(value))) > 1

    def integers(self, node: ir.Node, index: int, attribute: str = "") -> list[int] | None:
        """As `Shapes.integers`, if they are the same in all samples."""
        first, *others = (shapes.integers(node, index, attribute) for shapes in self._shapes)
        return first if all(other == first for other in others) else None
