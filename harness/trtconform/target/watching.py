"""Getting the tensors between an engine's kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import RunError
from . import cuda, inspector
from .compat import trt
from .context import Context
from .formats import LINEAR, Format
from .log import require
from .tensors import KINDS, Tensor, bits_of, byte_count


class Collector:
    """Copies the tensors that TensorRT hands over. Their memory is valid only during the call."""

    def __init__(self, gpu: cuda.Gpu, layers: str, most_bytes: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.bytes = 0
        self.problem: RunError | None = None
        self._gpu = gpu
        self._most_bytes = most_bytes
        self._formats = {
            port.name: Format.described_as(port.description)
            for layer in inspector.read_layers(layers)
            for port in layer.outputs
        }

    def receive(self, name: str, kind: str, shape: tuple[int, ...], address: int, stream: int | None) -> None:
        """A tensor on the device comes with the `stream` that writes it, and in its layer's format.

        One on the host is whole already, and in row-major order.
        """
        layout = LINEAR if stream is None else self._formats.get(name, LINEAR)
        if layout is None or not address or bits_of(kind) < 8 or min(shape, default=1) <= 0:
            return
        size = byte_count(kind, layout.stored_shape(shape))
        self.bytes += size
        if self.bytes > self._most_bytes:
            return
        if stream is None:
            self.tensors[name] = Tensor(kind, shape, np.frombuffer(ctypes.string_at(address, size), np.uint8))
            return
        try:
            cuda.Stream(self._gpu, stream).synchronize()
            self.tensors[name] = layout.unpack(kind, shape, cuda.Memory(address, None).read(size))
        except RunError as error:  # TensorRT would only print it
            self.problem = error


def watch(context: Context, run: Callable[[], object], marked: Mapping[str, Any], most_bytes: int) -> dict[str, Tensor]:
    """Call `run`, which runs `context` once. `marked` are the outputs that only a debug engine has."""
    if marked:
        run()
        buffers = {name: output.filled() for name, output in marked.items()}
        _require_room(sum(buffer.size for buffer in buffers.values()), most_bytes)
        return {name: buffer.read() for name, buffer in buffers.items()}
    if not hasattr(trt, "IDebugListener"):
        return {}
    collector = Collector(context.gpu, context.layers, most_bytes)
    context.listener = _listener(collector)
    require(context.native.set_debug_listener(context.listener), "refused a debug listener.")
    _switch(context.native, True)
    try:
        run()
    finally:
        _switch(context.native, False)
    if collector.problem:
        raise collector.problem
    _require_room(collector.bytes, most_bytes)
    tensors = collector.tensors
    collector.tensors = {}
    return tensors


def _switch(native: Any, on: bool) -> None:
    """Both kinds: the tensors that were marked by name, and all that no fusion has swallowed."""
    native.set_all_tensors_debug_state(on)
    if hasattr(native, "unfused_tensors_debug_state"):
        native.unfused_tensors_debug_state = on


def _require_room(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise RunError(f"the tensors between its kernels take {size >> 20:,} MiB. Use smaller shapes.")


def _listener(collector: Collector) -> Any:
    class Listener(trt.IDebugListener):  # type: ignore[misc]
        def process_debug_tensor(self, address: int, place: Any, kind: Any, shape: Any, name: str, stream: int) -> bool:
            if kind.name in KINDS:
                is_on_host = place == trt.TensorLocation.HOST
                collector.receive(name, KINDS[kind.name], tuple(shape), address, None if is_on_host else stream)
            return True

    return Listener()
