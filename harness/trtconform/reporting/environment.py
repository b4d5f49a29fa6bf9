"""The versions and hardware that a result depends on."""

import dataclasses
import platform
from typing import Any

from trtconform.backends import machine

_PACKAGES = ("trtconform", "numpy", "onnx", "onnxruntime", "polygraphy", "mpi4py", "torch", "nccl4py", "pytest")

CPU_CAVEAT = "checks the graphs, their sharding and their precision, and says nothing of TensorRT's numbers"


def describe(backend: str) -> dict[str, Any]:
    module = machine.tensorrt_module()
    flavor = "TensorRT-RTX" if module == "tensorrt_rtx" else "TensorRT"
    return {
        "backend": backend,
        "tensorrt": f"{flavor} {machine.tensorrt_version()}" if module else None,
        "gpus": [dataclasses.asdict(gpu) for gpu in machine.gpus()] if backend == "tensorrt" else [],
        "driver": machine.driver_version() if backend == "tensorrt" else None,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "packages": {name: machine.version(name) for name in _PACKAGES}
        | {"nccl": machine.version("nvidia-nccl-cu13", "nvidia-nccl-cu12")},
    }


def headline(environment: dict[str, Any]) -> str:
    if environment["backend"] == "cpu":
        return f"backend cpu (ONNX Runtime {environment['packages']['onnxruntime']}): {CPU_CAVEAT}"
    names = [gpu["name"] for gpu in environment["gpus"]]
    gpus = ", ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
    return f"backend tensorrt: {environment['tensorrt']} on {gpus}, driver {environment['driver']}"
