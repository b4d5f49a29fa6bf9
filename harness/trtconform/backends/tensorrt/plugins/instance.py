"""One V3 plugin object, with a method for each step of its life cycle."""

from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from trtconform.backends.tensorrt.plugins import abi, fields
from trtconform.backends.tensorrt.plugins.services import Resources, Sizes, UpperBound
from trtconform.errors import PluginError
from trtconform.graph.signature import Shape, ShapeRange
from trtconform.plugins.fields import Field
from trtconform.plugins.plugin import Identity
from trtconform.target.compat import trt

_CAPABILITIES = ("CORE", "BUILD", "RUNTIME")
ShapeInput = tuple[Sequence[int], Sequence[bool]]
"""The values of an input that is a shape, and for each whether it is known when building."""


@dataclass(frozen=True)
class PluginTensorDesc:
    """An input or output of a plugin, over one profile."""

    type: str
    """The name of a ``trt.DataType``."""
    span: ShapeRange
    fixed: tuple[bool, ...]
    """For each axis, whether its size is known when building."""
    format: str = "LINEAR"

    @classmethod
    def over(cls, kind: str, shapes: Sequence[Shape], usual: Shape) -> "PluginTensorDesc":
        axes = list(zip(*shapes, strict=True))
        low = tuple(0 if isinstance(sizes[0], UpperBound) else min(sizes) for sizes in axes)
        high = tuple(map(max, axes))
        return cls(kind, ShapeRange(low, usual, high), tuple(map(int.__eq__, low, high)))

    def at(self, shape: Sequence[int]) -> abi.TensorDesc:
        kind = getattr(trt.DataType, self.type)
        layout = getattr(trt.TensorFormat, self.format)
        return abi.TensorDesc(abi.Dims.of(shape), int(kind), int(layout), 1.0)

    def dynamic(self, shape: Sequence[int] | None = None) -> abi.DynamicTensorDesc:
        """Without a shape it is as when building, with -1 for each size that varies."""
        if shape is None:
            shape = [size if fixed else -1 for size, fixed in zip(self.span.opt, self.fixed, strict=True)]
        return abi.DynamicTensorDesc(self.at(shape), *map(abi.Dims.of, (self.span.min, self.span.max, self.span.opt)))


class Instance:
    """A plugin, called as TensorRT calls it."""

    can_alias = True

    def __init__(self, address: int | None, identity: Identity, made_by: str, resources: object = None) -> None:
        self.identity = identity
        self._resources = resources
        self._require(address, f"{made_by} returned no plugin")
        self.address = address or 0
        self._capabilities: dict[str, int] = {}
        self._check_interface()

    def _check_interface(self) -> None:
        self._capability("CORE")

    def _require(self, succeeded: object, problem: str) -> None:
        if not succeeded:
            raise PluginError(f"plugin {self.identity}: {problem}. If it raised, the exception is on stderr.")

    def _capability(self, kind: str) -> int:
        self._require(self.address, "was used after it was destroyed")
        if kind not in self._capabilities:
            found = abi.call(self.address, 4, c_void_p, _CAPABILITIES.index(kind))
            right = found and abi.interface(found)[0] == f"PLUGIN_V3ONE_{kind}"
            self._require(right, f"get_capability_interface returned no {kind} interface")
            self._capabilities[kind] = found
        return self._capabilities[kind]

    def _build(self, slot: int, result: Any, *arguments: Any) -> Any:
        return abi.call(self._capability("BUILD"), slot, result, *arguments)

    def _runtime(self, slot: int, result: Any, *arguments: Any) -> Any:
        return abi.call(self._capability("RUNTIME"), slot, result, *arguments)

    def own_identity(self) -> Identity:
        texts = [abi.call(self._capability("CORE"), slot, c_char_p) or b"" for slot in (4, 5, 6)]
        return Identity(*(each.decode(errors="replace") for each in texts))

    def clone(self) -> "Instance":
        return self._copy(abi.call(self.address, 5, c_void_p), "clone", self._resources)

    def _copy(self, address: int | None, made_by: str, resources: object) -> "Instance":
        if address == self.address:
            raise PluginError(f"plugin {self.identity}: {made_by} returned the plugin itself. Return a copy.")
        return type(self)(address, self.identity, made_by, resources)

    def destroy(self) -> None:
        if self.address:
            address = self.address
            self.address = 0
            abi.call(address, abi.DELETE, None)

    def output_count(self) -> int:
        count = self._build(8, c_int32)
        self._require(count > 0, "num_outputs is not set")
        return count

    def output_types(self, inputs: Sequence[PluginTensorDesc]) -> list[str]:
        results = abi.array(c_int32, [-1] * self.output_count())
        given = abi.array(c_int32, [int(getattr(trt.DataType, each.type)) for each in inputs])
        failed = self._fill_types(results, given)
        names = {int(kind): name for name, kind in trt.DataType.__members__.items()}
        self._require(not failed and all(each in names for each in results), "get_output_data_types failed")
        return [names[each] for each in results]

    def _fill_types(self, results: Any, inputs: Any) -> int:
        return self._build(5, c_int32, results, len(results), inputs, len(inputs))

    def _fill_shapes(self, results: Any, inputs: Any, shape_inputs: Any, builder: Any) -> int:
        arguments = (inputs, len(inputs), shape_inputs, len(shape_inputs), results, len(results), builder)
        return self._build(6, c_int32, *arguments)

    def output_shapes(
        self, inputs: Sequence[PluginTensorDesc], shapes: Sequence[Shape], shape_inputs: Sequence[ShapeInput] = ()
    ) -> list[Shape]:
        """For inputs of these `shapes`, of which the plugin sees only the sizes that are fixed in `inputs`.

        A size that depends on the data is an `UpperBound`.
        """
        sizes = Sizes()
        given = abi.array(
            abi.DimsExprs, [sizes.shape(*each) for each in zip(shapes, (i.fixed for i in inputs), strict=True)]
        )
        results = (abi.DimsExprs * self.output_count())()
        values = abi.array(abi.DimsExprs, [sizes.shape(*shape_input) for shape_input in shape_inputs])
        failed = self._fill_shapes(results, given, values, sizes.builder)
        self._require(not failed, "get_output_shapes failed")
        found = [tuple(size for size, _ in sizes.read(each)) for each in results]
        self._require(not sizes.problem, f"get_output_shapes {sizes.problem}")
        self._require(all(size >= 0 for shape in found for size in shape), f"get_output_shapes gave the sizes {found}")
        return found

    def accepts(self, inputs: Sequence[PluginTensorDesc], outputs: Sequence[PluginTensorDesc]) -> bool:
        """Whether it takes these types and formats together."""
        slots = _dynamic([*inputs, *outputs])
        return all(self._build(7, c_bool, place, slots, len(inputs), len(outputs)) for place in range(len(slots)))

    def aliased_inputs(self, count: int) -> list[int]:
        """For each output, the one of the `count` inputs whose memory it shares, or -1."""
        can_alias = abi.interface(self._capability("BUILD"))[1] >= 2
        found = [self._build(15, c_int32, index) if can_alias else -1 for index in range(self.output_count())]
        used = [each for each in found if each != -1]
        valid = len(set(used)) == len(used) and set(used) <= set(range(count))
        self._require(valid, f"get_aliased_input gave {found}, and each must be -1 or another of the {count} inputs")
        return found

    def configure(self, inputs: Sequence[PluginTensorDesc], outputs: Sequence[PluginTensorDesc]) -> int:
        """Returns the size of the workspace that it asks for."""
        arguments = (_dynamic(inputs), len(inputs), _dynamic(outputs), len(outputs))
        self._require(not self._build(4, c_int32, *arguments), "configure_plugin failed")
        return self._build(9, c_size_t, *arguments)

    def tactics(self) -> list[int]:
        count = self._build(11, c_int32)
        found = abi.array(c_int32, [0] * max(0, count))
        self._require(
            count == 0 or (count > 0 and not self._build(10, c_int32, found, count)), "get_valid_tactics failed"
        )
        return list(found) or [0]

    def serialize(self) -> list[Field]:
        found = fields.from_raw(lambda: self._runtime(8, c_void_p))
        self._require(found is not None, "get_fields_to_serialize failed")
        return found or []

    def attach(self, resources: Resources) -> "Instance":
        """The copy that belongs to one execution context."""
        return self._copy(self._runtime(7, c_void_p, resources.context), "attach_to_context", resources)

    def set_tactic(self, tactic: int) -> None:
        self._require(not self._runtime(4, c_int32, tactic), f"set_tactic({tactic}) failed")

    def on_shape_change(self, call: "Call") -> None:
        failed = self._runtime(5, c_int32, call.inputs, len(call.inputs), call.outputs, len(call.outputs))
        self._require(not failed, "on_shape_change failed")

    def enqueue(self, call: "Call", stream: int) -> None:
        failed = self._runtime(6, c_int32, call.inputs, call.outputs, *call.addresses, c_void_p(stream))
        self._require(not failed, "enqueue failed")


class Call:
    """The arguments of ``enqueue``. Each tensor is given as its slot, its shape and its address."""

    def __init__(
        self,
        inputs: Sequence[tuple[PluginTensorDesc, Shape, int]],
        outputs: Sequence[tuple[PluginTensorDesc, Shape, int]],
        workspace: int,
    ) -> None:
        self.sides = sides = (inputs, outputs)
        self.inputs, self.outputs = (
            abi.array(abi.TensorDesc, [slot.at(shape) for slot, shape, _ in side]) for side in sides
        )
        self.addresses = (*(abi.array(c_void_p, [each[2] for each in side]) for side in sides), c_void_p(workspace))


def _dynamic(slots: Sequence[PluginTensorDesc]) -> Any:
    return abi.array(abi.DynamicTensorDesc, [slot.dynamic() for slot in slots])
