"""Opening a user's ONNX file."""

import os
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from trtconform.errors import InputError
from trtconform.files import open_error

ModelSource = onnx.ModelProto | str | os.PathLike[str]


def load_model(source: ModelSource) -> onnx.ModelProto:
    """The model with its weights loaded and its local functions inlined."""
    model = source if isinstance(source, onnx.ModelProto) else _read(Path(source))
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _read(path: Path) -> onnx.ModelProto:
    if problem := open_error(path):
        raise InputError(problem)
    try:
        model = onnx.load(path, format="protobuf")
    except DecodeError:
        raise InputError(f"{path} is truncated or is not an ONNX model. Export or copy it again.") from None
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise InputError(f"cannot load the weights of {path}: {error} Keep them beside the model.") from None
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} has no outputs or no opset, so it is not a whole ONNX model. Export it again.")
    return model
