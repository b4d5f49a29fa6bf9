"""Finding a graph's KV cache: the inputs that come back as outputs with new entries in them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from trtconform import ops
from trtconform._util.plurals import first_few
from trtconform.errors import InputError
from trtconform.graph import walk

_PAST_OF_ATTENTION = (4, 5)
_WHEN = re.compile(
    r"past_key_values|present_key_values|past|present|prev|next|old|new|updated|(?<![a-z])(in|out)(put)?(?![a-z])"
)


class Update(NamedTuple):
    """How new entries get into one tensor of the cache."""

    node: ir.Node
    axis: int
    entries: ir.Value
    output: str = ""

    @property
    def in_place(self) -> bool:
        return self.node.op_type == "TensorScatter"


def updates(model: ir.Model) -> dict[str, Update]:
    """By input, for those that the graph appends to or writes into, and returns."""
    of_branches = {
        inner: outer
        for node in walk.all_nodes(model.graph)
        if node.op_type == "If"
        for branch in walk.subgraphs(node)
        for inner, outer in zip(branch.outputs, node.outputs, strict=False)
    }
    found = {walk.name_of(value): _update_of(value, of_branches) for value in walk.real_inputs(model.graph)}
    return {name: update for name, update in found.items() if update}


def _update_of(past: ir.Value, of_branches: Mapping[ir.Value, ir.Value]) -> Update | None:
    pending: list[tuple[ir.Value, Update | None]] = [(past, None)]
    while pending and past.shape:
        value, update = pending.pop()
        if value in of_branches:
            pending.append((of_branches[value], update))
        elif update and value.is_graph_output() and value.graph is past.graph:
            return update._replace(axis=update.axis % len(past.shape), output=walk.name_of(value))
        for node, index in value.uses():
            later = [operand for operand in node.inputs[index + 1 :] if operand]
            if node.op_type == "Concat" and not all(map(_is_constant, node.inputs[:index])):
                continue
            if (_keeps_entries(node) and index == 0) or (node.op_type == "Concat" and not later):
                pending.append((node.outputs[0], update))
            elif update:
                continue
            elif node.op_type == "Concat" or (node.op_type == "TensorScatter" and index == 0):
                pending.append((node.outputs[0], Update(node, node.attributes.get_int("axis", -2), later[0])))
            elif node.op_type == "Attention" and index in _PAST_OF_ATTENTION and len(node.outputs) > 2:
                entries = node.inputs[index - 3]
                assert entries is not None
                pending.append((node.outputs[index - 3], Update(node, 2, entries)))
    return None


def _keeps_entries(node: ir.Node) -> bool:
    """A Slice may drop the oldest, and a cache may be stored in another type."""
    return node.op_type in ("Identity", "Slice") or ops.of(node).casts or ops.of(node).scales


def _is_constant(value: ir.Value | None) -> bool:
    """The TorchScript exporter starts a cache from an empty constant."""
    return value is not None and ir.convenience.get_const_tensor(value) is not None


def pair_cache(model: ir.Model, wanted: Mapping[str, str]) -> dict[str, str]:
    """For each input of the cache, the output that it gets in the next run.

    `wanted` decides first, then the names, as a server goes by them, and last the graph's nodes.
    """
    inputs = [walk.name_of(value) for value in walk.real_inputs(model.graph)]
    outputs = [walk.name_of(value) for value in model.graph.outputs]
    for past, present in wanted.items():
        if past not in inputs or present not in outputs:
            raise InputError(
                f"the cache pairs {past!r} with {present!r}, but the inputs are {_few(inputs)} and the outputs "
                f"{_few(outputs)}. Name an input, and then an output."
            )
    by_stem = {_stem(name): name for name in outputs}
    by_name = {name: by_stem[_stem(name)] for name in inputs if _stem(name) in by_stem}
    by_nodes = {name: update.output for name, update in updates(model).items()}
    pairs = dict(wanted)
    for past, present in (*by_name.items(), *by_nodes.items()):
        if past not in pairs and present not in pairs.values():
            pairs[past] = present
    return dict(sorted(pairs.items(), key=lambda pair: outputs.index(pair[1])))


def is_of_encoder(name: str) -> bool:
    """Whether an input is for cross-attention, by its name. It then stays the same in every run."""
    return bool(re.search("encoder|cross", name.lower()))


def _stem(name: str) -> str:
    """What ``past_key_values.0.key`` and ``present.0.key`` share, or ``cache_in`` and ``cache_out``."""
    return re.sub(r"[\W_]+", "_", _WHEN.sub("", name.lower())).strip("_")


def _few(names: list[str]) -> str:
    return f"[{first_few(map(repr, names), 8)}]"


def token_input(model: ir.Model, cache: Mapping[str, object]) -> ir.Value | None:
    """The input from which all new entries of the cache are computed: the tokens, or their embeddings."""
    entries = {update.entries for update in updates(model).values()}
    others = [value for value in walk.real_inputs(model.graph) if value.name not in cache and value.shape]
    sources = [value for value in others if entries <= _computed_from(value)]
    return min(sources, key=lambda value: bool(re.search("mask|pos|type", walk.name_of(value).lower())), default=None)


def _computed_from(start: ir.Value) -> set[ir.Value]:
    reached = {start}
    pending = [start]
    while pending:
        for node, _ in pending.pop().uses():
            if not ops.of(node).measures:
                pending += [value for value in node.outputs if value not in reached]
                reached.update(node.outputs)
    return reached
