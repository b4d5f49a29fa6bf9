"""Reading what TensorRT's engine inspector says of an engine's kernels. This needs no TensorRT."""

import json
import re
from collections.abc import Mapping

import numpy as np

from trtconform.model.recording import KernelTrace

_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|$)")


def read_kernels(description: str, tensors: Mapping[str, np.ndarray]) -> list[KernelTrace]:
    """From the inspector's detailed JSON, and the debug tensors by name. Kernels that wrote none are left in."""
    kernels = []
    for layer in json.loads(description)["Layers"]:
        written = [output["Name"] for output in layer.get("Outputs", ())]
        nodes = _NODE.findall(layer.get("Metadata", ""))
        kernels.append(KernelTrace(layer["Name"], nodes, {name: tensors[name] for name in written if name in tensors}))
    return kernels
