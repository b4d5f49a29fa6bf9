"""What a host lends to a plugin: arithmetic on sizes, and an allocator."""

import ctypes
import operator
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_int32, c_int64, c_void_p
from typing import Any

from trtconform.backends.tensorrt.plugins import abi
from trtconform.target.compat import trt

_OPERATIONS: tuple[Callable[[int, int], int], ...] = (
    *(operator.add, operator.mul, max, min, operator.sub, operator.eq, operator.lt, operator.floordiv),
    lambda first, second: -(-first // second),
)
"""In the order of ``DimensionOperation``."""
_NOT_CONSTANT = -(2**63)
_HANDLE = abi.Class("Handle", [None, None])
"""IExprBuilder and IDimensionExpr only point to an implementation."""
_SIZE = abi.Class(
    "Size",
    [
        *(None, None),
        (c_bool, (), lambda this: bool(abi.member(this, 1))),
        (c_int64, (), lambda this: abi.member(this, 0) if abi.member(this, 1) else _NOT_CONSTANT),
        (c_bool, (), lambda this: False),
    ],
)


class UpperBound(int):
    """A size that depends on the data, and is at most this."""


class Sizes:
    """An ``IExprBuilder`` for one set of real shapes. A dynamic size has a value too, which the plugin cannot see."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._made: dict[int, tuple[int, bool, Any, Any]] = {}
        self._class = abi.Class(
            "Sizes",
            [
                *(None, None),
                (c_void_p, (c_int64,), lambda this, value: self.size(value, True)),
                (c_void_p, (c_int32, c_void_p, c_void_p), self._operation),
                (c_void_p, (c_int32, c_void_p, c_void_p), self._size_tensor),
            ],
        )
        self._implementation = self._class.new()
        self.builder = _HANDLE.new(ctypes.addressof(self._implementation))

    def size(self, value: int, constant: bool) -> int:
        implementation = _SIZE.new(value, constant)
        handle = _HANDLE.new(ctypes.addressof(implementation))
        self._made[ctypes.addressof(handle)] = (value, constant, implementation, handle)
        return ctypes.addressof(handle)

    def shape(self, sizes: Sequence[int], fixed: Sequence[bool]) -> abi.DimsExprs:
        return abi.DimsExprs(abi.Dims.of(sizes).rank, tuple(map(self.size, sizes, fixed)))

    def read(self, shape: abi.DimsExprs) -> list[tuple[int, bool]]:
        """Each size, and whether it is the same for all inputs."""
        return [self._known(each) for each in shape.sizes[: shape.rank]]

    def _known(self, handle: int) -> tuple[int, bool]:
        if handle not in self._made:
            self.problem = self.problem or "leaves a size unset, or gives one that this call's builder did not make"
            return 0, True
        return self._made[handle][:2]

    def _operation(self, this: int, operation: int, first: int, second: int) -> int:
        (left, left_fixed) = self._known(first)
        (right, right_fixed) = self._known(second)
        try:
            kind = UpperBound if isinstance(left, UpperBound) or isinstance(right, UpperBound) else int
            return self.size(kind(_OPERATIONS[operation](left, right)), left_fixed and right_fixed)
        except (ZeroDivisionError, IndexError):
            self.problem = "divides a size by zero, or uses an unknown operation"
            return first

    def _size_tensor(self, this: int, output: int, usual: int, most: int) -> int:
        return self.size(UpperBound(self._known(most)[0]), False)


class _Allocator(trt.IGpuAllocator):  # type: ignore[misc]
    def __init__(self, allocate: Callable[[int], Any]) -> None:
        trt.IGpuAllocator.__init__(self)
        self._allocate = allocate
        self._held: dict[int, Any] = {}

    def allocate(self, size: int, alignment: int, flags: int) -> int:
        memory = self._allocate(size + alignment)
        address = memory.data_ptr() + -memory.data_ptr() % max(1, alignment)
        self._held[address] = memory
        return address

    def deallocate(self, memory: int) -> bool:
        return self._held.pop(memory, None) is not None or not memory

    def allocate_async(self, size: int, alignment: int, flags: int, stream: int) -> int:
        return self.allocate(size, alignment, flags)

    def deallocate_async(self, memory: int, stream: int) -> bool:
        return self.deallocate(memory)


_RESOURCES = abi.Class(
    "Resources", [(c_void_p, (), lambda this: abi.member(this, 0)), (c_void_p, (), lambda this: None), None, None]
)


class Resources:
    """An ``IPluginResourceContext`` with an allocator and, as in TensorRT by default, no error recorder."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocator = _Allocator(allocate)
        self.allocator = abi.address_of(self._allocator)
        self.context = _RESOURCES.new(self.allocator)
