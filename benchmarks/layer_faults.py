"""Faults in one node, for `layer_score`. Each changes the node's result by 5% or more.

`in_weights` builds a wrong engine. `in_reference` is far cheaper: it changes a node of the reference, and judges a
sound engine against that. To the judge this is an engine that computes the node wrongly.
"""

import copy

import numpy as np
import onnx_ir as ir

from trtconform import seeded
from trtconform.graph import walk
from trtconform.reference.layers.judging import judge_trace
from trtconform.reference.layers.ledger import Ledger


def last_sixteenth_doubled(values):
    changed = values.copy()
    changed[..., -max(1, values.shape[-1] // 16) :] *= 2
    return changed


KINDS = {
    "scaled by 5%": lambda values: values * 1.05,
    "5% of noise": lambda values: values * (1 + 0.05 * np.sign(seeded.normal("fault", values.shape))),
    "a sixteenth doubled": last_sixteenth_doubled,
    "rolled by one": lambda values: np.roll(values, 1),
}


class Faulty:
    """An operator whose first result is changed."""

    def __init__(self, operator, change):
        self._operator = operator
        self._change = change

    def __getattr__(self, name):
        return getattr(self._operator, name)

    def __call__(self, *arrays):
        first, *others = self._operator(*arrays)
        return [self._change(first), *others]


def difference(changed, original):
    """The RMS of the change over the RMS of the values. Masked ones are left out, as they would drown the rest."""
    counted = np.abs(original) < 3e4
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm((changed - original)[counted]) / np.linalg.norm(original[counted])))


def record(node, kind, verdict):
    first = verdict.first_wrong
    facts = {"node": walk.label(node), "operator": node.op_type, "kind": kind, "caught": first is not None}
    return facts | {"located": bool(first) and walk.label(node) in first.nodes, "kernels": first and len(first.kernels)}


def in_reference(graph, inputs, trace, sound, draw):
    """Without end, a record of each fault. That of a miss says how much it changes the result of the node's step."""
    exact = Ledger(graph, inputs)
    nodes = sorted(graph.arithmetic_nodes, key=graph.order.get)
    while True:
        node = draw.choice(nodes)
        kind = draw.choice(list(KINDS))
        result = exact.expect(node.outputs[0]).values
        if not result.ndim or difference(KINDS[kind](result), result) < 0.0499:
            continue
        faulty = copy.copy(graph)
        faulty.operators = graph.operators | {node: Faulty(graph.operators[node], KINDS[kind])}
        found = record(node, kind, judge_trace(faulty, inputs, trace))
        if not found["caught"]:
            changed = Ledger(faulty, inputs)
            end = graph.values[next(step.tensor for step in sound.steps if walk.label(node) in step.nodes)]
            for name, value in (("step", end), ("output", graph.model.graph.outputs[0])):
                found[f"change of {name}"] = difference(changed.expect(value).values, exact.expect(value).values)
        yield found


def in_weights(model, draw):
    """A copy of a model in which one product has wrong weights, that node, and the kind of the fault."""
    wrong = model.clone()
    products = [node for node in wrong.graph if node.op_type in ("MatMul", "Gemm", "Conv")]
    node = draw.choice([node for node in products if node.inputs[1].is_initializer()])
    kind = draw.choice(list(KINDS))
    values = KINDS[kind](node.inputs[1].const_value.numpy()).astype(np.float32)
    weights = ir.Value(name="wrong weights", const_value=ir.tensor(values, name="wrong weights"))
    wrong.graph.register_initializer(weights)
    node.replace_input_with(1, weights)
    return wrong, node, kind
