"""The figures of an engine's timed rounds."""

import statistics
from typing import Any

import numpy as np

from trtconform.backends.base import Bindings
from trtconform.processes.world import World
from trtconform.target.rounds import Effort, measure
from trtconform.tools.timing.statistics import median_interval


def time_launch(launch: Bindings, world: World, effort: Effort) -> dict[str, Any]:
    """The ``timing`` of results.json. The ranks start each round together."""
    measured = measure(launch, world, effort)
    return summarize(measured["seconds"]) | measured


def summarize(seconds: list[float]) -> dict[str, Any]:
    """The figures of a ``timing`` that follow from its rounds."""
    median = statistics.median(seconds)
    return {
        "median": median,
        "interval": median_interval(seconds, 0.95),
        "p90": float(np.quantile(seconds, 0.9)),
        "p99": float(np.quantile(seconds, 0.99)),
        "per_second": 1 / median,
        "seconds": seconds,
    }
