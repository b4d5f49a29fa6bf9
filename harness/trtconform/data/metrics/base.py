"""What a metric has to say of itself, and the comparison that all share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from trtconform.model.scores import Change, Score

_GROUPS = 20
_MOST_CHANGES = 10
_UNSEEN = 3.0
"""With n samples and no difference seen, up to this many in n may still differ: the rule of three."""


class Metric(ABC):
    """A score over samples. A sample is one batch row, unless the metric cannot tell the rows apart."""

    higher_is_better = True
    usual_max_drop = 0.01
    is_a_share = True
    """Whether one sample can count for anything from 0 to 1, whatever the others did."""
    extra = ""
    """The module of ``trtconform[metrics]`` that it needs."""

    @abstractmethod
    def answer(self, prediction: Any) -> Any:
        """The label that a prediction of the float model stands for."""

    @abstractmethod
    def measure(self, prediction: Any, label: Any) -> Sequence[Any]:
        """For each batch row, the little that `score` needs of it."""

    def settled(self, measured: list[Any], of_float: list[Any], *, labelled: bool) -> list[Any]:
        """For a metric in which a sample's part depends on the other samples."""
        return measured

    def score(self, measured: Sequence[Any]) -> float:
        """That of these samples; NaN if they have nothing to score. By default, their mean."""
        return float(np.mean(measured))

    def without_labels(self, score: float) -> float:
        """What the engine's score is compared with, given the float model's on its own answers."""
        return score


def compare(
    name: str,
    metric: Metric,
    samples: Sequence[str],
    of_engine: list[Any],
    of_float: list[Any],
    *,
    labelled: bool,
    max_drop: float,
) -> Score:
    """The two scores, and a 95% interval for their difference, by a jackknife over groups of paired samples."""
    of_engine, of_float = (metric.settled(own, of_float, labelled=labelled) for own in (of_engine, of_float))
    sign = 1 if metric.higher_is_better else -1

    def scores(chosen: Sequence[int]) -> tuple[float, float]:
        reference, score = (metric.score([own[index] for index in chosen]) for own in (of_float, of_engine))
        return reference if labelled else metric.without_labels(reference), score

    def drop_of(pair: tuple[float, float]) -> float:
        return sign * (pair[0] - pair[1])

    count = len(samples)
    reference, score = whole = scores(range(count))
    singles = [scores([index]) for index in range(count)]
    drops = np.nan_to_num([drop_of(pair) for pair in singles])
    groups = min(_GROUPS, count)
    margin = math.inf
    if groups > 1:
        without = [drop_of(scores([at for at in range(count) if at % groups != group])) for group in range(groups)]
        spread = math.sqrt((groups - 1) * np.var(without))
        is_a_share = metric.is_a_share or set(np.ravel(singles)) <= {0, 1}
        unseen = _UNSEEN / count * (1.0 if is_a_share else float(np.ptp(drops)))
        margin = float(np.nan_to_num(scipy.special.stdtrit(groups - 1, 0.975) * spread + unseen, nan=math.inf))
    typical = 0.0 if labelled or metric.is_a_share else np.median(drops)
    most = np.argsort(-np.abs(drops - typical), kind="stable")[:_MOST_CHANGES]
    return Score(
        name=name,
        samples=count,
        reference=reference,
        score=score,
        drop=drop_of(whole),
        interval=(drop_of(whole) - margin, drop_of(whole) + margin),
        max_drop=max_drop,
        higher_is_better=metric.higher_is_better,
        labelled=labelled,
        changed=tuple(Change(samples[index], *singles[index]) for index in most if drops[index]),
    )
