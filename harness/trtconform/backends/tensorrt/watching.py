"""Getting the tensors between an engine's kernels. TensorRT hands them over without changing what it fuses."""

import ctypes
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trtconform.backends.inspector import read_kernels
from trtconform.backends.tensorrt.compat import trt
from trtconform.backends.tensorrt.context import Context, require
from trtconform.backends.tensorrt.types import DTYPES
from trtconform.errors import RunError
from trtconform.model.recording import Trace

_PACKED = ("FP4", "INT4")


class _Listener(trt.IDebugListener):  # type: ignore[misc]
    """Copies each tensor, whose memory is valid only during the call. They come on the host, in row-major order."""

    def __init__(self, most_bytes: int) -> None:
        trt.IDebugListener.__init__(self)
        self.tensors: dict[str, np.ndarray] = {}
        self.bytes = 0
        self._most_bytes = most_bytes

    def process_debug_tensor(self, address: int, location: Any, kind: Any, shape: Any, name: str, stream: int) -> bool:
        if location != trt.TensorLocation.HOST or kind.name not in DTYPES or kind.name in _PACKED:
            return True
        dtype = DTYPES[kind.name]
        size = math.prod(shape) * dtype.itemsize
        if address and size and min(shape, default=0) >= 0:
            self.bytes += size
            if self.bytes <= self._most_bytes:
                self.tensors[name] = np.frombuffer(ctypes.string_at(address, size), dtype).reshape(tuple(shape))
        return True


def watch(context: Context, run: Callable[[], Mapping[str, np.ndarray]], most_bytes: int) -> Trace:
    """Call `run`, which runs `context` once and returns its outputs."""
    context.listener = listener = _Listener(most_bytes)
    require(context.native.set_debug_listener(listener), "refused a debug listener.")
    context.native.unfused_tensors_debug_state = True
    outputs = run()
    received = listener.tensors
    listener.tensors = {}
    if listener.bytes > most_bytes:
        raise RunError(f"the tensors between its kernels take {listener.bytes >> 20:,} MiB. Use smaller shapes.")
    inspector = context.engine.create_engine_inspector()
    inspector.execution_context = context.native
    return Trace(outputs, read_kernels(inspector.get_engine_information(trt.LayerInformationFormat.JSON), received))
