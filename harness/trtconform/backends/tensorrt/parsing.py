"""Giving a graph to TensorRT: to its ONNX parser or, for a network definition, to its network API."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from trtconform.backends import sessions
from trtconform.errors import Unavailable
from trtconform.graph import packing, saving
from trtconform.model.precision import Precision
from trtconform.plugins import catalog
from trtconform.plugins.network import Network


def network_of(model: ir.Model) -> Network | None:
    """The definition that `model` stands for, if it is no real ONNX graph."""
    found = catalog.find(model.graph[0]) if len(model.graph) == 1 else None
    return found if isinstance(found, Network) else None


@contextlib.contextmanager
def source_of(model: ir.Model, precision: Precision) -> Iterator[bytes | str | Callable[[Any], bool]]:
    """What `target.building.Draft.fill` takes for this graph."""
    if network := network_of(model):
        release = sessions.release()
        if sessions.other_python() or not (release and release.types_strongly):
            raise Unavailable("a network definition needs TensorRT 10 or later, or TensorRT-RTX, in this Python")
        yield functools.partial(_define, network, model, precision)
    elif sessions.other_python():
        with saving.serialized(model) as source:
            yield source
    else:
        yield functools.partial(_parse, model)


def refused_operators(model: ir.Model) -> set[str]:
    """The operators at which parsing the graph fails. The parser may stop at the first."""
    with saving.serialized(model) as source:
        return set(sessions.session().refused_operators(source))


def _define(network: Network, model: ir.Model, precision: Precision, draft: Any) -> bool:
    from trtconform.backends.tensorrt.definition import define

    draft.kept.append(define(network, model, draft.network, precision))
    return True


def _parse(model: ir.Model, draft: Any) -> bool:
    """From TensorRT 10.13 on, large weights are handed over where they are, with no copy in a message or a file."""
    parser = draft.parser
    weights = packing.large_weights(model)
    if not weights or not hasattr(parser, "load_initializer"):
        with saving.serialized(model) as source:
            return draft.fill(source)
    held = {name: packing.raw(tensor) for name, tensor in weights.items()}
    draft.kept.append(held)
    return (
        parser.load_model_proto(packing.without(model, weights).SerializeToString())
        and all(parser.load_initializer(name, raw.ctypes.data, raw.nbytes) for name, raw in held.items())
        and parser.parse_model_proto()
    )
