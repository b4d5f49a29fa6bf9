"""The plan of a graph that is cut at its plugins: a zip file of TensorRT's plans, and of what stands between them."""

import dataclasses
import io
import json
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from trtconform.backends.tensorrt.plugins.instance import PluginTensorDesc
from trtconform.graph.signature import ShapeRange
from trtconform.plugins.fields import Field
from trtconform.plugins.plugin import Identity


@dataclass(frozen=True)
class EnginePartition:
    """One of TensorRT's plans."""

    plan: memoryview
    has_collectives: bool


@dataclass(frozen=True)
class PluginPartition:
    """A plugin between engines, as its build phase left it."""

    identity: Identity
    layer: str
    inputs: list[str]
    outputs: list[str]
    slots: list[list[PluginTensorDesc]]
    """For each profile: the inputs, then the outputs."""
    given: list[Field]
    """From the node's attributes."""
    fields: list[Field]
    """What the plugin gave to be serialized."""
    aliased: list[int]
    workspace: int
    tactic: int


@dataclass(frozen=True)
class PartitionedPlan:
    """The partitions in order, and the weights that are used outside any engine."""

    steps: list[EnginePartition | PluginPartition]
    weights: dict[str, np.ndarray]

    def pack(self) -> memoryview:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:

            def store(data: bytes | memoryview) -> str:
                archive.writestr(name := f"{len(archive.filelist)}.bin", data)
                return name

            steps = [
                {"plan": store(step.plan), "has_collectives": step.has_collectives}
                if isinstance(step, EnginePartition)
                else dataclasses.asdict(step)
                for step in self.steps
            ]
            weights = [numpy_helper.from_array(array, name).SerializeToString() for name, array in self.weights.items()]
            content = {"steps": steps, "weights": weights}
            text = json.dumps(content, default=store)
            archive.writestr("pieces.json", text)
        return buffer.getbuffer()

    @classmethod
    def unpack(cls, plan: memoryview) -> "PartitionedPlan":
        with zipfile.ZipFile(io.BytesIO(plan)) as archive:
            content = json.loads(archive.read("pieces.json"))
            tensors = [onnx.TensorProto.FromString(archive.read(name)) for name in content["weights"]]
            weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
            return cls([_step(each, archive) for each in content["steps"]], weights)


def _step(entry: dict[str, Any], archive: zipfile.ZipFile) -> EnginePartition | PluginPartition:
    if "plan" in entry:
        return EnginePartition(memoryview(archive.read(entry["plan"])), entry["has_collectives"])
    slots = [
        [
            PluginTensorDesc(each["type"], ShapeRange(**each["span"]), tuple(each["fixed"]), each["format"])
            for each in profile
        ]
        for profile in entry["slots"]
    ]
    fields = {
        key: [Field(**each | {"data": archive.read(each["data"])}) for each in entry[key]]
        for key in ("given", "fields")
    }
    entry.update(fields, identity=Identity(*entry["identity"]), slots=slots)
    return PluginPartition(**entry)
