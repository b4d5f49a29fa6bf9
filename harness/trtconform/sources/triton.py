"""The models of a Triton repository, with the shapes that their config.pbtxt gives."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format  # type: ignore[import-untyped]

from trtconform._util.files import as_text, read_text
from trtconform.errors import InputError
from trtconform.graph.input_axes import Axis, InputAxes

_CONFIG = "config.pbtxt"
_FILE = "model.onnx"
_MOST_BYTES = 1 << 24
_LIST_WITHOUT_COLON = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*)|(?<=\w)(?=\s*\[)""")
"""Outside strings and comments. protobuf skips an unknown list, as in ``output [``, only if it has a colon."""
_SCHEMA = """
name: "config.proto"
message_type {
  name: "Config"
  field { number: 1 name: "max_batch_size" type: TYPE_INT32 }
  field { number: 2 name: "default_model_filename" type: TYPE_STRING }
  field { number: 3 name: "input" type_name: "Input" label: LABEL_REPEATED }
  field { number: 4 name: "dynamic_batching" type_name: "Batching" }
}
message_type {
  name: "Input"
  field { number: 1 name: "name" type: TYPE_STRING }
  field { number: 2 name: "dims" type: TYPE_INT64 label: LABEL_REPEATED }
  field { number: 3 name: "reshape" type_name: "Reshape" }
}
message_type { name: "Reshape" field { number: 1 name: "shape" type: TYPE_INT64 label: LABEL_REPEATED } }
message_type {
  name: "Batching"
  field { number: 1 name: "preferred_batch_size" type: TYPE_INT32 label: LABEL_REPEATED }
}
"""
"""The part of Triton's ModelConfig that is read."""


@dataclass(frozen=True)
class ServedModel:
    """A model's folder in a repository: ``NAME/config.pbtxt``, and ``NAME/VERSION/model.onnx``."""

    folder: Path

    @property
    def name(self) -> str:
        """That of its folder."""
        return as_text(self.folder.resolve().name)

    @functools.cached_property
    def _config(self) -> Any:
        """Empty if there is no file, or an empty one: Triton then takes all from the model."""
        path = self.folder / _CONFIG
        text = read_text(path, _MOST_BYTES) if path.exists() and path.stat().st_size else ""
        text = _LIST_WITHOUT_COLON.sub(lambda match: match[1] or ":", text)
        try:
            return text_format.Parse(text, _config_type()(), allow_unknown_field=True)
        except text_format.ParseError as error:
            raise InputError(f"{path} is not a model configuration: {str(error)[:200]} Correct it.") from None

    def onnx_file(self) -> Path | None:
        """That of the latest version. None for a model of another kind, such as an ensemble or a plan."""
        versions = _versions(self.folder)
        if not versions:
            return None
        path = versions[-1] / (self._config.default_model_filename or _FILE)
        path = path / _FILE if path.is_dir() else path  # with external weights, a model may be a folder
        return path if path.suffix.lower() == ".onnx" and path.exists() else None

    def shapes(self) -> dict[str, list[list[int]]]:
        """For each input that the configuration lists, its smallest, optimal and largest shape. An open size is -1."""
        found = {}
        for port in self._config.input:
            dims = port.reshape.shape if port.HasField("reshape") else port.dims
            found[port.name] = [[*(span[end] for span in self._batch()), *dims] for end in range(3)]
        return found

    def _batch(self) -> list[list[int]]:
        """The range of the batch axis, if there is one."""
        most = self._config.max_batch_size
        usual = min(self._config.dynamic_batching.preferred_batch_size, default=(most + 1) // 2)
        return [[1, usual, most]] if most > 0 else []

    def ranges(self, axes: InputAxes) -> dict[str, list[int]]:
        """By dynamic axis of the model, the min, opt and max that the configuration gives. A dim of -1 gives none."""
        batch = self._batch()
        shapes = {name: batch + [[-1] * 3] * (len(own) - len(batch)) for name, own in axes.of.items()}
        for name, listed in self.shapes().items():
            if name not in axes.of:
                raise self._misfit(f"an input {name!r}, and the model has {', '.join(map(repr, axes.of))}")
            shapes[name] = [list(span) for span in zip(*listed, strict=True)]
        found: dict[str, list[int]] = {}
        for name, spans in shapes.items():
            own = axes.of[name]
            if len(own) != len(spans) or not all(map(_fits, own, spans)):
                raise self._misfit(f"shapes up to {[span[2] for span in spans]} for {name!r}, and the model has {own}")
            found |= {
                str(axis): span for axis, span in zip(own, spans, strict=True) if axis in axes.names and span[0] >= 0
            }
        return found

    def _misfit(self, what: str) -> InputError:
        return InputError(f"{self.folder / _CONFIG} has {what}. Make them agree.")


def models_in(folder: Path) -> list[ServedModel]:
    """Those of a repository, or the one whose own folder this is."""
    try:
        folders = [folder] if _is_model(folder) else sorted(filter(_is_model, folder.iterdir()))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Check the path.") from None
    return list(map(ServedModel, folders))


def served_name(model: Path) -> str | None:
    """The name under which Triton serves this file, if it is the model.onnx of a repository."""
    version = model.absolute().parent
    if model.name == _FILE and version.name.isdecimal() and (version.parent / _CONFIG).is_file():
        return ServedModel(version.parent).name
    return None


def _is_model(folder: Path) -> bool:
    return folder.is_dir() and ((folder / _CONFIG).is_file() or bool(_versions(folder)))


def _versions(folder: Path) -> list[Path]:
    numbered = [path for path in folder.iterdir() if path.name.isdecimal() and path.is_dir()]
    return sorted(numbered, key=lambda path: int(path.name))


def _fits(axis: Axis, span: list[int]) -> bool:
    return isinstance(axis, str) or set(span) <= {axis, -1}


@functools.cache
def _config_type() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))
