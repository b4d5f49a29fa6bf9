"""The node tests that the installed onnx package generates."""

import functools
import io
import json
import warnings
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from trtconform._util.cache import Cache
from trtconform.graph.types import HALF_TYPES

_RECIPE = 2
"""Raise this when the same onnx comes to be stored differently."""
_ONE_IN = 16
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, *HALF_TYPES)


@dataclass(frozen=True)
class NodeTest:
    """A graph of one operator, with inputs and the outputs that ONNX expects."""

    name: str
    """ONNX's, without ``test_``."""
    operator: str
    """For an operator that is spelled out as its function body, with `` (expanded)``."""
    has_floats: bool
    rtol: float
    atol: float
    model_bytes: bytes = field(repr=False, compare=False)
    data_bytes: bytes = field(repr=False, compare=False)
    """A sequence of tensors: the inputs, then the outputs. Empty if one of them is no numeric tensor."""
    body_bytes: bytes = field(repr=False, compare=False)
    """The same model with the operator spelled out as ONNX defines it, if it does."""

    @property
    def op_type(self) -> str:
        """The operator's name alone."""
        return self.operator.split()[0]

    @property
    def in_sample(self) -> bool:
        """By its name alone, so that a new onnx adds to the sample and takes nothing from it."""
        return zlib.crc32(self.name.encode()) % _ONE_IN == 0

    def spelled_out(self) -> "NodeTest | None":
        """The same test with the operator's function body in its place, if it has one."""
        return replace(self, model_bytes=self.body_bytes, body_bytes=b"") if self.body_bytes else None

    def model(self) -> onnx.ModelProto:
        """A copy of its own for each caller."""
        return onnx.ModelProto.FromString(self.model_bytes)

    def data(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The inputs and the expected outputs."""
        graph = self.model().graph
        arrays = iter(map(numpy_helper.to_array, onnx.SequenceProto.FromString(self.data_bytes).tensor_values))
        inputs, outputs = ({value.name: next(arrays) for value in side} for side in (graph.input, graph.output))
        return inputs, outputs


@functools.cache
def node_tests() -> tuple[NodeTest, ...]:
    """Generating them takes seconds, so they are kept in the cache."""
    entry = Cache().fetch({"node tests": _RECIPE, "onnx": onnx.__version__, "numpy": np.__version__}, _generate)
    with zipfile.ZipFile(io.BytesIO(entry.data)) as archive:
        return tuple(
            NodeTest(
                **facts,
                model_bytes=archive.read(f"{at}.onnx"),
                data_bytes=archive.read(f"{at}.data"),
                body_bytes=archive.read(f"{at}.body"),
            )
            for at, facts in enumerate(json.loads(archive.read("index.json")))
        )


def _generate() -> memoryview:
    from onnx.backend.test.case.node import collect_testcases

    state = np.random.get_state()  # onnx seeds the global generator
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases: list[Any] = sorted(collect_testcases(None), key=lambda case: case.name)
    np.random.set_state(state)
    operators = {case.name: case.model.graph.node[0].op_type for case in cases}
    bodies = {case.name.rpartition("_expanded")[0]: case.model for case in reversed(cases)}
    buffer = io.BytesIO()
    index = []
    with zipfile.ZipFile(buffer, "w") as archive:
        for at, case in enumerate(cases):
            graph = case.model.graph
            plain, expanded, _ = case.name.rpartition("_expanded")
            spelled_out = expanded and plain in operators
            data = _data(graph, [value for side in case.data_sets[0] for value in side])
            types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
            index.append(
                {
                    "name": case.name.removeprefix("test_"),
                    "operator": f"{operators[plain]} (expanded)" if spelled_out else operators[case.name],
                    "has_floats": bool(data) and not types.isdisjoint(FLOAT_TYPES),
                    "rtol": case.rtol,
                    "atol": case.atol,
                }
            )
            archive.writestr(f"{at}.onnx", case.model.SerializeToString())
            archive.writestr(f"{at}.data", data)
            archive.writestr(f"{at}.body", bodies[case.name].SerializeToString() if case.name in bodies else b"")
        archive.writestr("index.json", json.dumps(index))
    return buffer.getbuffer()


def _data(graph: onnx.GraphProto, values: list[Any]) -> bytes:
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    if not all(types) or onnx.TensorProto.STRING in types or len(types) != len(values):
        return b""
    tensors = [
        value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value)) for value in values
    ]
    return onnx.SequenceProto(tensor_values=tensors).SerializeToString()
