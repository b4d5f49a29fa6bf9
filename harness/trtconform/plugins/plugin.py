"""A plugin, as plain data."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx import helper

from trtconform.graph import walk
from trtconform.graph.builder import GraphBuilder, Shape

IN_ENGINE = "inside the engine"
BETWEEN_ENGINES = "between engines"
_NAMING = ("plugin_version", "plugin_namespace")


class Identity(NamedTuple):
    """What TensorRT finds a creator by."""

    name: str
    version: str = "1"
    namespace: str = ""

    @classmethod
    def of(cls, node: ir.Node) -> "Identity":
        given = walk.attributes(node)
        return cls(node.op_type, str(given.get("plugin_version", "1")), str(given.get("plugin_namespace", "")))

    @classmethod
    def all_of(cls, node: ir.Node) -> "tuple[Identity, ...]":
        """In the order in which TensorRT's parser tries them. Since 10.10 it falls back on the node's domain."""
        named = cls.of(node)
        return (named, named._replace(namespace=node.domain)) if node.domain else (named,)

    def __str__(self) -> str:
        prefix = f"{self.namespace}::" if self.namespace else ""
        return f"{prefix}{self.name} version {self.version}"


def field_values(node: ir.Node) -> dict[str, Any]:
    """A node's attributes, without those that name its plugin."""
    return {name: value for name, value in walk.attributes(node).items() if name not in _NAMING}


@dataclass(frozen=True)
class Library:
    """A shared library of compiled plugins.

    Args:
        path: The .so file.
        init: A function ``bool init(void *logger, const char *namespace)`` that registers them, if it needs one.
        namespace: What `init` is given.

    Example:
        >>> Plugin("Scatter", creator=Library("libscatter.so", "initScatter"), reference=scatter)
    """

    path: str | os.PathLike[str]
    init: str | None = None
    namespace: str = ""


@dataclass(frozen=True, eq=False)
class Plugin:
    """A TensorRT plugin, with the function that says what it should compute.

    Args:
        name: With `version` and `namespace`, what TensorRT finds its creator by.
        creator: A creator or its class, ``"module:name"``, a `Library`, or None if something else registers it.
        reference: Takes the inputs as NumPy arrays, and by name any fields that it wants. Returns an output or a
            tuple of them.
        terms: Called like `reference`: how many terms the plugin adds up for one result.

    Example:
        >>> scale = Plugin("Scale", creator="my_plugins:ScaleCreator", reference=lambda x, factor: x * factor)
        >>> Case("scaled", "model.onnx", samples, plugins=[scale])
    """

    name: str
    version: str = "1"
    namespace: str = ""
    _: KW_ONLY
    creator: Any = None
    reference: Callable[..., Any] | None = None
    terms: Callable[..., int] | None = None

    @property
    def identity(self) -> Identity:
        return Identity(self.name, str(self.version), self.namespace)

    def node(self, inputs: Sequence[str], outputs: Sequence[str], name: str = "", /, **fields: Any) -> onnx.NodeProto:
        """An ONNX node that TensorRT's parser takes for this plugin."""
        naming = dict(zip(_NAMING, self.identity[1:], strict=True))
        return helper.make_node(self.name, inputs, outputs, name or outputs[0], **naming, **_as_attributes(fields))

    def alone(
        self, inputs: Mapping[str, Shape], outputs: Mapping[str, Shape], types: Mapping[str, Any]
    ) -> onnx.ModelProto:
        """A graph of just this node, with these shapes. Tensors that `types` does not name are float32."""
        op = GraphBuilder(self.name)
        for name, shape in inputs.items():
            op.input(name, shape, types.get(name, "float32"))
        op.nodes.append(self.node(list(inputs), list(outputs), self.name))
        op.nodes[0].domain = "trtconform"  # so that it may have the name of an ONNX operator
        return op.model(outputs, types)

    def __repr__(self) -> str:
        return f"Plugin({str(self.identity)!r})"


def _as_attributes(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: onnx.numpy_helper.from_array(value[...]) if hasattr(value, "dtype") and value.ndim else value
        for name, value in fields.items()
    }
