"""From what a user names to a metric, and adding one up over a dataset."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtconform._util import tensors
from trtconform._util.toml import suggestion
from trtconform._util.user_code import blamed_on
from trtconform.data.dataset import Example
from trtconform.data.functions import find_function, names_function
from trtconform.data.metrics import shipped
from trtconform.data.metrics.base import Metric, compare
from trtconform.data.metrics.boxes import BoxMap
from trtconform.errors import InputError, SetupError
from trtconform.model.scores import Score

Function = str | Callable[..., Any]
"""A function, or ``FILE.py:FUNCTION``."""

SHIPPED: dict[str, Metric] = {
    "top1": shipped.TopK(1),
    "top5": shipped.TopK(5),
    "map": BoxMap(),
    "iou": shipped.MaskIou(),
    "wer": shipped.ErrorRate(of_words=True),
    "cer": shipped.ErrorRate(of_words=False),
    "psnr": shipped.Psnr(),
    "ssim": shipped.Ssim(),
    "cosine": shipped.Cosine(),
    "recall": shipped.Recall(),
}


class _Own(Metric):
    """The mean of a user's function of a prediction and its label."""

    is_a_share = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.higher_is_better = bool(getattr(function, "higher_is_better", True))

    def answer(self, prediction: Any) -> Any:
        return prediction

    def measure(self, prediction: Any, label: Any) -> Sequence[Any]:
        return [float(value) for value in np.ravel(self._function(prediction, label))]


def is_function(metric: Function) -> bool:
    """Whether it is the user's own."""
    return callable(metric) or names_function(metric)


def name_of(metric: Function) -> str:
    """What the reports call it."""
    if callable(metric):
        return str(getattr(metric, "__name__", "metric"))
    return metric.rpartition(":")[2] if names_function(metric) else metric.strip().lower()


def choose(metric: Function) -> Metric:
    """Raises an error for one that is unknown, or whose library is not installed."""
    if is_function(metric):
        return _Own(metric if callable(metric) else find_function(metric, "scores a prediction against its label"))
    name = name_of(metric)
    if name not in SHIPPED:
        raise InputError(f"there is no metric {metric!r}. {suggestion(name, SHIPPED)} Or give FILE.py:FUNCTION.")
    if SHIPPED[name].extra and importlib.util.find_spec(SHIPPED[name].extra) is None:
        raise SetupError(f"the metric {name} needs {SHIPPED[name].extra}. Run `pip install 'trtconform[metrics]'`.")
    return SHIPPED[name]


def predictor(postprocess: Function | None) -> Callable[[tensors.Tensors], Any]:
    """From a run's outputs to what the metrics take: by default the only output, or else all by name."""
    function = find_function(postprocess, "decodes the outputs") if isinstance(postprocess, str) else postprocess

    def predict(outputs: tensors.Tensors) -> Any:
        arrays = {name: _plain(values) for name, values in outputs.items()}
        if function is None:
            return next(iter(arrays.values())) if len(arrays) == 1 else arrays
        with blamed_on(f"the function {name_of(function)}"):
            return function(arrays)

    return predict


def _plain(values: tensors.Tensor) -> np.ndarray:
    """A copy, which the user's code may change. Half types are widened, so that it computes alike for both models."""
    array = tensors.to_host(values)
    return array.astype(np.float32 if tensors.is_float(array.dtype) and array.itemsize < 4 else array.dtype)


class Meter:
    """Adds up one metric, for an engine and for its float model."""

    def __init__(self, metric: Function) -> None:
        self.name = name_of(metric)
        self._metric = choose(metric)
        self._samples: list[str] = []
        self._of_engine: list[Any] = []
        self._of_float: list[Any] = []
        self._labelled: bool | None = None

    def add(self, example: Example, of_engine: Any, of_float: Any) -> None:
        """One sample's predictions."""
        label = tensors.to_host(example.label) if tensors.is_torch(example.label) else example.label
        if self._labelled not in (None, label is not None):
            raise InputError(f"{example.name} is unlike the samples before it. Give all a label, or none.")
        self._labelled = label is not None
        if isinstance(of_float, dict) and isinstance(self._metric, shipped.TopK | shipped.MaskIou | shipped.Cosine):
            raise InputError(f"{self.name} takes one array, and has {list(of_float)}. Pick one with --postprocess.")
        with blamed_on(f"the metric {self.name}, on {example.name},"):
            label = self._metric.answer(of_float) if label is None else label
            ours, theirs = (self._metric.measure(own, label) for own in (of_engine, of_float))
            pairs = list(zip(ours, theirs, strict=True))
        self._samples += [f"{example.name}[{row}]" for row in range(len(pairs))] if len(pairs) != 1 else [example.name]
        self._of_engine += ours
        self._of_float += theirs

    def score(self, max_drop: float) -> Score:
        """That of all samples so far."""
        measured = (self._samples, self._of_engine, self._of_float)
        return compare(self.name, self._metric, *measured, labelled=bool(self._labelled), max_drop=max_drop)
