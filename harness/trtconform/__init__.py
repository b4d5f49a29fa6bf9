"""A conformance and regression suite for TensorRT.

pytest imports this package in every project where it is installed, so the names below load only when used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtconform.case import Case, Reference, Sample
    from trtconform.errors import Mismatch, TrtconformError
    from trtconform.graphs.retype import retype
    from trtconform.graphs.shard import ContextParallel, TensorParallel
    from trtconform.graphs.signature import ShapeRange
    from trtconform.precision import Precision
    from trtconform.summation import Summation
    from trtconform.verdicts.judge import judge
    from trtconform.verdicts.tolerance import Tolerance
    from trtconform.verdicts.verdict import Verdict

_HOMES = {
    "Case": "case",
    "ContextParallel": "graphs.shard",
    "Mismatch": "errors",
    "Precision": "precision",
    "Reference": "case",
    "Sample": "case",
    "ShapeRange": "graphs.signature",
    "Summation": "summation",
    "TensorParallel": "graphs.shard",
    "Tolerance": "verdicts.tolerance",
    "TrtconformError": "errors",
    "Verdict": "verdicts.verdict",
    "judge": "verdicts.judge",
    "retype": "graphs.retype",
}

__all__ = [
    "Case",
    "ContextParallel",
    "Mismatch",
    "Precision",
    "Reference",
    "Sample",
    "ShapeRange",
    "Summation",
    "TensorParallel",
    "Tolerance",
    "TrtconformError",
    "Verdict",
    "judge",
    "retype",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtconform' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtconform.{_HOMES[name]}"), name)
