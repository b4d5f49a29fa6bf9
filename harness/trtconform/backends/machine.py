"""What this machine has, found without importing torch or TensorRT."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from trtconform.errors import RunError

TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx")
_COMPUTE_CAPABILITY = (75, 76)  # CUdevice_attribute: major, minor


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    driver, count = _driver(), ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    found = []
    for index in range(count.value):
        name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
        failed = driver.cuDeviceGetName(name, len(name), index)
        for part, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True):
            failed |= driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, index)
        found.append(Gpu("unknown", "unknown") if failed else Gpu(name.value.decode(), f"{major.value}.{minor.value}"))
    return tuple(found)


def gpu_memory() -> int:
    """The bytes of the first GPU; 0 without one."""
    driver, size = _driver(), ctypes.c_size_t()
    return 0 if driver is None or driver.cuDeviceTotalMem_v2(ctypes.byref(size), 0) else size.value


def copy_on_stream(target: int, source: int, size: int, stream: int) -> None:
    """Between device addresses. It is queued sooner than torch would."""
    driver, wide = _driver(), ctypes.c_uint64
    if driver is None or (code := driver.cuMemcpyDtoDAsync_v2(wide(target), wide(source), wide(size), wide(stream))):
        raise RunError(f"CUDA could not copy {size:,} bytes (error {driver and code}). Check the GPU with nvidia-smi.")


@functools.cache
def nvml() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library


@functools.cache
def driver_version() -> str | None:
    library, text = nvml(), ctypes.create_string_buffer(96)
    return None if library is None or library.nvmlSystemGetDriverVersion(text, len(text)) else text.value.decode()


def processor() -> str:
    """Its name, and how many cores this process may use."""
    name = platform.machine()
    with contextlib.suppress(OSError):
        found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        name = " ".join(found[1].split()) if found else name
    return f"{name}, {len(os.sched_getaffinity(0))} cores"


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def tensorrt_module() -> str | None:
    """``tensorrt`` if installed, else ``tensorrt_rtx``. TRTCONFORM_TENSORRT picks one where both are."""
    chosen = os.environ.get("TRTCONFORM_TENSORRT")
    return next((name for name in TENSORRT_MODULES if chosen in (None, "", name) and installed(name)), None)


def version(*distributions: str) -> str | None:
    """The version of the first of these that is installed."""
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def tensorrt_version() -> str | None:
    module = tensorrt_module()
    if module is None:
        return None
    return version(module, f"{module}_cu13", f"{module}_cu12") or "unknown"
