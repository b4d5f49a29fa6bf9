"""The plugins that this process has been told of. Like TensorRT's own registry, there is one for the process."""

import onnx_ir as ir

from trtconform.errors import BuildError, InputError
from trtconform.graph import modelopt, walk
from trtconform.graph.types import is_standard
from trtconform.ops.registry import RUNTIME_DOMAIN
from trtconform.parallel.collectives import OP_TYPE
from trtconform.plugins.plugin import Identity, Plugin
from trtconform.plugins.standard import STANDARD

_known: dict[Identity, Plugin] = {plugin.identity: plugin for plugin in STANDARD}


def register(*plugins: Plugin) -> None:
    """Each takes the place of an earlier one of its name, version and namespace."""
    for plugin in plugins:
        if not isinstance(plugin, Plugin):
            raise InputError(f"{plugin!r} is not a Plugin. Write Plugin(name, creator=..., reference=...).")
        _known[plugin.identity] = plugin


def may_be_plugin(node: ir.Node) -> bool:
    """Whether it is not an ONNX operator, a collective or one of ModelOpt's quantization operators."""
    return not is_standard(node) and node.op_type != OP_TYPE and not modelopt.is_quantization(node)


def candidates(model: ir.Model) -> list[ir.Node]:
    """The nodes that may be plugins."""
    return [node for node in walk.all_nodes(model.graph) if may_be_plugin(node)]


def find(node: ir.Node) -> Plugin | None:
    """The node's plugin, if this process has been told of it."""
    if not may_be_plugin(node):
        return None
    return next((_known[identity] for identity in Identity.all_of(node) if identity in _known), None)


def needs_reference(node: ir.Node) -> bool:
    """ONNX Runtime computes the operators of its own domains."""
    return may_be_plugin(node) and (find(node) is not None or not node.domain.startswith(RUNTIME_DOMAIN))


def with_reference(node: ir.Node) -> Plugin:
    """The node's plugin, which must have a reference function."""
    plugin = find(node)
    if plugin is None or plugin.reference is None:
        listed = ", ".join(str(each.identity) for each in _known.values() if each.reference) or "none"
        raise BuildError(
            f"cannot compute {walk.describe(node)}: it is no ONNX operator, and there is no "
            f"reference function for a plugin {Identity.of(node)}. Give a Plugin with one. These have: {listed}."
        )
    return plugin
