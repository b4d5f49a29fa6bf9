"""Giving a graph to TensorRT's ONNX parser."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform.graph import packing, saving


def parse(parser: Any, model: ir.Model) -> tuple[bool, list[np.ndarray]]:
    """Whether the parser took the graph, and the weights that it points to. They must outlive the build.

    From TensorRT 10.13 on, large weights are handed over where they are, with no copy in a message or a file.
    """
    weights = packing.large_weights(model)
    if not weights or not hasattr(parser, "load_initializer"):
        with saving.serialized(model) as source:
            return parser.parse(source) if isinstance(source, bytes) else parser.parse_from_file(source), []
    held = {name: packing.raw(tensor) for name, tensor in weights.items()}
    parsed = (
        parser.load_model_proto(packing.without(model, weights).SerializeToString())
        and all(parser.load_initializer(name, raw.ctypes.data, raw.nbytes) for name, raw in held.items())
        and parser.parse_model_proto()
    )
    return parsed, list(held.values())
