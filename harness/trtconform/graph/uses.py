"""What a graph does with an input, and so which values are valid for it."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx

from trtconform.graph import walk

_REARRANGE = {
    *("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose"),
    *("Slice", "Expand", "Tile", "Split", "Gather", "Concat"),
}
"""Their results hold only values of the first input or, for Concat, of any."""
_FORGET_VALUES = {"Shape", "Size", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "ArgMax", "ArgMin"}
_INDEXING = {"Gather", "GatherElements", "ScatterElements"}
_EXACTING = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Split", "Squeeze", "Unsqueeze", "CumSum"), (1,)),
    **dict.fromkeys((*_INDEXING, "GatherND", "ScatterND", "Pad", "ReverseSequence", "CenterCropPad"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "Loop"), (0,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (4,)),
    "Slice": (1, 2, 3, 4),
    "Resize": (2, 3),
    "Range": (0, 1, 2),
    "OneHot": (1,),
    "RoiAlign": (2,),
    "RotaryEmbedding": (3,),
}
"""By operator, the inputs that are indices, sizes or counts."""


@dataclass(frozen=True)
class Use:
    tables: tuple[tuple[str, int], ...]
    """The tensors that its values index, each with the axis."""
    exacting: str | None
    """A node that takes it, or something computed from it, as a size or as an index of unknown range."""
    operators: frozenset[str]
    """Those that see its values unchanged. A divisor counts as ``Reciprocal``, a cast to bool as ``Not``."""


class Uses:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in walk.all_nodes(model.graph):
            for index, name in enumerate(node.input):
                self._readers[name].append((node, index))

    def _reached(self, name: str, through: Collection[str] | None) -> Iterator[tuple[onnx.NodeProto, int]]:
        """With `through` None, through all arithmetic on integers."""
        seen, pending = {name}, [name]
        while pending:
            for node, index in self._readers[pending.pop()]:
                yield node, index
                if through is None:
                    to_float = node.op_type == "Cast" and "INT" not in _target(node)
                    passes = not (
                        to_float or node.op_type in _FORGET_VALUES or index in _EXACTING.get(node.op_type, ())
                    )
                else:
                    passes = node.op_type in through and (index == 0 or node.op_type == "Concat")
                new = [each for each in node.output if passes and each not in seen]
                seen.update(new)
                pending += new

    def of(self, name: str, *, integer: bool) -> Use:
        direct = list(self._reached(name, _REARRANGE))
        lookups = [node for node, index in direct if node.op_type in _INDEXING and index == 1]
        exacting = (
            f"node {walk.label(node)!r} ({node.op_type})"
            for node, index in (self._reached(name, None) if integer else direct)
            if index in _EXACTING.get(node.op_type, ()) and not (index == 1 and node in lookups)
        )
        return Use(
            tuple((node.input[0], walk.attributes(node).get("axis", 0)) for node in lookups),
            next(exacting, None),
            frozenset(_operator(node, index) for node, index in direct),
        )


def _target(cast: onnx.NodeProto) -> str:
    return onnx.TensorProto.DataType.Name(walk.attributes(cast)["to"])


def _operator(node: onnx.NodeProto, index: int) -> str:
    if node.op_type in ("Div", "Mod") and index == 1:
        return "Reciprocal"
    return "Not" if node.op_type == "Cast" and _target(node) == "BOOL" else node.op_type
