"""The versions and hardware that a result depends on."""

import dataclasses
import platform
from typing import Any

from trtconform.backends import machine, sessions
from trtconform.model.result import ELSEWHERE
from trtconform.target.release import Release

_PACKAGES = ("trtconform", "numpy", "onnx", "onnxruntime", "polygraphy", "mpi4py", "torch", "nccl4py", "pytest")

CPU_CAVEAT = "checks the graphs, their sharding and their precision, and says nothing of TensorRT's numbers"


def describe(backend: str) -> dict[str, Any]:
    """The ``environment`` of results.json."""
    release = sessions.release()
    return {
        "backend": backend,
        "tensorrt": str(release) if release else None,
        "gpus": [dataclasses.asdict(gpu) for gpu in machine.gpus()] if backend == "tensorrt" else [],
        "driver": machine.driver_version() if backend == "tensorrt" else None,
        "cpu": machine.processor(),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "packages": {name: machine.version(name) for name in _PACKAGES}
        | {"nccl": machine.version("nvidia-nccl-cu13", "nvidia-nccl-cu12")},
    }


def of_a_device(facts: dict[str, Any] | None) -> dict[str, Any]:
    """The same for a job, from the `facts` that its device has recorded. The packages are the judge's."""
    known = describe("cpu") | {"backend": "tensorrt", "tensorrt": None, "cpu": None}
    if facts is None:
        return known
    return known | {
        "tensorrt": str(Release(str(facts["module"]), str(facts["version"]))),
        "gpus": [{key: str(facts["gpu"][key]) for key in ("name", "capability")}],
        "driver": f"for CUDA {facts['cuda']}",
        "python": str(facts["python"]),
        "platform": str(facts["platform"]),
    }


def counted_gpus(environment: dict[str, Any], times: str) -> str:
    """As in ``2 × NVIDIA L4``, with `times` for the sign."""
    names = [gpu["name"] for gpu in environment["gpus"]]
    return ", ".join(f"{names.count(name)} {times} {name}" for name in dict.fromkeys(names))


def headline(environment: dict[str, Any]) -> str:
    """One line on what runs the engines."""
    if environment["backend"] == "cpu":
        return f"backend cpu (ONNX Runtime {environment['packages'].get('onnxruntime')}): {CPU_CAVEAT}"
    if not environment["gpus"]:
        return "backend tensorrt: no engine has run"
    gpus = counted_gpus(environment, "×")
    return f"backend tensorrt: {environment.get('tensorrt')} on {gpus}, driver {environment.get('driver')}"


def run_headline(results: dict[str, Any]) -> str:
    """One line on what made a run's outputs."""
    if results["tests"] and all(test["backend"] == ELSEWHERE for test in results["tests"]):
        return "the outputs were made elsewhere, and are held against the model"
    return headline(results["environment"])


def flattened(environment: dict[str, Any]) -> dict[str, str]:
    """Each fact and package by its name."""
    gpus = ", ".join(gpu["name"] for gpu in environment["gpus"])
    entries = environment | {"gpus": gpus, "packages": None} | environment["packages"]
    return {name: str(value) for name, value in entries.items() if value}


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """A line for each fact that has changed."""
    old = flattened(before)
    new = flattened(after)
    return [
        f"{name}: {old.get(name, 'none')} -> {new.get(name, 'none')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
