"""Keeps the module paths and names of release 0.1 importable. Each is looked up where it lives today."""

import copy
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "backends.loading": "backends.plugin_loading",
    "backends.pipeline": "runner.build",
    "backends.tensorrt.flavor": "backends.tensorrt.compat",
    "cache": "_util.cache",
    "contract": "tools.contract",
    "files": "_util.files",
    "gate": "tools.gate",
    "goldens": "reference.goldens",
    "goldens.checker": "runner.judge",
    "graphs": "graph",
    "graphs.collectives": "parallel.collectives",
    "graphs.shard": "parallel.shard",
    "graphs.unrolling": "parallel.unrolling",
    "hunt": "tools.fuzz",
    "hunt.canvas": "tools.fuzz.sampled_graph",
    "known_issues": "tools.known_issues",
    "models": "sources",
    "models.table": "_util.toml",
    "npy": "_util.npy",
    "operators": "tools.operators",
    "oracle": "reference.oracle",
    "outcomes": "status",
    "pytest_layer": "pytest_plugin",
    "pytest_layer.building": "runner.builders",
    "ranks": "execution",
    "reporting.record": "result",
    "timing": "tools.timing",
    "triage": "tools.triage",
    "verdicts": "compare",
    "verdicts.judge": "reference.expectation",
}
"""Modules and packages. What was inside a package has moved with it, unless it is listed itself."""

_RENAMED = {
    "BuildEngine": "EngineBuilder",
    "BuildPlan": "PlanBuilder",
    "Canvas": "SampledGraph",
    "Golden": "Judge",
    "Port": "TensorSpec",
    "Record": "CaseResult",
    "Result": "Status",
}


def _emulate(model: Any, *, tf32: bool = False) -> Any:
    from trtconform.graph import loading, saving, widen

    return saving.to_proto(widen.emulate(loading.load_graph(model), tf32=tf32))


_ON_MESSAGES = {
    ("trtconform.graphs.walk", "copy_of"): copy.deepcopy,
    ("trtconform.graphs.widen", "emulate"): _emulate,
}
"""Functions that the released fixtures call with a ``ModelProto``."""


def _new_name(module: str) -> str | None:
    """Where a module of the release lives today, or None if it has not moved."""
    parts = module.split(".")
    if parts[0] != "trtconform":
        return None
    for length in range(len(parts), 1, -1):
        if moved := _MOVED.get(".".join(parts[1:length])):
            return ".".join(["trtconform", moved, *parts[length:]])
    return None


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if (self.__name__, name) in _ON_MESSAGES:
            return _ON_MESSAGES[self.__name__, name]
        module = importlib.import_module(str(_new_name(self.__name__)))
        return getattr(module, name if hasattr(module, name) else _RENAMED.get(name, name))


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        moved = _new_name(name)
        if moved is None or importlib.util.find_spec(moved) is None:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """An alias has no code of its own."""


def install() -> None:
    """Let ``import`` find the released paths."""
    sys.meta_path.append(_Finder())
