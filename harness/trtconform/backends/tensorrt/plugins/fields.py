"""Fields to and from TensorRT, whose own field objects only point to their data."""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from trtconform.backends.tensorrt.plugins import abi
from trtconform.plugins.fields import TYPES, Field, byte_count
from trtconform.target.compat import trt

_KINDS = list(TYPES)
_interned: dict[Field, Any] = {}
"""TensorRT does not say when it is done with a field, so each distinct one is kept for the life of the process."""


def to_tensorrt(fields: Iterable[Field]) -> Any:
    """A ``trt.PluginFieldCollection`` that stays valid, whatever becomes of `fields`."""
    natives = []
    for field in fields:
        if field not in _interned:
            data = np.frombuffer(field.data, np.uint8).copy()
            _interned[field] = trt.PluginField(field.name, data, getattr(trt.PluginFieldType, field.type))
            _interned[field].size = field.length
        natives.append(_interned[field])
    return trt.PluginFieldCollection(natives)


def from_tensorrt(collection: Any) -> dict[str, Field]:
    """Copies of the fields, also of the types for which ``PluginField.data`` raises."""
    raws = [(native, abi.RawField.from_address(abi.address_of(native))) for native in collection]
    return {field.name: field for field in (_copy(raw) for _, raw in raws)}


def to_raw(fields: Iterable[Field]) -> abi.RawFields:
    natives = list(to_tensorrt(fields))
    raws = [abi.RawField.from_address(abi.address_of(each)) for each in natives]
    return abi.RawFields(len(raws), abi.array(abi.RawField, raws))


def from_raw(fetch: Callable[[], int | None], *, with_data: bool = True) -> list[Field] | None:
    """Copies of the fields whose address `fetch` returns, or None if that is null."""
    found: list[list[Field]] = []

    def while_bound() -> Iterator[Any]:
        with _keeping_bytes():
            if address := fetch():
                raw = abi.RawFields.from_address(address)
                found.append([_copy(raw.fields[index], with_data) for index in range(raw.count)])
        yield from ()

    # A Python plugin's collection is converted into a temporary, which lives only within a call into the bindings.
    trt.PluginFieldCollection(while_bound())
    return found[0] if found else None


def _copy(raw: abi.RawField, with_data: bool = True) -> Field:
    kind = _KINDS[raw.type]
    length = raw.length if raw.data and with_data else 0
    data = ctypes.string_at(raw.data, byte_count(kind, length)) if length > 0 else b""
    return Field((raw.name or b"").decode(errors="replace"), kind, max(0, length), data)


@contextlib.contextmanager
def _keeping_bytes() -> Iterator[None]:
    """Python plugins commonly return fields that point to temporary bytes.

    TensorRT copies them before Python can use that memory again. This host is Python, so it has to hold on to them.
    """
    original = trt.PluginField.__init__
    kept = list[object]()

    def keeping(*arguments: Any, **named: Any) -> None:
        kept.extend(each for each in (*arguments, *named.values()) if isinstance(each, bytes | bytearray))
        original(*arguments, **named)

    trt.PluginField.__init__ = keeping
    try:
        yield
    finally:
        trt.PluginField.__init__ = original
