"""A conformance and regression suite for TensorRT.

pytest imports this package in every project where it is installed, so the names below load only when used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trtconform import _released

if TYPE_CHECKING:
    from trtconform.backends.plugin_loading import load_plugin
    from trtconform.case import Case, Reference, Sample
    from trtconform.compare.tolerance import Tolerance
    from trtconform.compare.verdict import Verdict
    from trtconform.errors import Mismatch, TrtconformError
    from trtconform.graph.builder import GraphBuilder
    from trtconform.graph.retype import retype
    from trtconform.graph.signature import ShapeRange
    from trtconform.parallel.shard import ContextParallel, TensorParallel
    from trtconform.plugins.fields import Field
    from trtconform.plugins.network import Network
    from trtconform.plugins.plugin import Library, Plugin
    from trtconform.precision import Precision
    from trtconform.reference.expectation import judge
    from trtconform.settings import BuilderSettings
    from trtconform.summation import Summation
    from trtconform.tools.contract.check import check_plugin
    from trtconform.tools.contract.rules import ContractReport, Rule

_HOMES = {
    "BuilderSettings": "settings",
    "Case": "case",
    "ContextParallel": "parallel.shard",
    "ContractReport": "tools.contract.rules",
    "Field": "plugins.fields",
    "GraphBuilder": "graph.builder",
    "Library": "plugins.plugin",
    "Mismatch": "errors",
    "Network": "plugins.network",
    "Plugin": "plugins.plugin",
    "Precision": "precision",
    "Reference": "case",
    "Rule": "tools.contract.rules",
    "Sample": "case",
    "ShapeRange": "graph.signature",
    "Summation": "summation",
    "TensorParallel": "parallel.shard",
    "Tolerance": "compare.tolerance",
    "TrtconformError": "errors",
    "Verdict": "compare.verdict",
    "check_plugin": "tools.contract.check",
    "judge": "reference.expectation",
    "load_plugin": "backends.plugin_loading",
    "retype": "graph.retype",
}

__all__ = [
    "BuilderSettings",
    "Case",
    "ContextParallel",
    "ContractReport",
    "Field",
    "GraphBuilder",
    "Library",
    "Mismatch",
    "Network",
    "Plugin",
    "Precision",
    "Reference",
    "Rule",
    "Sample",
    "ShapeRange",
    "Summation",
    "TensorParallel",
    "Tolerance",
    "TrtconformError",
    "Verdict",
    "check_plugin",
    "judge",
    "load_plugin",
    "retype",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtconform' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtconform.{_HOMES[name]}"), name)


_released.install()
