"""The metrics that come with trtconform, but for that of boxes. docs/reference/metrics.md says what each takes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtconform.data.metrics.base import Metric

_PEAK_PSNR = 100.0
_INVISIBLE_PSNR = 40.0
_BLOCK = 1024


def _rows(values: Any) -> np.ndarray:
    array = np.asarray(values, np.float64)
    return array.reshape(-1, array.shape[-1])


class TopK(Metric):
    """The share of the rows whose label is among the `k` highest scores."""

    def __init__(self, k: int) -> None:
        self._k = k

    def answer(self, prediction: Any) -> Any:
        return _rows(prediction).argmax(1)

    def measure(self, prediction: Any, label: Any) -> Sequence[Any]:
        scores = _rows(prediction)
        classes = np.reshape(label, len(scores))
        if scores.shape[1] <= self._k or not all(0 <= own < scores.shape[1] and own == int(own) for own in classes):
            raise ValueError(f"it needs more than {self._k} scores a row, and labels that are indices of those")
        best = np.argsort(-scores, kind="stable")[:, : self._k]
        return ((best == classes[:, None]).any(1) & ~np.isnan(scores).any(1)).tolist()


class MaskIou(Metric):
    """Intersection over union of all pixels: of the foreground or, with more classes, the mean over those."""

    def answer(self, prediction: Any) -> Any:
        values = np.asarray(prediction)
        if values.dtype.kind != "f":
            return values
        if values.ndim == 4 and values.shape[1] > 1:
            return values.argmax(1)
        return values > (0.5 if np.nanmin(values) >= 0 and np.nanmax(values) <= 1 else 0.0)

    def measure(self, prediction: Any, label: Any) -> Sequence[Any]:
        found = self.answer(prediction)
        is_binary = found.dtype == bool
        found = found.reshape(len(found) if found.ndim > 2 else 1, -1)
        wanted = np.reshape(label, found.shape)
        measured = []
        for ours, theirs in zip(found, wanted > 0 if is_binary else wanted, strict=True):
            classes = [True] if is_binary else np.union1d(ours, theirs).tolist()
            masks = {own: (ours == own, theirs == own) for own in classes}
            measured.append({own: (int((a & b).sum()), int((a | b).sum())) for own, (a, b) in masks.items()})
        return measured

    def score(self, measured: Sequence[Any]) -> float:
        shared: Counter[Any] = Counter()
        either: Counter[Any] = Counter()
        for own, (intersection, union) in (entry for sample in measured for entry in sample.items()):
            shared[own] += intersection
            either[own] += union
        shares = [shared[own] / union for own, union in either.items() if union]
        return float(np.mean(shares)) if shares else np.nan


class ErrorRate(Metric):
    """The edits that turn each prediction into its label, over the labels' length in words or in characters."""

    higher_is_better = False
    extra = "rapidfuzz"

    def __init__(self, *, of_words: bool) -> None:
        self._of_words = of_words

    def answer(self, prediction: Any) -> Any:
        """Scores are decoded as CTC's are, with the blank first."""
        if not (isinstance(prediction, np.ndarray) and prediction.dtype.kind == "f"):
            return prediction
        if self._of_words:
            raise ValueError("it needs words, and has scores. Decode them with --postprocess")
        paths = prediction.reshape(-1, *prediction.shape[-2:]).argmax(-1)
        return [[int(symbol) for symbol, _ in itertools.groupby(path) if symbol] for path in paths]

    def measure(self, prediction: Any, label: Any) -> Sequence[Any]:
        from rapidfuzz.distance import Levenshtein

        measured = []
        for found, wanted in zip(_sequences(self.answer(prediction)), _sequences(label), strict=True):
            if isinstance(found, str) != isinstance(wanted, str):
                raise ValueError("one of the prediction and the label is text, and the other indices")
            if self._of_words:
                found, wanted = found.split(), wanted.split()
            measured.append((Levenshtein.distance(found, wanted), len(wanted)))
        return measured

    def score(self, measured: Sequence[Any]) -> float:
        edits, length = np.sum(measured, 0)
        return float(edits / length) if length else np.nan


def _sequences(values: Any) -> list[Any]:
    """A text or a list of indices for each batch row."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    is_one = isinstance(values, str) or not values or isinstance(values[0], int | np.integer)
    return [values] if is_one else [own if isinstance(own, str) else list(own) for own in values]


class _OfPictures(Metric):
    is_a_share = False
    extra = "skimage"

    def answer(self, prediction: Any) -> Any:
        return prediction

    def measure(self, prediction: Any, label: Any) -> Sequence[Any]:
        """The range of the values is taken from the label: 255, 2 if it has negative ones, and otherwise 1."""
        found = np.asarray(prediction, np.float64)
        found = found if found.ndim == 4 else found[None]
        wanted = np.asarray(label, np.float64).reshape(found.shape)
        span = 255.0 if wanted.max() > 2 else 2.0 if wanted.min() < -0.5 else 1.0
        return [self._of_one(ours, theirs, span) for ours, theirs in zip(found, wanted, strict=True)]

    def _of_one(self, found: np.ndarray, wanted: np.ndarray, span: float) -> float:
        raise NotImplementedError


class Psnr(_OfPictures):
    """The mean peak signal-to-noise ratio, in dB."""

    usual_max_drop = 0.1

    def _of_one(self, found: np.ndarray, wanted: np.ndarray, span: float) -> float:
        from skimage.metrics import peak_signal_noise_ratio

        with np.errstate(divide="ignore"):
            return float(np.minimum(peak_signal_noise_ratio(wanted, found, data_range=span), _PEAK_PSNR))

    def without_labels(self, score: float) -> float:
        """Against itself the float model's is infinite."""
        return _INVISIBLE_PSNR


class Ssim(_OfPictures):
    """The mean structural similarity. The channels are along the shortest axis."""

    def _of_one(self, found: np.ndarray, wanted: np.ndarray, span: float) -> float:
        from skimage.metrics import structural_similarity

        channels = int(np.argmin(found.shape)) if found.ndim > 2 else None
        return float(structural_similarity(wanted, found, data_range=span, channel_axis=channels))


def _embeddings(prediction: Any) -> np.ndarray:
    values = np.atleast_2d(np.asarray(prediction, np.float64))
    values = values.reshape(len(values), -1)
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-300)


class Cosine(Metric):
    """The mean cosine between each embedding and its label."""

    is_a_share = False

    def answer(self, prediction: Any) -> Any:
        return prediction

    def measure(self, prediction: Any, label: Any) -> Sequence[Any]:
        found = _embeddings(prediction)
        return (found * _embeddings(np.reshape(label, found.shape))).sum(1).round(12).tolist()


class Recall(Metric):
    """The share of the embeddings whose nearest other one has their label or, with none, is the float model's."""

    def answer(self, prediction: Any) -> Any:
        return [0] * len(_embeddings(prediction))

    def measure(self, prediction: Any, label: Any) -> Sequence[Any]:
        found = _embeddings(prediction).astype(np.float32)
        return list(zip(found, np.reshape(label, len(found)).tolist(), strict=True))

    def settled(self, measured: list[Any], of_float: list[Any], *, labelled: bool) -> list[Any]:
        nearest = _nearest(measured)
        if labelled:
            return [measured[other][1] == label for other, (_, label) in zip(nearest, measured, strict=True)]
        return (nearest == _nearest(of_float)).tolist()


def _nearest(measured: Sequence[Any]) -> np.ndarray:
    embeddings = np.stack([embedding for embedding, _ in measured])
    found = []
    for start in range(0, len(embeddings), _BLOCK):
        similarities = embeddings[start : start + _BLOCK] @ embeddings.T
        np.fill_diagonal(similarities[:, start:], -np.inf)
        found.append(similarities.argmax(1))
    return np.concatenate(found)
