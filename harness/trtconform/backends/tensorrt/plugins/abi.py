"""The binary interface between TensorRT and a V3 plugin, which stays the same from TensorRT 10 on.

TensorRT's Python bindings cannot call a compiled plugin: their ``enqueue`` is a stub for the documentation. Through
this interface compiled and Python plugins are called alike, and exactly as TensorRT calls them.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, c_char_p, c_float, c_int32, c_int64, c_void_p
from typing import Any

from trtconform.errors import InputError
from trtconform.plugins.fields import MOST_DIMS
from trtconform.target.plugins import address_of as address_of

DELETE = 3
"""Every versioned interface begins with getAPILanguage, getInterfaceInfo and two destructors."""


class Dims(Structure):
    """``nvinfer1::Dims``."""

    _fields_ = (("rank", c_int32), ("sizes", c_int64 * MOST_DIMS))

    @classmethod
    def of(cls, shape: Sequence[int]) -> "Dims":
        if len(shape) > MOST_DIMS:
            raise InputError(f"the shape {tuple(shape)} has more than TensorRT's {MOST_DIMS} axes. Merge some.")
        return cls(len(shape), tuple(shape))


class DimsExprs(Structure):
    """``nvinfer1::DimsExprs``."""

    _fields_ = (("rank", c_int32), ("sizes", c_void_p * MOST_DIMS))


class TensorDesc(Structure):
    """``nvinfer1::PluginTensorDesc``."""

    _fields_ = (("dims", Dims), ("type", c_int32), ("format", c_int32), ("scale", c_float))


class DynamicTensorDesc(Structure):
    """``nvinfer1::DynamicPluginTensorDesc``."""

    _fields_ = (("desc", TensorDesc), ("min", Dims), ("max", Dims), ("opt", Dims))


class RawField(Structure):
    """``nvinfer1::PluginField``."""

    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class RawFields(Structure):
    """``nvinfer1::PluginFieldCollection``."""

    _fields_ = (("count", c_int32), ("fields", POINTER(RawField)))


class _InterfaceInfo(Structure):
    _fields_ = (("kind", c_char_p), ("major", c_int32), ("minor", c_int32))


def array(kind: Any, items: Sequence[Any]) -> Any:
    """A C array."""
    return (kind * len(items))(*items)


def call(target: int, slot: int, result: Any, *arguments: Any) -> Any:
    """Call a virtual method. A Python integer is passed as an int32; wrap an address in ``c_void_p``."""
    table = c_void_p.from_address(target).value or 0
    return _function(c_void_p.from_address(table + 8 * slot).value, result)(c_void_p(target), *arguments)


@functools.cache
def _function(address: int, result: Any) -> Any:
    function = ctypes.CFUNCTYPE(result)(address)
    function.argtypes = None  # type: ignore[assignment]
    return function


def interface(target: int) -> tuple[str, int]:
    """The kind of a versioned interface, and its major version."""
    info = call(target, 1, _InterfaceInfo)
    return info.kind.decode(), info.major


class Class:
    """A C++ class whose virtual methods are Python functions, each given as (result, parameters, function)."""

    def __init__(self, name: str, methods: Sequence[tuple[Any, Sequence[Any], Callable[..., Any]] | None]) -> None:
        """None stands for a destructor: the objects belong to Python."""
        self._callbacks = [
            ctypes.CFUNCTYPE(result, c_void_p, *parameters)(function)
            for result, parameters, function in (each or (None, (), lambda this: None) for each in methods)
        ]
        # The bindings ask for the dynamic type of whatever they pass on to a Python plugin.
        of_classes = c_void_p.in_dll(ctypes.CDLL("libstdc++.so.6"), "_ZTVN10__cxxabiv117__class_type_infoE")
        self._name = ctypes.create_string_buffer(f"{len(name)}{name}".encode())
        self._type = array(c_void_p, [ctypes.addressof(of_classes) + 16, ctypes.addressof(self._name)])
        entries = [ctypes.cast(each, c_void_p).value for each in self._callbacks]
        self._table = array(c_void_p, [0, ctypes.addressof(self._type), *entries])

    def new(self, *members: int) -> Any:
        """An object with 64-bit members. It lives as long as the result does."""
        return array(c_int64, [ctypes.addressof(self._table) + 16, *members])


def member(target: int, index: int) -> int:
    return c_int64.from_address(target + 8 * (1 + index)).value
