"""A V2 plugin (``IPluginV2DynamicExt``), behind the methods of a V3 one."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_void_p
from typing import Any

from trtconform.backends.tensorrt.plugins import abi
from trtconform.backends.tensorrt.plugins.instance import Call, Instance, PluginTensorDesc
from trtconform.backends.tensorrt.plugins.services import Resources
from trtconform.errors import InputError
from trtconform.plugins.fields import Field
from trtconform.plugins.plugin import Identity

_METHODS = (
    *("getTensorRTVersion", "getPluginType", "getPluginVersion", "getNbOutputs", "static getOutputDimensions"),
    *("supportsFormat", "configureWithFormat", "initialize", "terminate", "static getWorkspaceSize", "static enqueue"),
    *("getSerializationSize", "serialize", "destroy", "clone", "setPluginNamespace", "getPluginNamespace"),
    *("destructor", "deleting destructor", "getOutputDataType", "isOutputBroadcast", "canBroadcastInput"),
    *("static configurePlugin", "attachToContext", "detachFromContext", "getOutputDimensions"),
    *("supportsFormatCombination", "configurePlugin", "getWorkspaceSize", "enqueue"),
)
"""In the order of the virtual table, up to TensorRT 10."""
_WITHOUT_BROADCAST = tuple(name for name in _METHODS if "Broadcast" not in name)
_DYNAMIC_EXT = 3
_GUARD = b"\xa5" * 4096


class V2Instance(Instance):
    """Its serialized bytes stand as one field. It has one tactic, and aliases nothing."""

    can_alias = False

    def _check_interface(self) -> None:
        version = abi.call(self.address, 0, c_int32)
        if (version >> 24) & 0x3F != _DYNAMIC_EXT:
            raise InputError(
                f"{self.identity} is a V2 plugin of fixed shapes, and only an IPluginV2DynamicExt or an IPluginV3 can "
                "be driven from outside an engine. Check it in a model, with a TensorRT that takes it."
            )
        headers = version & 0xFFFFFF  # 8601 for 8.6.1, 101600 for 10.16, and 10601 for TensorRT-RTX 1.6.1
        self._methods = _METHODS if headers < 10_000 or 100_000 <= headers < 110_000 else _WITHOUT_BROADCAST
        self._initialized = False
        self._attached = False
        self._namespace = self.identity.namespace.encode()  # many plugins keep only the pointer
        self._call("setPluginNamespace", None, self._namespace)

    def _call(self, method: str, result: Any, *arguments: Any) -> Any:
        self._require(self.address, "was used after it was destroyed")
        return abi.call(self.address, self._methods.index(method), result, *arguments)

    def own_identity(self) -> Identity:
        texts = [self._call(method, c_char_p) or b"" for method in ("getPluginType", "getPluginVersion")]
        return Identity(texts[0].decode(errors="replace"), texts[1].decode(errors="replace"), self.identity.namespace)

    def clone(self) -> Instance:
        return self._copy(self._call("clone", c_void_p), "clone", self._resources)

    def destroy(self) -> None:
        if not self.address:
            return
        if self._attached:
            self._call("detachFromContext", None)
        if self._initialized:
            self._call("terminate", None)
        self._call("destroy", None)
        self.address = 0

    def output_count(self) -> int:
        count = self._call("getNbOutputs", c_int32)
        self._require(count > 0, "num_outputs is not set")
        return count

    def _fill_types(self, results: Any, inputs: Any) -> int:
        results[:] = [self._call("getOutputDataType", c_int32, at, inputs, len(inputs)) for at in range(len(results))]
        return 0

    def _fill_shapes(self, results: Any, inputs: Any, shape_inputs: Any, builder: Any) -> int:
        if shape_inputs:
            raise InputError(f"{self.identity} is a V2 plugin, which can have no shape inputs. Leave them out.")
        for at in range(len(results)):
            results[at] = self._call("getOutputDimensions", abi.DimsExprs, at, inputs, len(inputs), builder)
        return 0

    def accepts(self, inputs: Sequence[PluginTensorDesc], outputs: Sequence[PluginTensorDesc]) -> bool:
        descs = abi.array(abi.TensorDesc, [tensor.dynamic().desc for tensor in (*inputs, *outputs)])
        counts = (len(inputs), len(outputs))
        return all(self._call("supportsFormatCombination", c_bool, at, descs, *counts) for at in range(len(descs)))

    def aliased_inputs(self, count: int) -> list[int]:
        return [-1] * self.output_count()

    def configure(self, inputs: Sequence[PluginTensorDesc], outputs: Sequence[PluginTensorDesc]) -> int:
        self._configure([tensor.dynamic() for tensor in inputs], [tensor.dynamic() for tensor in outputs])
        largest_inputs = abi.array(abi.TensorDesc, [tensor.at(tensor.span.max) for tensor in inputs])
        largest_outputs = abi.array(abi.TensorDesc, [tensor.at(tensor.span.max) for tensor in outputs])
        return self._call("getWorkspaceSize", c_size_t, largest_inputs, len(inputs), largest_outputs, len(outputs))

    def _configure(self, inputs: Sequence[abi.DynamicTensorDesc], outputs: Sequence[abi.DynamicTensorDesc]) -> None:
        sides = [abi.array(abi.DynamicTensorDesc, side) for side in (inputs, outputs)]
        self._call("configurePlugin", None, sides[0], len(inputs), sides[1], len(outputs))

    def tactics(self) -> list[int]:
        return [0]

    def serialize(self) -> list[Field]:
        size = self._call("getSerializationSize", c_size_t)
        memory = ctypes.create_string_buffer(bytes(size) + _GUARD, size + len(_GUARD))
        self._call("serialize", None, memory)
        self._require(memory.raw[size:] == _GUARD, f"serialize wrote more than the {size:,} bytes that it asked for")
        return [Field("its bytes", "UNKNOWN", size, memory.raw[:size])]

    def attach(self, resources: Resources) -> Instance:
        """TensorRT initializes the engine's plugin, and not the clone that a context gets."""
        if not self._initialized:
            self._require(not self._call("initialize", c_int32), "initialize failed")
            self._initialized = True
        attached = self._copy(self._call("clone", c_void_p), "clone", resources)
        assert isinstance(attached, V2Instance)
        attached._call("attachToContext", None, None, None, c_void_p(resources.allocator))
        attached._attached = True
        return attached

    def set_tactic(self, tactic: int) -> None:
        return

    def on_shape_change(self, call: Call) -> None:
        self._configure(*([tensor.dynamic(shape) for tensor, shape, _ in side] for side in call.sides))

    def enqueue(self, call: Call, stream: int) -> None:
        failed = self._call("enqueue", c_int32, call.inputs, call.outputs, *call.addresses, c_void_p(stream))
        self._require(not failed, "enqueue failed")
