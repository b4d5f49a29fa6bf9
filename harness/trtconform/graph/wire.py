"""Parsing an ONNX file without the bytes of its large weights, which stay where they are in the file."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from trtconform.graph.weights import SHARED_FROM

_VARINT = 0
_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}


class Span(NamedTuple):
    """Some bytes of a file."""

    start: int
    stop: int


class _Field(NamedTuple):
    number: int
    whole: Span
    content: Span


def parse(data: memoryview) -> tuple[onnx.ModelProto, dict[str, Span]]:
    """The model, in whose main graph the large weights have no values, and by name where those are."""
    model = onnx.ModelProto()
    spans = {}
    for graph in _merge_all_but(model, data, Span(0, len(data)), onnx.ModelProto.GRAPH_FIELD_NUMBER):
        for weight in _merge_all_but(model.graph, data, graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER):
            tensor = model.graph.initializer.add()
            for values in list(_merge_all_but(tensor, data, weight, onnx.TensorProto.RAW_DATA_FIELD_NUMBER)):
                spans[tensor.name] = values
    return model, spans


def _merge_all_but(
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto, data: memoryview, span: Span, number: int
) -> Iterator[Span]:
    """Parse a message, and yield the content of the large fields with this number in place of parsing them."""
    parsed = span.start
    for field in _fields(data, span):
        if field.number == number and field.content.stop - field.content.start >= SHARED_FROM:
            message.MergeFromString(bytes(data[parsed : field.whole.start]))
            parsed = field.whole.stop
            yield field.content
    message.MergeFromString(bytes(data[parsed : span.stop]))


def _fields(data: memoryview, span: Span) -> Iterator[_Field]:
    position = span.start
    while position < span.stop:
        key, content = _varint(data, position)
        kind = key & 7
        if kind == _VARINT:
            stop = _varint(data, content)[1]
        elif kind == _DELIMITED:
            length, content = _varint(data, content)
            stop = content + length
        elif kind in _FIXED_SIZES:
            stop = content + _FIXED_SIZES[kind]
        else:
            raise DecodeError
        if stop > span.stop or key < 8:
            raise DecodeError
        yield _Field(key >> 3, Span(position, stop), Span(content, stop))
        position = stop


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError
