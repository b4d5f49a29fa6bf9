"""Inlining a model's local functions.

ONNX's inliner drops their default attributes, and passes over a function that imports another opset than the model.
So each call is first given a copy of its function for which neither matters.
"""

from collections.abc import Collection, Iterable, Iterator

import onnx
import onnx.inliner

from trtconform.errors import InputError

_Name = tuple[str, str, str]
"""A function's domain, name and overload."""


def inlined(model: onnx.ModelProto, subject: str) -> onnx.ModelProto:
    """A copy of `model` with the nodes of its functions in place of their calls."""
    explicit = onnx.ModelProto()
    explicit.CopyFrom(model)
    del explicit.functions[:]
    _Calls(model, explicit, subject).complete(explicit.graph.node, given=(), callers=())
    try:
        return onnx.inliner.inline_local_functions(explicit)
    except Exception as error:  # ONNX's errors share no base class
        raise InputError(f"{subject} calls a local function wrongly ({error!s:.300}). Export it again.") from None


class _Calls:
    """Gives the calls in `explicit` all their attributes, and adds a function to it for each set of those."""

    def __init__(self, model: onnx.ModelProto, explicit: onnx.ModelProto, subject: str) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._explicit = explicit
        self._subject = subject
        self._overloads: dict[tuple[_Name, frozenset[str]], str] = {}

    def complete(self, nodes: Iterable[onnx.NodeProto], given: Collection[str], callers: tuple[_Name, ...]) -> None:
        """`given` names the attributes that have values in the function that these nodes are in."""
        for node in _with_inner(nodes):
            name = (node.domain, node.op_type, node.overload)
            if name not in self._functions:
                continue
            if name in callers:
                raise InputError(f"{self._subject} has a function {node.op_type!r} that calls itself. Export it again.")
            for attribute in list(node.attribute):
                if attribute.ref_attr_name and attribute.ref_attr_name not in given:
                    node.attribute.remove(attribute)
            named = {attribute.name for attribute in node.attribute}
            node.attribute.extend(each for each in self._functions[name].attribute_proto if each.name not in named)
            node.overload = self._overload(name, frozenset(each.name for each in node.attribute), callers)

    def _overload(self, name: _Name, given: frozenset[str], callers: tuple[_Name, ...]) -> str:
        if (name, given) not in self._overloads:
            function = self._explicit.functions.add()
            function.CopyFrom(self._functions[name])
            function.overload = self._overloads[name, given] = str(len(self._overloads))
            self._take_opsets(function)
            self.complete(function.node, given, (*callers, name))
        return self._overloads[name, given]

    def _take_opsets(self, function: onnx.FunctionProto) -> None:
        """A function may import another opset than its model, if its operators are the same in both."""
        versions = {entry.domain: entry.version for entry in self._explicit.opset_import}
        for entry in function.opset_import:
            if entry.domain not in versions:
                self._explicit.opset_import.append(entry)
                continue
            wanted = versions[entry.domain]
            for node in _with_inner(function.node):
                if node.domain == entry.domain and _since(node, entry.version) != _since(node, wanted):
                    raise InputError(
                        f"{self._subject} has opset {wanted}, and its function {function.name!r} has opset "
                        f"{entry.version}, in which {node.op_type} is another operator. Export it in one opset."
                    )
            entry.version = wanted


def _since(node: onnx.NodeProto, opset: int) -> int | None:
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    return onnx.defs.get_schema(node.op_type, opset, node.domain).since_version


def _with_inner(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _with_inner(graph.node)
