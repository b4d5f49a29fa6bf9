"""The model that a case names as `against`."""

from typing import NamedTuple

from trtconform._util.memo import per_object
from trtconform.case import Case
from trtconform.errors import InputError
from trtconform.graph.aligning import align
from trtconform.graph.loading import load_graph
from trtconform.graph.quantized import is_quantized
from trtconform.parallel.collectives import collectives


class Source(NamedTuple):
    """A source model, with the names that the case's own model has for the inputs and outputs."""

    case: Case
    notes: list[str]
    """How they were paired."""
    lost_outputs: list[str]
    """Those of its outputs that the case's model lacks, and that the user has not named as dropped."""


@per_object
def source_of(case: Case) -> Source | None:
    """None for a case without `against`."""
    if case.against is None:
        return None
    if case.reference:
        raise InputError(f"case {case.name!r} has both a reference and a model to be held against. Drop one.")
    model = load_graph(case.against)
    if collectives(model):
        raise InputError(f"case {case.name!r} is held against a model with collectives. Give that of one device.")
    graph, notes, lost = align(model, case.graph, case.dropped_outputs)
    return Source(Case(case.name, graph), [f"{case.name}: {note}" for note in notes], lost)


@per_object
def float_model_of(case: Case) -> Case | None:
    """The source, if the case is quantized and that is not. It shows the loss, and has no part in judging an engine."""
    source = source_of(case)
    if source and is_quantized(case.graph) and not is_quantized(source.case.graph):
        return source.case
    return None


def original_of(case: Case) -> Case | None:
    """The source, if the expected values are its."""
    source = source_of(case)
    return source.case if source and not float_model_of(case) else None
