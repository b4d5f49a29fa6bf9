"""A conformance and regression suite for TensorRT.

pytest imports this package in every project where it is installed, so the names below load only when used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtconform.backends.base import Engine
    from trtconform.backends.plugin_loading import load_plugin
    from trtconform.case import Case, Reference
    from trtconform.compare.tolerance import Tolerance
    from trtconform.compare.verdict import Verdict
    from trtconform.data.dataset import Dataset
    from trtconform.errors import Mismatch, TrtconformError
    from trtconform.graph.builder import GraphBuilder
    from trtconform.graph.retype import retype
    from trtconform.graph.signature import ShapeRange
    from trtconform.model.arithmetic import Arithmetic
    from trtconform.model.checklist import Check, Item, Subject
    from trtconform.model.kernel_verdict import LayersVerdict
    from trtconform.model.loss import Loss
    from trtconform.model.precision import Precision
    from trtconform.model.result import CaseResult, Cause
    from trtconform.model.samples import Precomputed, Sample, Step
    from trtconform.model.scores import Score
    from trtconform.model.settings import BuilderSettings, Stage
    from trtconform.model.summation import Summation
    from trtconform.parallel.placement import Partial, Replicate, Shard
    from trtconform.parallel.shard import ContextParallel, TensorParallel
    from trtconform.plugins.fields import Field
    from trtconform.plugins.network import Network
    from trtconform.plugins.plugin import Library, Plugin
    from trtconform.processes.world import World
    from trtconform.pytest_plugin.benchmarks import Latency
    from trtconform.pytest_plugin.conformance import Conforms
    from trtconform.pytest_plugin.contracts import CheckPlugin
    from trtconform.runner.builders import EngineBuilder, PlanBuilder
    from trtconform.runner.expected import Expected, judge
    from trtconform.runner.golden import Judge
    from trtconform.runner.run import run
    from trtconform.runner.run_case import RunCase
    from trtconform.status import Status
    from trtconform.tools.contract.check import check_plugin
    from trtconform.tools.contract.rules import ContractReport, Rule

_HOMES = {
    "Arithmetic": "model.arithmetic",
    "BuilderSettings": "model.settings",
    "Case": "case",
    "CaseResult": "model.result",
    "Cause": "model.result",
    "Check": "model.checklist",
    "CheckPlugin": "pytest_plugin.contracts",
    "Conforms": "pytest_plugin.conformance",
    "ContextParallel": "parallel.shard",
    "ContractReport": "tools.contract.rules",
    "Engine": "backends.base",
    "EngineBuilder": "runner.builders",
    "Expected": "runner.expected",
    "Field": "plugins.fields",
    "GraphBuilder": "graph.builder",
    "Item": "model.checklist",
    "Judge": "runner.golden",
    "Latency": "pytest_plugin.benchmarks",
    "LayersVerdict": "model.kernel_verdict",
    "Library": "plugins.plugin",
    "Loss": "model.loss",
    "Mismatch": "errors",
    "Network": "plugins.network",
    "Partial": "parallel.placement",
    "PlanBuilder": "runner.builders",
    "Plugin": "plugins.plugin",
    "Precision": "model.precision",
    "Precomputed": "model.samples",
    "Reference": "case",
    "Replicate": "parallel.placement",
    "Rule": "tools.contract.rules",
    "RunCase": "runner.run_case",
    "Sample": "model.samples",
    "ShapeRange": "graph.signature",
    "Shard": "parallel.placement",
    "Stage": "model.settings",
    "Status": "status",
    "Step": "model.samples",
    "Subject": "model.checklist",
    "Summation": "model.summation",
    "Dataset": "data.dataset",
    "Score": "model.scores",
    "TensorParallel": "parallel.shard",
    "Tolerance": "compare.tolerance",
    "TrtconformError": "errors",
    "Verdict": "compare.verdict",
    "World": "processes.world",
    "check_plugin": "tools.contract.check",
    "judge": "runner.expected",
    "load_plugin": "backends.plugin_loading",
    "retype": "graph.retype",
    "run": "runner.run",
}

__all__ = [
    "Arithmetic",
    "BuilderSettings",
    "Case",
    "CaseResult",
    "Cause",
    "Check",
    "CheckPlugin",
    "Conforms",
    "ContextParallel",
    "ContractReport",
    "Dataset",
    "Engine",
    "EngineBuilder",
    "Expected",
    "Field",
    "GraphBuilder",
    "Item",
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
    "RunCase",
    "Sample",
    "Score",
    "ShapeRange",
    "Shard",
    "Stage",
    "Status",
    "Step",
    "Subject",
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
