"""Faults in one node, for `layer_score`. Each changes the node's result by 5% or more.

`in_weights` builds a wrong engine. `Trials` is far cheaper: it changes a node of the reference, and judges a correct
engine against that. To the judge this is an engine that computes the node wrongly.
"""

import copy

import numpy as np
import onnx_ir as ir

from trtconform import ops, seeded
from trtconform.graph import walk
from trtconform.ops.estimates import rounding_of
from trtconform.reference.kernels.identify import KernelSearch


def last_sixteenth_doubled(values):
    factors = np.ones(values.shape[-1])
    factors[-max(1, len(factors) // 16) :] = 2
    return values * factors


KINDS = {
    "scaled by 5%": lambda values: values * 1.05,
    "5% of noise": lambda values: values * (1 + 0.05 * np.sign(seeded.normal("fault", values.shape))),
    "a sixteenth doubled": last_sixteenth_doubled,
    "rolled by one": lambda values: np.roll(values, 1),
}


class Changed:
    """An operator whose first result goes through a function."""

    def __init__(self, operator, change):
        self._operator = operator
        self._change = change

    def __getattr__(self, name):
        return getattr(self._operator, name)

    def __call__(self, *arrays):
        first, *others = self._operator(*arrays)
        return [self._change(first), *others]


def with_changes(graph, changes):
    """A `KernelGraph` in which the result of each of some nodes goes through its function."""
    changed = copy.copy(graph)
    changed.operators = graph.operators | {node: Changed(graph.operators[node], own) for node, own in changes.items()}
    return changed


def difference(changed, original):
    """The RMS of the change over the RMS of the values. Masked ones are left out, as they would drown the rest."""
    changed, original = (np.asarray(values, np.float64) for values in (changed, original))
    counted = np.abs(original) < 3e4
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm((changed - original)[counted]) / np.linalg.norm(original[counted])))


def record(node, kind, verdict):
    first = verdict.first_wrong
    facts = {"node": walk.label(node), "operator": node.op_type, "kind": kind, "caught": first is not None}
    return facts | {"located": bool(first) and walk.label(node) in first.nodes, "kernels": first and len(first.kernels)}


class Trials:
    """Judges a correct engine, and then again with faults.

    A trial starts at the kernel for which the faulty node is first computed, and ends once its verdict cannot change.
    """

    def __init__(self, graph, inputs, trace, device):
        self._graph = graph
        self._kernels = len(trace.kernels)
        self._states = []
        self._first_use = {}
        search = KernelSearch(
            with_changes(graph, {node: self._noting(node) for node in graph.order}), inputs, trace, device
        )
        for index in range(self._kernels):
            self._states.append(search.resumed(graph))
            search.visit(index)
        self._states.append(search.resumed(graph))
        self.correct = search.finish()
        self._observed = search.observed

    def _noting(self, node):
        def note(result):
            self._first_use.setdefault(node, len(self._states) - 1)
            return result

        return note

    def drawn(self, draw):
        """Without end, a record of each fault."""
        nodes = sorted(self._graph.arithmetic_nodes, key=self._graph.order.get)
        while True:
            node = draw.choice(nodes)
            kind = draw.choice(list(KINDS))
            result = self._observed.expect(node.outputs[0]).values
            if result.dtype == np.float64 and result.ndim and difference(KINDS[kind](result), result) >= 0.0499:
                yield self.record(node, kind)

    def judge(self, faulty, first):
        """The verdict against a graph that differs from the node `first` on."""
        start = self._first_use[first]
        search = self._states[start].resumed(faulty)
        for index in range(start, self._kernels):
            search.visit(index)
            if search.is_decided():
                return search.verdict()
        return search.finish()

    def record(self, node, kind):
        """The record of a fault. For a miss, it says how much the engine's tensors and the model's outputs change."""
        faulty = with_changes(self._graph, {node: KINDS[kind]})
        found = record(node, kind, self.judge(faulty, node))
        if found["caught"]:
            return found
        changed = self._observed.on(faulty)
        ends = [value for value, entry in self._observed.entries.items() if node in entry.nodes]
        changes = {end: difference(changed.expect(end).values, self._observed.expect(end).values) for end in ends}
        roundings = max(change / rounding_of(self._graph.types.get(end)) for end, change in changes.items())
        outputs = max(map(difference, self._outputs(faulty), self._outputs(self._graph)))
        return found | {"change": max(changes.values()), "roundings": roundings, "outputs": outputs}

    def _outputs(self, graph):
        observed = self._observed.without(list(self._observed.entries)).on(graph)
        return [observed.expect(value).values for value in graph.model.graph.outputs]


def in_weights(model, draw):
    """A copy of a model in which one product has wrong weights, that node, and the kind of the fault."""
    wrong = model.clone()
    products = [node for node in wrong.graph if ops.of(node).linear_layer]
    node = draw.choice([node for node in products if node.inputs[1].is_initializer()])
    kind = draw.choice(list(KINDS))
    values = KINDS[kind](node.inputs[1].const_value.numpy()).astype(np.float32)
    weights = ir.Value(name="wrong weights", const_value=ir.tensor(values, name="wrong weights"))
    wrong.graph.register_initializer(weights)
    node.replace_input_with(1, weights)
    return wrong, node, kind
