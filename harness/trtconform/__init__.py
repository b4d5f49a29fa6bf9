"""A conformance and regression suite for TensorRT.

pytest imports this package in every project where it is installed, so the names below load only when used.
"""

import importlib
from typing import TYPE_CHECKING, Any


if TYPE_CHECKING:
    from trtconform.arithmetic import Arithmetic
    from trtconform.backends.base import Engine
    from trtconform.backends.plugin_loading import load_plugin
    from trtconform.case import Case, Reference
    from trtconform.compare.tolerance import Tolerance
    from trtconform.compare.verdict import Verdict
    from trtconform.errors import Mismatch, TrtconformError
    from trtconform.execution.world import World
    from trtconform.graph.builder import GraphBuilder
    from trtconform.graph.retype import retype
    from trtconform.graph.signature import ShapeRange
    from trtconform.layers import LayersVerdict
    from trtconform.loss import Loss
    from trtconform.parallel.placement import Partial, Replicate, Shard
    from trtconform.parallel.shard import ContextParallel, TensorParallel
    from trtconform.plugins.fields import Field
    from trtconform.plugins.network import Network
    from trtconform.plugins.plugin import Library, Plugin
    from trtconform.precision import Precision
    from trtconform.pytest_plugin.benchmarks import Latency
    from trtconform.pytest_plugin.conformance import Conforms
    from trtconform.pytest_plugin.contracts import CheckPlugin
    from trtconform.reference.expectation import Expected, judge
    from trtconform.result import CaseResult
    from trtconform.runner.builders import EngineBuilder, PlanBuilder
    from trtconform.runner.judge import Judge
    from trtconform.runner.run import run
    from trtconform.samples import Precomputed, Sample, Step
    from trtconform.settings import BuilderSettings, Stage
    from trtconform.status import Status
    from trtconform.summation import Summation
    from trtconform.tools.contract.check import check_plugin
    from trtconform.tools.contract.rules import ContractReport, Rule

_HOMES = {
    "Arithmetic": "arithmetic",
    "BuilderSettings": "settings",
    "Case": "case",
    "CaseResult": "result",
    "CheckPlugin": "pytest_plugin.contracts",
    "Conforms": "pytest_plugin.conformance",
    "ContextParallel": "parallel.shard",
    "ContractReport": "tools.contract.rules",
    "Engine": "backends.base",
    "EngineBuilder": "runner.builders",
    "Expected": "reference.expectation",
    "Field": "plugins.fields",
    "GraphBuilder": "graph.builder",
    "Judge": "runner.judge",
    "Latency": "pytest_plugin.benchmarks",
    "LayersVerdict": "layers",
    "Library": "plugins.plugin",
    "Loss": "loss",
    "Mismatch": "errors",
    "Network": "plugins.network",
    "Partial": "parallel.placement",
    "PlanBuilder": "runner.builders",
    "Plugin": "plugins.plugin",
    "Precision": "precision",
    "Precomputed": "samples",
    "Reference": "case",
    "Replicate": "parallel.placement",
    "Rule": "tools.contract.rules",
    "Sample": "samples",
    "ShapeRange": "graph.signature",
    "Shard": "parallel.placement",
    "Stage": "settings",
    "Status": "status",
    "Step": "samples",
    "Summation": "summation",
    "TensorParallel": "parallel.shard",
    "Tolerance": "compare.tolerance",
    "TrtconformError": "errors",
    "Verdict": "compare.verdict",
    "World": "execution.world",
    "check_plugin": "tools.contract.check",
    "judge": "reference.expectation",
    "load_plugin": "backends.plugin_loading",
    "retype": "graph.retype",
    "run": "runner.run",
}

__all__ = [
    "Arithmetic",
    "BuilderSettings",
    "Case",
    "CaseResult",
    "CheckPlugin",
    "Conforms",
    "ContextParallel",
    "ContractReport",
    "Engine",
    "EngineBuilder",
    "Expected",
    "Field",
    "GraphBuilder",
    "Judge",
    "Latency",
    "LayersVerdict",
    "Library",
    "Loss",
    "Mismatch",
    "Network",
    "Partial",
    "PlanBuilder",
    "Plugin",
    "Precision",
    "Precomputed",
    "Reference",
    "Replicate",
    "Rule",
    "Sample",
    "ShapeRange",
    "Shard",
    "Stage",
    "Status",
    "Step",
    "Summation",
    "TensorParallel",
    "Tolerance",
    "TrtconformError",
    "Verdict",
    "World",
    "check_plugin",
    "judge",
    "load_plugin",
    "retype",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtconform' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtconform.{_HOMES[name]}"), name)
