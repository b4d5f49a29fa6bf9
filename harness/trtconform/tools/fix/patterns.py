"""Finding where else in a graph some nodes' operators are connected in the same way."""

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

Occurrence = dict[ir.Node, ir.Node]
"""For each node of a pattern, the one that has its place."""


_TELLING = 5
"""Nodes. A pattern of fewer, such as a MatMul, is all over a model."""


def in_context(
    kernel: Sequence[ir.Node], near: Collection[ir.Node], wrong: Collection[ir.Node], graph: ir.Graph
) -> list[ir.Node]:
    """A kernel's nodes, with such neighbours among those `near` as all `wrong` kernels of its pattern have too."""

    def covered(pattern: Sequence[ir.Node]) -> set[ir.Node]:
        return {each[kernel[0]] for each in occurrences(pattern, graph) if kernel[0] in each}.intersection(wrong)

    pattern = list(kernel)
    wanted = covered(pattern)
    for node in pattern:
        for other in _neighbours(node):
            is_new = len(pattern) < _TELLING and other in near and other not in pattern
            if is_new and covered([*pattern, other]) == wanted:
                pattern.append(other)
    return pattern


def occurrences(pattern: Sequence[ir.Node], graph: ir.Graph) -> list[Occurrence]:
    """The pattern itself comes first. Parts of it that are not connected with each other are looked for apart."""
    found = [{node: node for node in pattern}]
    left = list(pattern)
    while left:
        part = _connected(left)
        left = [node for node in left if node not in part]
        for start in graph:
            if start is not part[0] and _is_alike(part[0], start):
                found += [own for own in [next(_completions(part, {part[0]: start}), None)] if own]
    return found


def _connected(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Those that hang together with the first, each after one of its neighbours."""
    part = [nodes[0]]
    for node in part:
        part += [other for other in dict.fromkeys(_neighbours(node)) if other in nodes and other not in part]
    return part


def _neighbours(node: ir.Node) -> list[ir.Node]:
    return [*node.predecessors(), *node.successors()]


def _is_alike(node: ir.Node, other: ir.Node) -> bool:
    return (node.domain, node.op_type, len(node.inputs)) == (other.domain, other.op_type, len(other.inputs))


def _feeds(source: ir.Node, reader: ir.Node) -> list[int]:
    return [index for index, value in enumerate(reader.inputs) if value and value.producer() is source]


def _completions(part: Sequence[ir.Node], placed: Occurrence) -> Iterator[Occurrence]:
    if len(placed) == len(part):
        yield placed
        return
    node = part[len(placed)]
    anchor = next(other for other in _neighbours(node) if other in placed)
    for candidate in dict.fromkeys(_neighbours(placed[anchor])):
        has_its_edges = all(
            (_feeds(own, node), _feeds(node, own)) == (_feeds(theirs, candidate), _feeds(candidate, theirs))
            for own, theirs in placed.items()
        )
        if has_its_edges and _is_alike(node, candidate) and candidate not in placed.values():
            yield from _completions(part, placed | {node: candidate})
