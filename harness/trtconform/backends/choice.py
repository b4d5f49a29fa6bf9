"""Choosing a backend."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trtconform.backends import machine, sessions
from trtconform.errors import InputError, SetupError

if TYPE_CHECKING:
    from trtconform._util.cache import Cache
    from trtconform.backends.base import Backend, Builder

BACKENDS = ("auto", "tensorrt", "cpu")


def resolve(name: str) -> str:
    """``tensorrt`` or ``cpu``. A GPU that cannot be used is an error, so that no run falls back unnoticed."""
    if name not in BACKENDS:
        raise InputError(f"unknown backend {name!r}. Use one of {', '.join(BACKENDS)}.")
    if name == "auto" and sessions.other_python() and not machine.gpus() and (reason := why_no_builder()):
        raise SetupError(f"{reason}. Run where there is one, or judge that machine's engines by `trtconform pack`.")
    if name == "cpu" or (name == "auto" and not machine.gpus()):
        return "cpu"
    if not machine.gpus():
        raise SetupError(
            "the tensorrt backend needs an NVIDIA GPU, and none was found. Check the driver and CUDA_VISIBLE_DEVICES, "
            "or pass --backend cpu, which does not check TensorRT's numbers."
        )
    if sessions.other_python():
        return "tensorrt"
    needs = {"TensorRT": machine.tensorrt_module(), "torch": machine.installed("torch")}
    if missing := [need for need, found in needs.items() if not found]:
        raise SetupError(
            f"there is a GPU, but no {' and no '.join(missing)}. Install trtconform's [tensorrt] or [rtx] extra, "
            "name a Python that has TensorRT with --tensorrt-python, "
            "or pass --backend cpu, which does not check TensorRT's numbers."
        )
    return "tensorrt"


def open_backend(name: str, cache: Cache | None = None, *, lazy: bool = False) -> Backend:
    """The backend of this name. `cache` keeps TensorRT's plans. A `lazy` one does not start torch until it needs it."""
    if resolve(name) == "cpu":
        from trtconform.backends.cpu.backend import CpuBackend

        return CpuBackend()
    from trtconform.backends.tensorrt.backend import TensorRTBackend

    return TensorRTBackend(cache, lazy=lazy)


def why_no_builder() -> str | None:
    """Why TensorRT cannot build plans here, or None if it can. Only TensorRT-RTX builds without a GPU."""
    release = sessions.release()
    if release and (release.is_rtx or machine.gpus()):
        return None
    if sessions.other_python():
        return f"{release} of {sessions.other_python()} needs a GPU, and none was found"
    return "no TensorRT that can build here; install trtconform's [builder] extra"


def open_builder(cache: Cache | None = None) -> Builder:
    """TensorRT's builder, also where nothing can run its plans."""
    if reason := why_no_builder():
        raise SetupError(reason)
    from trtconform.backends.tensorrt.builder import TensorRTBuilder

    return TensorRTBuilder(cache)
