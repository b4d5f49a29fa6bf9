"""Holding a module's exported graph to the module, both in float64.

The graph's values then stand for the module's in every precision, and on any number of ranks.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch

from trtconform._util import tensors
from trtconform.compare.assess import assess
from trtconform.compare.budget import measure_budget
from trtconform.compare.expected import Expectation, ExpectedOutput
from trtconform.compare.similarity import relative_error
from trtconform.compare.verdict import Verdict
from trtconform.graph import walk
from trtconform.graph.pytorch import calling
from trtconform.graph.pytorch.export import Export
from trtconform.graph.signature import Signature
from trtconform.model.arithmetic import Arithmetic
from trtconform.model.precision import Precision
from trtconform.reference.oracle.evaluate import evaluate

_AGREES = 1e-5
_LINES = 3
"""Of a failure. The later ones are hints about engines."""


def judge_export(export: Export, inputs: tensors.Tensors) -> Verdict:
    """An exporter folds constants in fp32, so the graph may be as far from the module as the module in fp32 is."""
    signature = Signature.of(export.graph)
    inputs = signature.conform(inputs)
    exact = calling.run(export.flat, inputs, torch.float64).values()
    rounded = calling.run(export.flat, inputs, torch.float32).values()
    evaluation = evaluate(export.graph, inputs)
    expected = {}
    for (name, port), values, baseline in zip(signature.outputs.items(), exact, rounded, strict=True):
        budget = None
        if tensors.is_float(port.dtype) and values.size and values.shape == baseline.shape:
            budget = measure_budget(values, baseline, port.dtype, evaluation.summation)
        expected[name] = ExpectedOutput(shape=values.shape, dtype=port.dtype, values=values, budget=budget)
    outputs = {name: tensors.convert(evaluation.values[name], port.dtype) for name, port in signature.outputs.items()}
    verdict = assess(outputs, Expectation(Precision.FP32, expected, "the module"), arithmetic=Arithmetic.ieee())
    if not verdict.wrong:
        return verdict
    first, *others = sorted(verdict.outputs, key=lambda output: not output.wrong)
    problems = list(first.problems[:_LINES])
    if path := _first_difference(export, inputs):
        problems.append(f"they first differ after the submodule {path}")
    return Verdict((dataclasses.replace(first, problems=tuple(problems)), *others))


def _first_difference(export: Export, inputs: tensors.Tensors) -> str | None:
    """The first submodule whose result is not among those of its nodes."""
    results: dict[str, np.ndarray] = {}

    def keep(path: str, module: torch.nn.Module, arguments: Any, result: Any) -> None:
        if results and isinstance(module, torch.nn.modules.batchnorm._BatchNorm):  # folded into the layer before
            results.popitem()
        elif isinstance(result, torch.Tensor):
            results.setdefault(path, tensors.to_host(result.clone()))

    parts = dict(export.flat.module.named_modules())
    hooks = [part.register_forward_hook(functools.partial(keep, path)) for path, part in parts.items() if path]
    try:
        calling.run(export.flat, inputs, torch.float64)
    finally:
        for hook in hooks:
            hook.remove()
    nodes = list(export.graph.graph)
    made = {
        path: [walk.name_of(node.outputs[0]) for node in nodes if walk.label(node).startswith(f"{path}/")]
        for path in results
    }
    values = evaluate(export.graph, inputs, also=[name for names in made.values() for name in names]).values
    for path, wanted in results.items():
        alike = [values[name] for name in made[path] if np.shape(values[name]) == wanted.shape]
        if alike and all(relative_error(array, wanted) > _AGREES for array in alike):
            return f"{path} ({type(parts[path]).__name__})"
    return None
