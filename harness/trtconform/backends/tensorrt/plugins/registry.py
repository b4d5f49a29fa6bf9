"""Putting creators into TensorRT's registry, each once, and finding them there."""

import ctypes
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtconform._util.files import open_error
from trtconform.backends.tensorrt import compat
from trtconform.backends.tensorrt.compat import trt
from trtconform.backends.tensorrt.log import LOG
from trtconform.backends.tensorrt.plugins import abi
from trtconform.backends.tensorrt.plugins.creator import is_v2
from trtconform.errors import InputError
from trtconform.plugins import catalog, sources
from trtconform.plugins.plugin import Identity, Library
from trtconform.plugins.standard import STANDARD

libraries: list[Library] = []
"""The libraries loaded so far, with absolute paths."""


def creators() -> dict[Identity, Any]:
    """All that are registered."""
    found = trt.get_plugin_registry().all_creators
    return {Identity(each.name, each.plugin_version, each.plugin_namespace): each for each in found}


def listing() -> str:
    """A sentence that names them, for an error."""
    return f"Registered: {', '.join(sorted(map(str, creators()))) or 'nothing'}."


def load(source: Any) -> None:
    """Register a creator, a creator's class, a `Library`, or what a text names."""
    compat.stand_in_for_tensorrt()
    source = sources.resolve(source) if isinstance(source, str) else source
    if isinstance(source, Library):
        _load_library(source)
    elif isinstance(source, type) and issubclass(source, trt.IPluginCreatorInterface):
        if not any(type(each) is source for each in creators().values()):
            _register(source())
    elif isinstance(source, trt.IPluginCreatorInterface):
        _register(source)
    elif not inspect.ismodule(source):  # which has registered its own
        raise InputError(
            f"{source!r} is not a plugin creator of {compat.NAME}. Derive it from "
            f"{trt.__name__}.IPluginCreatorV3One. {listing()}"
        )


def find(identity: Identity) -> Any:
    """The creator, or None."""
    return trt.get_plugin_registry().get_creator(*identity)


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
    """Whether one of these plugin nodes is a V2 plugin, and this TensorRT takes none."""
    return not compat.TAKES_V2_PLUGINS and any(is_v2(find(identity_of(node))) for node in nodes)


def _register(creator: Any) -> None:
    try:
        identity = Identity(creator.name, creator.plugin_version, creator.plugin_namespace)
    except (AttributeError, TypeError):
        identity = Identity("")
    if None in identity or not identity.name:
        raise InputError(f"{type(creator).__name__} lacks name, plugin_version or plugin_namespace. Set all three.")
    if (earlier := find(identity)) is not None:
        if type(earlier) is not type(creator):
            raise InputError(
                f"{type(creator).__name__} cannot be registered as {identity}: {type(earlier).__name__} already is. "
                "Give it another name, version or namespace."
            )
        return
    LOG.clear()
    if not trt.get_plugin_registry().register_creator(creator, identity.namespace):
        raise InputError(LOG.explain(f"{compat.NAME} refused the creator of {identity}. {listing()}"))


def _load_library(library: Library) -> None:
    path = Path(library.path).resolve()
    library = Library(path, library.init, library.namespace)
    if library in libraries:
        return
    if problem := open_error(path):
        raise InputError(f"{problem} {listing()}")
    before = creators().keys()
    LOG.clear()
    compat.prepare_for_plugins()
    try:
        loaded = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise InputError(f"cannot load {error}. Build it for {compat.NAME} on this machine. {listing()}") from None
    registered = creators().keys() != before or any(each.path == path for each in libraries)
    if library.init:
        if not hasattr(loaded, library.init):
            raise InputError(f'{path} has no function {library.init!r}. Export it as extern "C". {listing()}')
        init = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_char_p)((library.init, loaded))
        if not init(abi.address_of(LOG), library.namespace.encode()):
            raise InputError(LOG.explain(f"{library.init} of {path} returned false. {listing()}"))
    elif hasattr(loaded, "getCreators") and not registered and not trt.get_plugin_registry().load_library(str(path)):
        raise InputError(LOG.explain(f"{compat.NAME} could not register the plugins of {path}. {listing()}"))
    libraries.append(library)
