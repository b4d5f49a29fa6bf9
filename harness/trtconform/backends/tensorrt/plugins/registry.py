"""Putting creators into TensorRT's registry, each once, and finding them there."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtconform._util.files import open_error
from trtconform.backends.tensorrt.plugins.creator import is_v2
from trtconform.errors import InputError
from trtconform.plugins import catalog, sources
from trtconform.plugins.plugin import Identity, Library
from trtconform.plugins.standard import STANDARD
from trtconform.target import compat, plugins
from trtconform.target.compat import trt
from trtconform.target.plugins import listing as listing

_CREATOR: Any = getattr(trt, "IPluginCreatorInterface", None) or trt.IPluginCreator
libraries: list[Library] = []
"""The libraries loaded so far, with absolute paths."""


def creators() -> dict[Identity, Any]:
    """All that are registered."""
    return {Identity(*identity): creator for identity, creator in plugins.creators().items()}


def load(source: Any) -> None:
    """Register a creator, a creator's class, a `Library`, or what a text names."""
    compat.stand_in_for_tensorrt()
    source = sources.resolve(source) if isinstance(source, str) else source
    if isinstance(source, Library):
        _load_library(source)
    elif isinstance(source, type) and issubclass(source, _CREATOR):
        if not any(type(each) is source for each in creators().values()):
            plugins.register(source())
    elif isinstance(source, _CREATOR):
        plugins.register(source)
    elif not inspect.ismodule(source):  # which has registered its own
        raise InputError(
            f"{source!r} is not a plugin creator of {compat.NAME}. Derive it from "
            f"{trt.__name__}.IPluginCreatorV3One. {listing()}"
        )


def find(identity: Identity) -> Any:
    """The creator, or None."""
    return plugins.find(*identity)


def require(identity: Identity) -> Any:
    """The creator, which must be registered."""
    if (found := find(identity)) is None:
        raise InputError(f"there is no creator for {identity}. Load its module or library. {listing()}")
    return found


def identity_of(node: ir.Node) -> Identity:
    """The identity of the creator which this TensorRT's parser takes for a node, if one is registered."""
    tried = Identity.all_of(node) if compat.TAKES_DOMAIN_AS_NAMESPACE else (Identity.of(node),)
    return next((identity for identity in tried if find(identity) is not None), tried[0])


def plugin_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that are plugins, once their creators are registered. Others are for TensorRT's parser to judge."""
    nodes = []
    for node in catalog.candidates(model):
        known = catalog.find(node)
        if known and known.creator is not None:
            load(known.creator)
        if find(identity_of(node)) is not None:
            nodes.append(node)
        elif known and known not in STANDARD:
            require(known.identity)
    return nodes


def cannot_be_built(nodes: Iterable[ir.Node]) -> bool:
    """Whether one of these plugin nodes is of a kind that this TensorRT does not take."""
    if not compat.BUILDS_PLUGINS:
        return True
    return not compat.TAKES_V2_PLUGINS and any(is_v2(find(identity_of(node))) for node in nodes)


def _load_library(library: Library) -> None:
    path = Path(library.path).resolve()
    library = Library(path, library.init, library.namespace)
    if library in libraries:
        return
    if problem := open_error(path):
        raise InputError(f"{problem} {listing()}")
    plugins.prepare()
    plugins.load_library(str(path), library.init, library.namespace)
    libraries.append(library)
