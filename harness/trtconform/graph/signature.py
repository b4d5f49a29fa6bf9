"""What a graph takes and returns, and checking inputs against that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.errors import InputError
from trtconform.graph import walk
from trtconform.graph.types import numpy_type

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ShapeRange:
    """The range of one input in an optimization profile.

    Args:
        min: Its smallest shape.
        opt: The shape that TensorRT tunes for.
        max: Its largest shape.

    Example:
        >>> Case("mlp", "mlp.onnx", samples, profiles=[{"x": ShapeRange((1, 32), (8, 32), (64, 32))}])
    """

    min: Shape
    opt: Shape
    max: Shape

    def __post_init__(self) -> None:
        for name in ("min", "opt", "max"):
            object.__setattr__(self, name, tuple(int(size) for size in getattr(self, name)))
        if len(self.min) != len(self.max) or not self.covers(self.opt) or any(size < 0 for size in self.min):
            raise InputError(f"{self} is not a range. Give three shapes of one rank with 0 <= min <= opt <= max.")

    def covers(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )


Profile = Mapping[str, ShapeRange]
"""One optimization profile: a range for each dynamic input."""
ValueRange = tuple[list[int], list[int], list[int]]
"""The smallest, optimal and largest values of an input that is a shape."""


@dataclass(frozen=True)
class TensorSpec:
    """The type and shape of an input or output."""

    dtype: np.dtype
    shape: tuple[int | None, ...] | None
    """None for a dynamic axis, or when even the rank is unknown."""

    @classmethod
    def of(cls, value: ir.Value) -> "TensorSpec":
        if not isinstance(value.type, ir.TensorType) or not value.type.dtype:
            raise InputError(f"the graph's {value.name!r} is not declared as a tensor of some type. Declare it so.")
        if value.shape is None:
            return cls(numpy_type(value.type.dtype), None)
        dims = tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape)
        return cls(numpy_type(value.type.dtype), dims)

    @property
    def dynamic(self) -> bool:
        return self.shape is None or None in self.shape

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(wanted in (None, size) for wanted, size in zip(self.shape, shape, strict=True))
        )


@dataclass(frozen=True)
class Signature:
    """An engine's inputs and outputs, and the shapes that it takes."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    profiles: Sequence[Profile] = ()
    split_axes: Mapping[str, int] = field(default_factory=dict)
    ranks: int = 1

    @classmethod
    def of(cls, model: ir.Model) -> "Signature":
        return cls(
            {walk.name_of(value): TensorSpec.of(value) for value in walk.real_inputs(model.graph)},
            {walk.name_of(value): TensorSpec.of(value) for value in model.graph.outputs},
        )

    def __post_init__(self) -> None:
        for profile in self.profiles:
            for name, span in profile.items():
                if name not in self.inputs:
                    raise InputError(f"the profile names {name!r}, but the graph's inputs are {list(self.inputs)}.")
                if not (self.inputs[name].admits(span.min) and self.inputs[name].admits(span.max)):
                    raise InputError(
                        f"the profile gives {name!r} the range {span}, but the graph declares "
                        f"{self.inputs[name].shape}. Vary only its dynamic axes."
                    )

    def conform(self, inputs: tensors.Tensors) -> dict[str, np.ndarray]:
        """`inputs` as contiguous arrays of the graph's types. Floats are rounded; other values must be kept exactly."""
        if set(inputs) != set(self.inputs):
            raise InputError(f"the inputs given are {sorted(inputs)}, but the graph takes {sorted(self.inputs)}.")
        return {name: self._conform(name, tensors.to_host(inputs[name])) for name in self.inputs}

    def _conform(self, name: str, array: np.ndarray) -> np.ndarray:
        port = self.inputs[name]
        if not port.admits(array.shape):
            raise InputError(f"input {name!r} has shape {array.shape}, but the graph takes {port.shape}.")
        if name in self.split_axes and (length := array.shape[self.split_axes[name]]) % self.ranks:
            raise InputError(
                f"input {name!r} has length {length} on axis {self.split_axes[name]}, which cannot be split evenly "
                f"over {self.ranks} ranks. Use a multiple of {self.ranks}."
            )
        if array.dtype.kind in "OSUMmc" or array.dtype.name.startswith("void"):
            raise InputError(f"input {name!r} holds {array.dtype} values, but the graph takes {port.dtype}.")
        converted = np.asarray(tensors.convert(array, port.dtype), order="C")
        if not tensors.is_float(port.dtype) and array.dtype != port.dtype and not np.array_equal(converted, array):
            raise InputError(f"input {name!r} has {array.dtype} values that its type, {port.dtype}, cannot hold.")
        return converted

    def profile_for(self, inputs: Mapping[str, np.ndarray], preferred: int = 0) -> int:
        """The position of the profile that covers `inputs`: the `preferred` one, or else the first."""
        return profile_for(self.profiles, inputs, preferred)


def profile_for(profiles: Sequence[Profile], inputs: Mapping[str, np.ndarray], preferred: int = 0) -> int:
    """The position of the profile that covers `inputs`: the `preferred` one, or else the first."""
    for index, profile in sorted(enumerate(profiles or [{}]), key=lambda entry: entry[0] != preferred):
        if all(span.covers(inputs[name].shape) for name, span in profile.items()):
            return index
    name, span = next((name, span) for name, span in profiles[0].items() if not span.covers(inputs[name].shape))
    raise InputError(
        f"input {name!r} has shape {inputs[name].shape}, outside the engine's profile, {span.min} to {span.max}. "
        "Widen the profile, or use another shape."
    )
