"""Measuring what quantizing cost: a case's graph against its float model, both by the oracle."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import progress, tensors
from trtconform.case import Case
from trtconform.compare import similarity
from trtconform.compare.hidden_error import HiddenError
from trtconform.compare.parts import PartErrors
from trtconform.graph import fp32_regions, walk
from trtconform.model.loss import DEFAULT_MAX_LOSS, LayerLoss, Loss, OutputLoss
from trtconform.model.samples import Sample
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.reference.source_model import float_model_of

_MOST_LAYERS = 5
_WORTH_SHOWING = 1.1
"""Times the error of the whole output."""
_ON_RANK = "@rank"


@functools.lru_cache(maxsize=1)  # it is the same in every precision
def measure_loss(case: Case, samples: tuple[Sample, ...]) -> Loss:
    """The loss of a case that has a float model. The layers are ranked on the sample that loses most."""
    float_model = float_model_of(case)
    assert float_model is not None
    case.register_plugins()
    parent = float_model.graph
    meter = LossMeter(parent)
    errors = {}
    for sample in samples:
        progress.report(f"{case.name}: measuring what quantizing cost on the sample {sample.name}")
        errors[sample] = meter.add(evaluate(case.graph, sample.inputs).values, evaluate(parent, sample.inputs).values)
    layers: tuple[LayerLoss, ...] = ()
    if not meter.is_of_ranks:  # a rank's product is only a part of the float model's
        layers = _layer_losses(case.graph, parent, max(samples, key=errors.__getitem__))
    return meter.loss(case.max_loss, layers)


class LossMeter:
    """Adds up how far some outputs are from those of a float model, over the samples."""

    def __init__(self, float_model: ir.Model) -> None:
        values = float_model.graph.outputs
        self._outputs = {walk.name_of(value): walk.name_of(value).partition(_ON_RANK)[0] for value in values}
        self._totals = {
            self._outputs[walk.name_of(value)]: _Totals(_are_logits(value), _ranked_axis(value)) for value in values
        }
        self.is_of_ranks = len(self._totals) < len(self._outputs)

    def add(self, actual: tensors.Tensors, expected: tensors.Tensors) -> float:
        """Returns this sample's largest relative error."""
        return max(self._totals[output].add(actual[name], expected[name]) for name, output in self._outputs.items())

    def loss(self, max_loss: float | None, layers: tuple[LayerLoss, ...] = ()) -> Loss:
        """Of all samples so far."""
        limit = DEFAULT_MAX_LOSS if max_loss is None else max_loss
        losses = tuple(total.loss(output) for output, total in self._totals.items())
        return Loss(losses, layers, limit if np.isfinite(limit) else None)


class _Totals:
    """One output's values, over the samples and the ranks."""

    def __init__(self, are_logits: bool, ranked_axis: int | None) -> None:
        self._are_logits = are_logits
        self._ranked_axis = ranked_axis
        self._hidden = HiddenError(are_logits)
        self._parts = PartErrors()
        self._actual: list[np.ndarray] = []
        self._expected: list[np.ndarray] = []
        self._agreements: list[np.ndarray] = []
        self._divergences: list[np.ndarray] = []

    def add(self, actual: np.ndarray, expected: np.ndarray) -> float:
        """Returns this sample's relative error."""
        actual = tensors.to_host(actual)
        expected = tensors.to_host(expected)
        if actual.shape != expected.shape:  # of a selection, say: no value has its counterpart
            actual = np.full(expected.shape, np.nan)
        if not tensors.is_float(expected.dtype):
            self._agreements.append(np.ravel(self._are_kept(actual, expected)))
            return 1 - (_mean(self._agreements[-1:]) or 0.0) if expected.size else 0.0
        self._hidden.add(actual, expected)
        self._parts.add(actual, expected)
        self._actual.append(actual.ravel())
        self._expected.append(expected.ravel())
        if self._are_logits and expected.ndim and expected.shape[-1] > 1:
            self._agreements.append(np.ravel(similarity.same_top1(actual, expected)))
            self._divergences.append(np.ravel(similarity.kl_divergence(actual, expected)))
        return similarity.relative_error(actual, expected)

    def _are_kept(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """For each integer, whether it is the same. Of a TopK's indices the order does not count."""
        axis = self._ranked_axis
        if axis is None or not expected.size:
            return actual == expected
        rows = (np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]) for array in (expected, actual))
        return np.array([np.isin(wanted, got) for wanted, got in zip(*rows, strict=True)])

    def loss(self, name: str) -> OutputLoss:
        top1 = _mean(self._agreements)
        if not self._expected:
            return OutputLoss(name, None, top1=top1)
        pair = (np.concatenate(self._actual), np.concatenate(self._expected))
        error = similarity.relative_error(*pair)
        hidden = self._hidden.error if self._hidden.error > _WORTH_SHOWING * error else None
        parts = self._parts.errors if hidden and len(self._parts.errors) == 2 else None  # the same in every sample
        return OutputLoss(name, error, similarity.cosine(*pair), top1, _mean(self._divergences), hidden, parts)


def _mean(parts: Sequence[np.ndarray]) -> float | None:
    return float(np.concatenate(parts).mean()) if any(part.size for part in parts) else None


def _ranked_axis(output: ir.Value) -> int | None:
    """For the indices of a TopK, its axis."""
    node = _source(output, lambda info: info.casts or info is ops.named("Identity"))
    return node.attributes.get_int("axis", -1) if node and node.op_type == "TopK" else None


def _are_logits(output: ir.Value) -> bool:
    """By its name, or because it comes straight from a linear layer."""
    if "logit" in walk.name_of(output).lower():
        return True
    node = _source(output, _may_precede_an_output)
    if node and node.op_type == "Add" and any(value.is_initializer() for value in walk.reads(node)):
        node = next(filter(None, (_source(value, _may_precede_an_output) for value in walk.reads(node))), None)
    return (
        node is not None
        and node.op_type in ("MatMul", "Gemm")
        and _source(node.inputs[1], _may_precede_an_output) is None
    )


def _keeps_values(info: ops.OpInfo) -> bool:
    return info.rearranges or info.casts


def _may_precede_an_output(info: ops.OpInfo) -> bool:
    return _keeps_values(info) or info.scales


def _source(value: ir.Value | None, skipped: Callable[[ops.OpInfo], bool]) -> ir.Node | None:
    """The node that makes a value, looking through some operators."""
    node = value.producer() if value is not None else None
    return _source(node.inputs[0], skipped) if node and skipped(ops.of(node)) else node


def _layer_losses(model: ir.Model, parent: ir.Model, sample: Sample) -> tuple[LayerLoss, ...]:
    """Each quantized product's result is replaced by the float model's, so that no loss is handed on."""
    by_result = {walk.name_of(node.outputs[0]): node for node in parent.graph if ops.of(node).linear_layer}
    by_label = {walk.label(node): node for node in by_result.values()}
    originals = {}
    for node in model.graph:
        sources = [_source(value, _keeps_values) for value in node.inputs[:2]] if ops.of(node).linear_layer else []
        if any(source and source.op_type.endswith("DequantizeLinear") for source in sources):
            result = walk.name_of(node.outputs[0])
            if original := by_result.get(result) or by_label.get(walk.label(node)):
                originals[result] = original
    if not originals:
        return ()
    exact = evaluate(
        parent, sample.inputs, also=[walk.name_of(original.outputs[0]) for original in originals.values()]
    ).values
    losses = []

    def hook(node: ir.Node, inputs: Sequence[Any], compute: Callable[[Sequence[Any]], Sequence[Any]]) -> Sequence[Any]:
        results = compute(inputs)
        original = originals.get(walk.name_of(node.outputs[0]))
        if original is None or (expected := exact[walk.name_of(original.outputs[0])]).shape != results[0].shape:
            return results
        module = "".join(path for path, _ in fp32_regions.modules(original)[-1:])
        losses.append(
            LayerLoss(walk.label(original), original.op_type, module, similarity.relative_error(results[0], expected))
        )
        return [expected]

    evaluate(model, sample.inputs, hook=hook)
    return tuple(sorted(losses, key=lambda layer: -layer.error)[:_MOST_LAYERS])
