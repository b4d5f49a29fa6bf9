"""A plugin's creator, of either generation."""

from collections.abc import Mapping, Sequence
from ctypes import byref, c_size_t, c_void_p
from dataclasses import replace
from typing import Any

from trtconform.backends.tensorrt.plugins import abi, fields
from trtconform.backends.tensorrt.plugins.instance import Instance
from trtconform.backends.tensorrt.plugins.v2 import V2Instance
from trtconform.errors import InputError
from trtconform.plugins.fields import Field
from trtconform.plugins.plugin import Identity
from trtconform.target.compat import trt


def is_v2(native: Any) -> bool:
    """Whether a creator makes V2 plugins."""
    return isinstance(native, trt.IPluginCreator)


class Creator:
    """A plugin creator, called as TensorRT calls it."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self.identity = Identity(native.name, native.plugin_version, native.plugin_namespace)
        if not (is_v2(native) or isinstance(native, trt.IPluginCreatorV3One)):
            raise InputError(
                f"{self.identity} is a plugin of tensorrt.plugin, which cannot be driven from outside an engine. "
                "Check it in a model, with a TensorRT that builds plugins."
            )

    def _call(self, slot: int, *arguments: Any) -> int | None:
        return abi.call(abi.address_of(self.native), slot, c_void_p, *arguments)

    def fields_from(self, values: Mapping[str, Any]) -> list[Field]:
        """As TensorRT's parser does, this passes only the fields that the creator names."""
        named = fields.from_raw(lambda: self._call(6 if is_v2(self.native) else 5), with_data=False) or []
        given = [(field.name, values[field.name]) for field in named if field.name in values]
        return [
            replace(value, name=name) if isinstance(value, Field) else Field.of(name, value) for name, value in given
        ]

    def create(self, layer: str, given: Sequence[Field], phase: str) -> Instance:
        """In the phase ``RUNTIME``, the fields are those that a plugin has serialized."""
        if not is_v2(self.native):
            made = self._call(4, layer.encode(), byref(fields.to_raw(given)), int(getattr(trt.TensorRTPhase, phase)))
            return Instance(made, self.identity, f"create_plugin, in the {phase} phase,")
        if phase == "BUILD":
            made = self._call(7, layer.encode(), byref(fields.to_raw(given)))
            return V2Instance(made, self.identity, "create_plugin")
        (serialized,) = given
        made = self._call(8, layer.encode(), serialized.data, c_size_t(len(serialized.data)))
        return V2Instance(made, self.identity, "deserialize_plugin")
