"""Polygraphy's comparison, as its users call it."""

from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER


def polygraphy_passes(actual, expected, **tolerances):
    results = (IterationResult({"output": each}, runner_name=name) for name, each in (("a", actual), ("b", expected)))
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        return all(map(bool, SimpleCompareFunc(**tolerances)(*results).values()))
