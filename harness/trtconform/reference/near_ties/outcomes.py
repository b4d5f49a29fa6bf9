"""The other outputs that a graph may rightly give, found by running its last part with near ties decided otherwise."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.compare.expected import Alternatives, Records, Ties
from trtconform.errors import BuildError
from trtconform.graph import decisions, walk
from trtconform.graph.decisions import deciding_values, ranked_axis
from trtconform.graph.extract import extract, inputs_of
from trtconform.graph.types import Types, element_types
from trtconform.model.precision import Precision
from trtconform.reference.near_ties import hooks, pools
from trtconform.reference.near_ties.bounds import Bounds, Margins, is_computed, lineage
from trtconform.reference.near_ties.hooks import Compute, Lean
from trtconform.reference.oracle.evaluate import NodeHook, evaluate
from trtconform.reference.oracle.kernels import Kernel

Arrays = dict[str, np.ndarray]

_MOST_LEANS = 33
_MOST_RUNS_OF_A_POOL = 16
_NODES_OF_ALL_LEANS = 3000
"""A long tail is run in fewer ways."""
_DRAWS = 4


@dataclasses.dataclass(frozen=True)
class Tail:
    """Some nodes and all that follow from them, with the tensors that they take from the rest of the graph."""

    nodes: list[ir.Node]
    sources: list[ir.Value]
    outputs: list[ir.Value]

    @classmethod
    def after(cls, model: ir.Model, first: Sequence[ir.Node]) -> "Tail":
        members = {*first, *decisions.downstream(model.graph, first)}
        for node in reversed(model.graph):  # only tensors can be fed, so a sequence is made again
            if ops.of(node).makes_sequence and not members.isdisjoint(node.outputs[0].consumers()):
                members.add(node)
        nodes = [node for node in model.graph if node in members]
        sources = [value for value in inputs_of(nodes) if not value.is_initializer()]
        return cls(nodes, sources, [value for value in model.graph.outputs if value.producer() in members])


class Decisions:
    """A graph's decisions, and the tensors that it takes to judge them."""

    @classmethod
    def of(cls, model: ir.Model) -> "Decisions | None":
        """None for a graph that has none."""
        if not decisions.may_decide(model.graph):
            return None
        types = element_types(model)
        found = decisions.decisions(model, types)
        return cls(model, found, types) if found else None

    def __init__(self, model: ir.Model, found: Sequence[ir.Node], types: Types) -> None:
        self.model = model
        self.types = types
        later = set(decisions.downstream(model.graph, found))
        self.ranked = {
            walk.name_of(output): node
            for node in found
            if node not in later and (output := decisions.returned_indices(node))
        }
        """By output, a ranking of which that is all. Its ties are judged from the scores."""
        self.nodes = [node for node in found if node not in self.ranked.values()]
        self.tail = Tail.after(model, self.nodes)
        self.results = [walk.name_of(node.outputs[-1]) for node in self.nodes]
        lineages = [list(lineage(value)) for node in found for value in deciding_values(node)]
        rounded = [line[-1] for line in lineages if is_computed(line[-1]) and line[-1] in self.types]
        self.measured = [walk.name_of(value) for value in rounded if self.types[value].is_floating_point()]
        """What the rounded run has to return."""
        operands = [value for line in lineages for link in line[:-1] for value in _reads(link.producer())]
        settings = [value for node in found for value in walk.reads(node)]
        self.needed = [*map(walk.name_of, dict.fromkeys([*self.tail.sources, *operands, *settings])), *self.results]
        """What the oracle has to return."""


def _is_selection(node: ir.Node) -> bool:
    """Whether it picks several entries, which may come in another order."""
    return ops.of(node).lists or node.op_type == "TopK"


def _reads(node: ir.Node | None) -> list[ir.Value]:
    return walk.reads(node) if node else []


@dataclasses.dataclass
class Outcomes:
    """By output, what may differ from the oracle's values."""

    ties: dict[str, Ties] = dataclasses.field(default_factory=dict)
    alternatives: dict[str, Alternatives] = dataclasses.field(default_factory=dict)
    records: dict[str, Records] = dataclasses.field(default_factory=dict)
    spread: Arrays = dataclasses.field(default_factory=dict)
    """Where decisions mix, and their outcomes cannot be listed: how far each element moved. For records, each field."""
    doubtful: list[ir.Value] = dataclasses.field(default_factory=list)
    """The rounded tensors whose bounds make a decision a near tie."""
    unlisted: dict[str, str] = dataclasses.field(default_factory=dict)
    """For an output that may rightly be yet otherwise: the decision that makes it so."""


class NearTies:
    """Tries the near ties of one sample. `exact` has the oracle's outputs, and the tensors that `graph` needs."""

    def __init__(self, graph: Decisions, exact: Mapping[str, np.ndarray], margins: Margins, precision: Precision):
        self._graph = graph
        self._exact = exact
        self._precision = precision
        every = (*graph.ranked.values(), *graph.nodes)
        self._bounds = {node: list(map(margins.of, deciding_values(node))) for node in every}
        for node in graph.nodes:
            if node.op_type == "QuantizeLinear":  # its scale and its quotient are rounded too
                (values,) = self._bounds[node]
                margin = values.margin + 4 * precision.roundoff * np.abs(values.exact)
                self._bounds[node] = [Bounds.around(values.exact, margin)]
        selections = [node for node in graph.nodes if _is_selection(node)]
        self._reordered = set(decisions.downstream(graph.model.graph, selections))
        self._seen: dict[ir.Node, list[Sequence[Any]]] = {node: [] for node in selections}

    def outcomes(self) -> Outcomes:
        found = Outcomes()
        for name, node in self._graph.ranked.items():
            (scores,) = self._bounds[node]
            found.ties[name] = Ties(scores.exact, ranked_axis(node), _tie_margins(scores))
        with np.errstate(all="ignore"):
            leans = self._leans()
            doubtful = [node for node in self._graph.nodes if self._is_near_tie(node, leans)]
            for node in (*doubtful, *self._graph.ranked.values()):
                found.doubtful += [list(lineage(value))[-1] for value in deciding_values(node)]
            if not doubtful or not self._graph.tail.outputs:
                return found
            reached = {*doubtful, *decisions.downstream(self._graph.model.graph, doubtful)}
            if selections := [node for node in self._seen if node in reached]:
                others = any(not _is_selection(node) for node in doubtful)
                self._add_records(selections[-1], [None, *leans] if others else [None], found)
            names = [name for name in map(walk.name_of, self._graph.tail.outputs) if name not in found.records]
            runs = []
            if names:
                runs = [self._run(lean) for lean in leans]
                self._add_alternatives(names, runs, found)
            self._add_unlisted(selections, found)
            self._add_resized(names, runs, doubtful, found)
        return found

    def _add_resized(
        self, names: Sequence[str], runs: Sequence[Arrays], doubtful: Sequence[ir.Node], found: Outcomes
    ) -> None:
        """A near tie may change an output's shape, as a rounded duration does in speech synthesis.

        If the tail cannot be run after one, nothing is known of that outcome.
        """
        resized = {name for run in runs for name in names if not run or run[name].shape != self._exact[name].shape}
        for node in sorted(doubtful, key=lambda node: not ops.of(node).to_whole) if resized else ():
            for name in resized.intersection(map(walk.name_of, Tail.after(self._graph.model, [node]).outputs)):
                found.unlisted.setdefault(name, walk.describe(node))

    def _add_unlisted(self, selections: Sequence[ir.Node], found: Outcomes) -> None:
        """Only the last selection is matched by its records, and a list cannot be put together from alternatives."""
        for node in selections:
            selection = self._selection(node)
            if selection and not (selection[1].latest >= 0)[~selection[1].required].any():
                continue
            is_open = ops.of(node).lists or (selection is None and self._may_reorder(node))
            for value in Tail.after(self._graph.model, [node]).outputs:
                matched = (name := walk.name_of(value)) in found.records
                is_sorted = node.op_type == "TopK" and value is node.outputs[0]
                if (matched and node is not selections[-1]) or (not matched and is_open and not is_sorted):
                    found.unlisted.setdefault(name, walk.describe(node))

    def _may_reorder(self, node: ir.Node) -> bool:
        """Whether a TopK has near ties among the scores that it takes, or at its cut."""
        axis = ranked_axis(node)
        scores = hooks.falling(node, self._bounds[node][0])
        order = np.argsort(-scores.exact, axis)
        low, high = (np.moveaxis(np.take_along_axis(ends, order, axis), axis, 0) for ends in (scores.low, scores.high))
        highest_later = np.maximum.accumulate(high[:0:-1])[::-1]
        return bool((low[:-1] < highest_later)[: self._exact[walk.name_of(node.outputs[-1])].shape[axis]].any())

    def _leans(self) -> list[Lean]:
        """Enough for every contender of an ArgMax, and for every integer within the bounds of a value."""
        count = max(3, self._levels())
        for node in self._graph.nodes:
            values = self._bounds[node][0]
            if ops.of(node).ranks and not _is_selection(node) and values.exact.size:
                count = max(count, int(hooks.contenders(node, values).sum(ranked_axis(node)).max()) - 1)
        half = max(1, min(count, _MOST_LEANS, _NODES_OF_ALL_LEANS // max(1, len(self._graph.tail.nodes))) // 2)
        return [Lean(step / half, step + half + 1) for step in range(-half, half + 1)]

    def _levels(self) -> int:
        """The most integers within the bounds of one value."""
        margin = 0.0
        for node in self._graph.nodes:
            widest = float(self._bounds[node][0].margin.max(initial=0))
            if node.op_type == "QuantizeLinear":
                margin = max(margin, widest / self._exact[walk.name_of(node.inputs[1])].min())
            elif ops.of(node).to_whole:
                margin = max(margin, widest)
        return 2 * math.ceil(min(margin, _MOST_LEANS)) + 1

    def _is_near_tie(self, node: ir.Node, leans: Sequence[Lean]) -> bool:
        bounds = self._bounds[node]
        if node.op_type == "NonMaxSuppression" or not walk.attributes(node).get("sorted", 1):
            return True
        if not any(values.margin.any() for values in bounds):
            return False
        if _is_selection(node):
            return True
        inputs = [self._exact[walk.name_of(value)] if value else None for value in node.inputs]
        kernel = Kernel(node, self._graph.model.opset_imports)
        exact = self._exact[walk.name_of(node.outputs[0])]
        results = (hooks.decide(node, inputs, bounds, lean, kernel.run)[0] for lean in leans)
        return any(not np.array_equal(result, exact, equal_nan=True) for result in results)

    def _run(self, lean: Lean | None, *, select: bool = True, also: Sequence[ir.Value] = ()) -> Arrays:
        """The outputs and the tensors in `also`. Selections lean only if `select`."""
        tail = self._graph.tail
        inner = [value for value in also if value not in tail.sources and value not in tail.outputs]
        found = self._evaluate(
            dataclasses.replace(tail, outputs=[*tail.outputs, *inner]), self._exact, self._hook(lean, select)
        )
        return found and {name: self._exact[name] for name in map(walk.name_of, tail.sources)} | found

    def _force(self, tail: Tail, start: Arrays, lean: Lean | None, selection: ir.Node, indices: np.ndarray) -> Arrays:
        """The outputs of the `tail` that begins with a selection, if that takes these indices."""
        others = self._hook(lean, select=False)

        def hook(copy: ir.Node, inputs: Sequence[Any], compute: Compute) -> Sequence[Any]:
            if copy.outputs[-1].name == selection.outputs[-1].name:
                return hooks.with_indices(selection, inputs[0], indices)
            return others(copy, inputs, compute)

        return self._evaluate(tail, start, hook)

    def _hook(self, lean: Lean | None, select: bool) -> NodeHook:
        nodes = {walk.name_of(node.outputs[-1]): node for node in self._graph.nodes}

        def hook(copy: ir.Node, inputs: Sequence[Any], compute: Compute) -> Sequence[Any]:
            node = nodes.get(walk.name_of(copy.outputs[-1]))
            if node in self._seen:
                self._seen[node].append(inputs)
            if node is None or lean is None or (node in self._seen and not select):
                return compute(inputs)
            return self._decide(node, inputs, lean, compute)

        return hook

    def _evaluate(self, tail: Tail, known: Mapping[str, np.ndarray], hook: NodeHook) -> Arrays:
        """Nothing if it cannot be run so: a list of another length may not fit what it is combined with."""
        model = extract(self._graph.model, tail.nodes, tail.outputs, self._graph.types)
        feeds = {name: known[name] for name in map(walk.name_of, tail.sources)}
        try:
            return evaluate(model, feeds, hook=hook).values
        except BuildError:
            return {}

    def _decide(self, node: ir.Node, inputs: Sequence[Any], lean: Lean, compute: Compute) -> Sequence[Any]:
        if node.op_type == "NonMaxSuppression" or inputs[0].dtype != np.float64 or not inputs[0].size:
            return compute(inputs)
        in_place = node not in self._reordered
        bounds = [old.moved_to(new, in_place=in_place) for old, new in zip(self._bounds[node], inputs, strict=False)]
        return hooks.decide(node, inputs, bounds, lean, compute)

    def _add_alternatives(self, names: Sequence[str], runs: Sequence[Arrays], found: Outcomes) -> None:
        """If random choices give only values that the leans gave, each element has few outcomes, and these are all."""
        draws = [self._run(Lean(seed=f"draw/{draw}")) for draw in range(_DRAWS)]
        for name in names:
            exact = self._exact[name]
            listed, drawn = (
                [run[name] for run in kind if _differs(run.get(name, exact), exact)] for kind in (runs, draws)
            )
            if not listed and not drawn:
                continue
            if all(np.any([_same(draw, other) for other in (exact, *listed)], 0).all() for draw in drawn):
                found.alternatives[name] = Alternatives(np.array(listed or drawn), self._levels() > len(runs))
            elif tensors.is_float(exact.dtype):
                found.spread[name] = np.nan_to_num(np.abs(np.array([*listed, *drawn]) - exact), posinf=0.0).max(0)
            else:
                found.alternatives[name] = Alternatives(np.array([*listed, *drawn]), between=True)

    def _add_records(self, node: ir.Node, leans: Sequence[Lean | None], found: Outcomes) -> None:
        """An output has a record for each selected index if reversing the indices reverses it."""
        last = Tail.after(self._graph.model, [node])
        if not last.outputs:
            return
        starts = [self._run(lean, select=False, also=last.sources) for lean in leans]
        if not all(starts):
            return
        if not (selection := self._selection(node)):
            return
        candidates, pool = selection
        chosen = self._exact[walk.name_of(node.outputs[-1])]
        axis = {"NonZero": 1, "NonMaxSuppression": 0}.get(node.op_type, ranked_axis(node) % chosen.ndim)
        batches = _batches(candidates.shape[1], chosen.shape[axis]) if pool.fixed_length else [slice(None)]
        indices = (
            [candidates[:, batch].reshape(chosen.shape) for batch in batches] if pool.fixed_length else [candidates]
        )
        runs = [
            [self._force(last, start, lean, node, taken) for taken in indices]
            for start, lean in zip(starts, leans, strict=True)
        ]
        reverse = self._force(last, starts[0], None, node, np.flip(indices[0], axis).copy())
        if not reverse or not all(run for own in runs for run in own):
            return
        for name, forward in runs[0][0].items():
            counts = (chosen.shape[axis], indices[0].shape[axis])
            slot_axis = _slot_axis(self._exact[name], forward, reverse[name], len(pool.required), counts)
            if slot_axis is None or any(run[name].shape != forward.shape for own in runs for run in own):
                continue
            records = Records(np.zeros(0), slot_axis, pool)
            first = records.split(forward)
            values = np.zeros((len(leans), *pool.required.shape, first.shape[2]), forward.dtype)
            for own, target in zip(runs, values, strict=True):
                for batch, run in reversed(list(zip(batches, own, strict=True))):
                    target[:, batch] = records.split(run[name])
            found.records[name] = dataclasses.replace(records, values=values)
            if tensors.is_float(forward.dtype) and first.size:  # records may depend on which others were selected
                moves = [
                    records.split(run[name]) - values[0][:, batch] for batch, run in zip(batches, runs[0], strict=True)
                ]
                found.spread[name] = np.sqrt(np.mean(np.nan_to_num(moves, posinf=0, neginf=0) ** 2, (1, 2))).max(0)

    def _selection(self, node: ir.Node) -> pools.Selection | None:
        attributes = walk.attributes(node)
        bounds = [
            _covering(own, [inputs[index] for inputs in self._seen[node]])
            for index, own in enumerate(self._bounds[node])
        ]
        if node.op_type == "NonZero":
            low = bounds[0].low
            high = bounds[0].high
            return pools.non_zero((low != 0) | (high != 0), (low > 0) | (high < 0))
        if node.op_type == "NonMaxSuppression":
            centered = bool(attributes.get("center_point_box"))
            settings = [self._exact[walk.name_of(value)] if value else None for value in node.inputs[2:]]
            return pools.non_max_suppression(
                bounds[0], bounds[1], settings, centered=centered, precision=self._precision
            )
        chosen = self._exact[walk.name_of(node.outputs[-1])]
        axis = ranked_axis(node) % chosen.ndim
        if not chosen.size or math.prod(chosen.shape[axis + 1 :]) != 1:
            return None
        scores = hooks.falling(node, bounds[0])
        matrix = Bounds(*(array.reshape(-1, array.shape[axis]) for array in vars(scores).values()))
        k = chosen.shape[axis]
        most = k + _MOST_RUNS_OF_A_POOL * _newcomers(k)
        return pools.top_k(matrix, k, most, in_order=bool(attributes.get("sorted", 1)))


def _tie_margins(scores: Bounds) -> np.ndarray:
    """An input that rounds up can tie with one that rounds down."""
    given = (scores.low == scores.exact) | (scores.high == scores.exact)
    return np.where(given, 2 * scores.margin, scores.margin)


def _covering(bounds: Bounds, seen: Sequence[np.ndarray]) -> Bounds:
    """Bounds that also hold where an earlier decision has fallen otherwise."""
    moved = [
        bounds.moved_to(tensors.wide(values), in_place=True) for values in seen if values.shape == bounds.exact.shape
    ]
    moved.append(bounds)
    return Bounds(np.min([own.low for own in moved], 0), bounds.exact, np.max([own.high for own in moved], 0))


def _newcomers(slots: int) -> int:
    return max(1, slots // 2)


def _batches(candidates: int, slots: int) -> list[Any]:
    """Lists of as many candidates as TopK takes. The first is the oracle's; in the others, the last are replaced."""
    batches = [np.arange(slots)]
    for start in range(slots, candidates, _newcomers(slots)):
        new = np.arange(start, min(candidates, start + _newcomers(slots)))
        batches.append(np.concatenate([np.arange(slots - new.size), new]))
    return batches


def _slot_axis(
    exact: np.ndarray, forward: np.ndarray, reverse: np.ndarray, groups: int, counts: tuple[int, int]
) -> int | None:
    """`counts` are the slots in the oracle's output, and in the other two."""
    if exact.ndim != forward.ndim or forward.shape != reverse.shape:
        return None
    for axis in range(exact.ndim):
        fits = (exact.shape[axis], forward.shape[axis]) == counts and math.prod(exact.shape[:axis]) % groups == 0
        if fits and _same(np.flip(reverse, axis), forward).all():
            return axis
    return None


def _same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if not tensors.is_float(first.dtype):
        return first == second
    size = np.abs(second[np.isfinite(second)]).max(initial=0)
    return np.isclose(first, second, rtol=1e-9, atol=1e-12 * size, equal_nan=True)


def _differs(result: np.ndarray, exact: np.ndarray) -> bool:
    """A result of another shape is no alternative."""
    return result.shape == exact.shape and not _same(result, exact).all()
