"""A conformance and regression suite for TensorRT.

pytest imports this package in every project where it is installed, so the names below load only when used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtconform.backends.loading import load_plugin
    from trtconform.case import Case, Reference, Sample
    from trtconform.contract.check import check_plugin
    from trtconform.contract.rules import ContractReport, Rule
    from trtconform.errors import Mismatch, TrtconformError
    from trtconform.graphs.retype import retype
    from trtconform.graphs.shard import ContextParallel, TensorParallel
    from trtconform.graphs.signature import ShapeRange
    from trtconform.plugins.fields import Field
    from trtconform.plugins.network import Network
    from trtconform.plugins.plugin import Library, Plugin
    from trtconform.precision import Precision
    from trtconform.settings import BuilderSettings
    from trtconform.summation import Summation
    from trtconform.verdicts.judge import judge
    from trtconform.verdicts.tolerance import Tolerance
    from trtconform.verdicts.verdict import Verdict

_HOMES = {
    "BuilderSettings": "settings",
    "Case": "case",
    "ContextParallel": "graphs.shard",
    "ContractReport": "contract.rules",
    "Field": "plugins.fields",
    "Library": "plugins.plugin",
    "Mismatch": "errors",
    "Network": "plugins.network",
    "Plugin": "plugins.plugin",
    "Precision": "precision",
    "Reference": "case",
    "Rule": "contract.rules",
    "Sample": "case",
    "ShapeRange": "graphs.signature",
    "Summation": "summation",
    "TensorParallel": "graphs.shard",
    "Tolerance": "verdicts.tolerance",
    "TrtconformError": "errors",
    "Verdict": "verdicts.verdict",
    "check_plugin": "contract.check",
    "judge": "verdicts.judge",
    "load_plugin": "backends.loading",
    "retype": "graphs.retype",
}

__all__ = [
    "BuilderSettings",
    "Case",
    "ContextParallel",
    "ContractReport",
    "Field",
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
