"""Device memory, streams, events and graphs, through CUDA's driver API. Every machine with a GPU has that."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import sys
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from ..errors import RunError
from . import ptx

if TYPE_CHECKING:  # a command counts the GPUs before it imports NumPy
    import numpy as np

_OUT_OF_MEMORY = 2
_NOT_READY = 600
_NON_BLOCKING = 1
_CAPTURE_IN_THIS_THREAD = 1
_KILOHERTZ, _PROCESSORS, _L2_BYTES, _MAJOR, _MINOR, _SINGLE_TO_DOUBLE = 13, 16, 38, 75, 76, 87  # CUdevice_attribute
_CYCLES_PER_SECOND = 2e9
_THREADS = 256
_CONTROL_ROUNDS = 4096


@functools.lru_cache(maxsize=None)
def driver() -> Any:
    """NVIDIA's library, or None where it is missing or finds no GPU."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return library if library.cuInit(0) == 0 else None


def call(function: str, *arguments: Any, allowed: int = 0) -> int:
    """Raise `RunError` unless the driver's function succeeds, or gives the `allowed` code."""
    code: int = getattr(driver(), function)(*arguments)
    if code not in (0, allowed):
        text = ctypes.c_char_p()
        driver().cuGetErrorString(code, byref(text))
        raise RunError(f"the GPU reported an error in {function}: {(text.value or b'unknown').decode()} ({code}).")
    return code


def _made_by(function: str, kind: Any, *arguments: Any) -> Any:
    """The value that a function of the driver returns through its first parameter."""
    result = kind()
    call(function, byref(result), *arguments)
    return result.value


def gpu_count() -> int:
    """How many GPUs CUDA shows this process."""
    return _made_by("cuDeviceGetCount", c_int) if driver() else 0


def version() -> str:
    """The newest CUDA that the driver runs, as in ``12.4``."""
    number = _made_by("cuDriverGetVersion", c_int)
    return f"{number // 1000}.{number % 1000 // 10}"


class Memory:
    """Bytes on a GPU. They last as long as their `owner`."""

    def __init__(self, address: int, owner: Any) -> None:
        self.address = address
        self.owner = owner

    def fill(self, byte: int, size: int) -> None:
        call("cuMemsetD8_v2", c_uint64(self.address), ctypes.c_ubyte(byte), c_size_t(size))

    def write(self, data: np.ndarray) -> None:
        if data.size:
            call("cuMemcpyHtoD_v2", c_uint64(self.address), c_void_p(data.ctypes.data), c_size_t(data.size))

    def read(self, size: int) -> np.ndarray:
        import numpy as np

        data = np.empty(size, np.uint8)
        if size:
            call("cuMemcpyDtoH_v2", c_void_p(data.ctypes.data), c_uint64(self.address), c_size_t(size))
        return data


class _Handle:
    """Something of CUDA's that is destroyed with this object."""

    def __init__(self, gpu: Gpu, value: int, destroyer: str) -> None:
        self.value = c_void_p(value)
        self._context = gpu.context
        self._enter = driver().cuCtxSetCurrent  # the module may be gone when the interpreter exits
        self._destroy = getattr(driver(), destroyer)

    def __del__(self) -> None:
        self._enter(self._context)
        self._destroy(self.value)


class Gpu:
    """One device. Its context is the primary one, which TensorRT and every user of CUDA's runtime share."""

    control_workload: str | None = "multiply-adds"
    """The name of what `control` queues. Times of different workloads cannot be compared."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self._device = _made_by("cuDeviceGet", c_int, index)

    @property
    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", text, len(text), self._device)
        return text.value.decode()

    @property
    def capability(self) -> str:
        """As in ``9.0``."""
        return f"{self._attribute(_MAJOR)}.{self._attribute(_MINOR)}"

    @property
    def uuid(self) -> str:
        """As NVML and nvidia-smi write it."""
        raw = ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid", raw, self._device)
        return f"GPU-{uuid.UUID(bytes=raw.raw)}"

    @property
    def total_bytes(self) -> int:
        return _made_by("cuDeviceTotalMem_v2", c_size_t, self._device)

    @property
    def l2_bytes(self) -> int:
        return self._attribute(_L2_BYTES)

    @property
    def float64_rate(self) -> float:
        """Its multiply-adds a second in float64, at most. On most GPUs that is a 64th of those in float32."""
        lanes = 64 if (self._attribute(_MAJOR), self._attribute(_MINOR)) <= (8, 0) else 128
        cycles = 1000.0 * self._attribute(_KILOHERTZ) * self._attribute(_PROCESSORS)
        return lanes * cycles / self._attribute(_SINGLE_TO_DOUBLE)

    def _attribute(self, which: int) -> int:
        return _made_by("cuDeviceGetAttribute", c_int, which, self._device)

    @functools.cached_property
    def context(self) -> c_void_p:
        return c_void_p(_made_by("cuDevicePrimaryCtxRetain", c_void_p, self._device))

    def use(self) -> None:
        """Make it the current device of this thread."""
        call("cuCtxSetCurrent", self.context)

    def memory_problem(self) -> str:
        """The sentences for an allocation that has failed."""
        free = c_size_t()
        total = c_size_t()
        with contextlib.suppress(RunError):
            self.use()
            call("cuMemGetInfo_v2", byref(free), byref(total))
        return (
            f"The GPU is out of memory: {free.value / 2**30:.1f} GiB free of {self.total_bytes / 2**30:.1f} GiB. "
            "Use smaller shapes, a lower precision or a lower workspace limit."
        )

    def allocate(self, size: int) -> Memory:
        """Raises `RunError` if there is too little."""
        self.use()
        memory = self._allocate(size)
        if memory is None:
            raise RunError(f"a buffer of {size:,} bytes could not be allocated. {self.memory_problem()}")
        return memory

    def _allocate(self, size: int) -> Memory | None:
        address = c_uint64()
        if call("cuMemAlloc_v2", byref(address), c_size_t(size), allowed=_OUT_OF_MEMORY):
            return None
        return Memory(address.value, _Handle(self, address.value, "cuMemFree_v2"))

    def synchronize(self) -> None:
        """Wait for all streams."""
        self.use()
        call("cuCtxSynchronize")

    def finish_copies(self) -> None:
        """Wait for the default stream, on which `Memory` is filled and written."""
        call("cuStreamSynchronize", None)

    @functools.cached_property
    def _kernels(self) -> dict[str, c_void_p]:
        self.use()
        module = c_void_p(_made_by("cuModuleLoadData", c_void_p, ptx.SOURCE.encode()))
        return {name: c_void_p(_made_by("cuModuleGetFunction", c_void_p, module, name.encode())) for name in ptx.NAMES}

    def launch(self, kernel: str, stream: Stream, *numbers: int, everywhere: bool = True) -> None:
        """Queue one of the kernels of `ptx`, on the whole GPU or in one thread."""
        values = [c_uint64(number) for number in numbers]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        blocks, threads = (4 * self._attribute(_PROCESSORS), _THREADS) if everywhere else (1, 1)
        call("cuLaunchKernel", self._kernels[kernel], blocks, 1, 1, threads, 1, 1, 0, stream.handle, pointers, None)

    def control(self, stream: Stream) -> None:
        """Queue a fixed workload, whose time shows how fast the GPU is just now."""
        self.launch("multiply_add", stream, _CONTROL_ROUNDS, 0)


class Event:
    """A point in a stream's work."""

    def __init__(self, gpu: Gpu) -> None:
        self._own = _Handle(gpu, _made_by("cuEventCreate", c_void_p, 0), "cuEventDestroy_v2")
        self.handle = self._own.value

    def is_done(self) -> bool:
        return call("cuEventQuery", self.handle, allowed=_NOT_READY) == 0

    def synchronize(self) -> None:
        call("cuEventSynchronize", self.handle)

    def seconds_since(self, start: Event) -> float:
        return _made_by("cuEventElapsedTime", ctypes.c_float, start.handle, self.handle) / 1000


class Stream:
    """A new stream that does not wait for the default one or, given `cuda_stream`, someone else's."""

    def __init__(self, gpu: Gpu, cuda_stream: int | None = None) -> None:
        self.gpu = gpu
        gpu.use()
        if cuda_stream is None:
            cuda_stream = int(_made_by("cuStreamCreate", c_void_p, _NON_BLOCKING))
            self._own = _Handle(gpu, cuda_stream, "cuStreamDestroy_v2")
        self.cuda_stream = cuda_stream
        self.handle = c_void_p(cuda_stream)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def record(self, event: Event) -> None:
        call("cuEventRecord", event.handle, self.handle)

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy between device addresses."""
        call("cuMemcpyDtoDAsync_v2", c_uint64(target), c_uint64(source), c_size_t(size), self.handle)

    def hold_up(self, seconds: float) -> None:
        """Keep it busy for about this long."""
        self.gpu.launch("spin", self, int(seconds * _CYCLES_PER_SECOND), everywhere=False)

    def captured(self, work: Callable[[], object], times: int = 1) -> Callable[[], object]:
        """Capture what `work` queues here in a CUDA graph, and return what replays it here."""
        graph = c_void_p()
        collects = gc.isenabled()
        call("cuStreamBeginCapture_v2", self.handle, _CAPTURE_IN_THIS_THREAD)
        gc.disable()  # freeing memory would break the capture
        try:
            for _ in range(times):
                work()
        finally:
            try:
                call("cuStreamEndCapture", self.handle, byref(graph))
            finally:
                if collects:
                    gc.enable()
        try:
            executable = _made_by("cuGraphInstantiateWithFlags", c_void_p, graph, c_uint64(0))
        finally:
            call("cuGraphDestroy", graph)
        kept = _Handle(self.gpu, executable, "cuGraphExecDestroy")
        return lambda: call("cuGraphLaunch", kept.value, self.handle)


def at_once(jobs: Sequence[tuple[Stream, Callable[[], object]]], seconds: float) -> None:
    """Queue each job from a thread of its own, and wait. All streams start together, after `seconds`."""
    gpu = jobs[0][0].gpu
    gpu.synchronize()
    gate = Stream(gpu)
    opened = Event(gpu)
    gate.hold_up(seconds)
    gate.record(opened)

    def queue(stream: Stream, work: Callable[[], object]) -> None:
        gpu.use()
        call("cuStreamWaitEvent", stream.handle, opened.handle, 0)
        work()

    with ThreadPoolExecutor(len(jobs)) as threads:
        for future in [threads.submit(queue, *job) for job in jobs]:
            future.result()
    gpu.synchronize()
