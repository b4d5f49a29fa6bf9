"""Arrays on a GPU that NumPy's own functions work on, so that each rule for the noise is written once.

What is not listed here is computed on the host. torch is never imported: whoever holds its tensors has done that.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from trtconform._util import tensors

_LOGICAL = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"}
_RENAMED = {"power": "pow", "equal": "eq", "rint": "round"} | _LOGICAL
_FLOAT64 = np.dtype(np.float64)
_BOOL = np.dtype(bool)
Axes = int | tuple[int, ...] | None


class DeviceArray(NDArrayOperatorsMixin):
    """A torch tensor of float64 or bool. It is never changed in place."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def dtype(self) -> np.dtype:
        return _FLOAT64 if self.tensor.is_floating_point() else _BOOL

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.tensor.cpu().numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        torch = sys.modules["torch"]
        name = ufunc.__name__
        operands = [self._beside(item) for item in inputs]
        if name not in _LOGICAL:
            operands = [own if own.dtype is torch.float64 else own.double() for own in operands]
        return DeviceArray(getattr(torch, _RENAMED.get(name, name))(*operands))

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, options: Any) -> Any:
        if own := getattr(self, f"_{function.__name__}", None):
            return own(*arguments, **options)
        if function.__name__ in ("any", "all", "ravel", "shape", "size"):
            found = getattr(self, function.__name__)
            return found() if callable(found) else found
        return function(*(np.asarray(item) if isinstance(item, DeviceArray) else item for item in arguments), **options)

    def __len__(self) -> int:
        return self.shape[0]

    def __float__(self) -> float:
        return float(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __getitem__(self, index: Any) -> "DeviceArray":
        if isinstance(index, np.ndarray):
            index = sys.modules["torch"].from_numpy(index).to(self.tensor.device, non_blocking=True)
        return DeviceArray(self.tensor[index])

    @property
    def flat(self) -> "DeviceArray":
        return self.ravel()

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        """Any other type than float64 comes to the host."""
        if dtype == np.float64:
            return DeviceArray(self.tensor.double())
        return np.asarray(self).astype(dtype)

    def reshape(self, *shape: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.reshape(*shape))

    def ravel(self) -> "DeviceArray":
        return self.reshape(-1)

    def any(self) -> bool:
        return bool(self.tensor.any())

    def all(self) -> bool:
        return bool(self.tensor.all())

    def argmax(self) -> int:
        return int(self.tensor.double().argmax())

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self._reduced("sum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self._reduced("mean", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self._reduced("amax", axis, keepdims)

    def _reduced(self, name: str, axis: Axes, keepdims: bool) -> Any:
        reduce = getattr(self.tensor.double(), name)
        if axis is None:
            return np.float64(reduce().item())
        return self if axis == () else DeviceArray(reduce(axis, keepdims))

    def _beside(self, operand: Any) -> Any:
        if isinstance(operand, DeviceArray):
            return operand.tensor
        array = np.asarray(operand)
        if not array.ndim:
            return _number(array.item(), self.tensor.device)
        copy = np.array(array, bool if array.dtype == bool else np.float64, order="C")
        return sys.modules["torch"].from_numpy(copy).to(self.tensor.device, non_blocking=True)

    def _where(self, condition: Any, first: Any, second: Any) -> "DeviceArray":
        return DeviceArray(self._beside(first).where(self._beside(condition).bool(), self._beside(second)))

    def _concatenate(self, parts: Sequence[Any], axis: int) -> "DeviceArray":
        return DeviceArray(sys.modules["torch"].cat([self._beside(part) for part in parts], axis))

    def _broadcast_to(self, _: Any, shape: tuple[int, ...]) -> "DeviceArray":
        return DeviceArray(self.tensor.expand(shape))

    def _zeros_like(self, _: Any, dtype: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.double().new_zeros(self.shape))

    def _nan_to_num(self, _: Any, **replacements: float) -> "DeviceArray":
        return DeviceArray(self.tensor.nan_to_num(**replacements))

    def _norm(self, _: Any) -> np.float64:
        return np.float64(self.tensor.square().sum().sqrt().item())


@functools.lru_cache(maxsize=256, typed=True)
def _number(value: float, device: Any) -> Any:
    """The rules use the same few again and again."""
    torch = sys.modules["torch"]
    return torch.full((), value, dtype=torch.bool if isinstance(value, bool) else torch.float64, device=device)


def is_array(item: object) -> bool:
    """Whether it is a tensor with all its values at hand, and not a sequence or an input that is left out."""
    return isinstance(item, np.ndarray | DeviceArray)


def as_array(item: Any) -> Any:
    """NumPy's scalars as arrays. An array stays where it is."""
    return item if isinstance(item, DeviceArray) else np.asarray(item)


def wrap(item: Any) -> Any:
    """A torch tensor as a `DeviceArray`, or on the host if it holds integers. Anything else stays as it is."""
    if not tensors.is_torch(item):
        return item
    return (
        DeviceArray(item) if item.is_floating_point() or tensors.dtype_of(item) == np.bool_ else tensors.to_host(item)
    )


def unwrap(item: Any) -> Any:
    """The reverse of `wrap`."""
    return item.tensor if isinstance(item, DeviceArray) else item


def fetched(vectors: Sequence[Any]) -> list[np.ndarray]:
    """On the host. Those on a device come in one transfer, since each transfer waits for the device."""
    remote = [vector for vector in vectors if isinstance(vector, DeviceArray)]
    if not remote:
        return list(vectors)
    joined = np.asarray(np.concatenate([vector.astype(np.float64) for vector in remote], 0))
    parts = iter(np.split(joined, np.cumsum([vector.size for vector in remote])))
    return [next(parts) if isinstance(vector, DeviceArray) else vector for vector in vectors]


def narrowed(array: Any, dtype: np.dtype) -> Any:
    """In a narrow float type, to be kept where it is. Widen it before use."""
    if isinstance(array, DeviceArray):
        return DeviceArray(array.tensor.to(getattr(sys.modules["torch"], dtype.name)))
    return tensors.convert(array, dtype)


def is_representable(array: Any, dtype: np.dtype) -> Any:
    """For each element, whether a narrow float type holds it exactly."""
    if isinstance(array, DeviceArray):
        return DeviceArray(array.tensor.to(getattr(sys.modules["torch"], dtype.name)).double() == array.tensor)
    return array.astype(dtype).astype(np.float64) == array
