"""The ranks' graphs against the single-device model, both in float64. No precision has a part in the verdict."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.errors import BuildError, InputError, RunError, ShardingError
from trtconform.graph import walk
from trtconform.graph.retype import own_precision, retype
from trtconform.model.precision import Precision
from trtconform.parallel.collectives import OP_TYPE, Collective
from trtconform.parallel.placement import RankGraphs
from trtconform.parallel.unrolling import for_all_ranks, on_rank, rank_of, unroll
from trtconform.reference.kernels.fit import percent
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.reference.sharding.locating import locate

_LEAST_TOLERANCE = 1e-4
_ROUNDINGS = 16
"""A sharder may compute new weights, such as a bias over the rank count, and round them."""


class ShardingCheck:
    """For one set of rank graphs. Without a `single` model, it checks only that their collectives pair up."""

    def __init__(self, ranks: RankGraphs, single: ir.Model | None) -> None:
        self._graphs = ranks.graphs
        self._unrolled = unroll(ranks.graphs, ranks.placements)
        precision = own_precision(ranks.graphs[0])
        self._tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * precision.roundoff)
        if single and precision != Precision.FP32 and own_precision(single) != precision:
            single = retype(single, precision).graph
        self._single = single and for_all_ranks(single, self._unrolled)

    def fault(self, inputs: tensors.Tensors) -> str | None:
        """What is wrong with the sharding, and where; None if nothing is.

        Raises:
            ShardingError: The ranks would give a collective tensors of unlike shapes, and hang.
        """
        shapes: dict[str, tuple[int, ...]] = {}
        started: list[ir.Node] = []

        def note_shapes(node: ir.Node, read: Sequence[Any], run: Callable[[Sequence[Any]], Sequence[Any]]) -> Any:
            started.append(node)
            for value, array in zip(node.inputs, read, strict=True):
                shapes[walk.name_of(value)] = tuple(getattr(array, "shape", ()))
            return run(read)

        try:
            found = evaluate(self._unrolled, inputs, hook=note_shapes).values
        except (BuildError, InputError, RunError):
            self._require_like_shapes(shapes)
            if self._single is None or not started:
                raise
            evaluate(self._single, inputs)  # where that fails too, the inputs are at fault
            name, rank = rank_of(walk.label(started[-1]))
            given = ", ".join(str(shapes[walk.name_of(value)]) for value in started[-1].inputs if value)
            problem = f"on rank {rank}, node {name!r} ({started[-1].op_type}) cannot take inputs of the shapes {given}"
            return f"{problem}\n  {self._locate(inputs, [])}"
        self._require_like_shapes(shapes)
        if self._single is None:
            return None
        expected = evaluate(self._single, inputs).values
        wrong = {name: text for name in expected if (text := self._difference(found[name], expected[name]))}
        if not wrong:
            return None
        first = next(iter(wrong))
        name, rank = rank_of(first)
        place = f" on rank {rank}" if rank or on_rank(name, 1) in expected else ""
        return f"even in float64, output {name!r}{place} {wrong[first]}\n  {self._locate(inputs, list(wrong))}"

    def _locate(self, inputs: tensors.Tensors, wrong: Sequence[str]) -> str:
        assert self._single is not None
        return locate(self._graphs, self._unrolled, self._single, inputs, wrong)

    def _difference(self, found: np.ndarray, expected: np.ndarray) -> str | None:
        if found.shape != expected.shape:
            return f"has the shape {found.shape}, where one device gives {expected.shape}"
        if not tensors.is_float(expected.dtype):
            count = np.count_nonzero(found != expected)
            return f"differs from one device's in {count:,} of {expected.size:,} values" if count else None
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        typical = float(np.median(sizes)) if sizes.size else 1.0
        off = ~np.isclose(found, expected, self._tolerance, self._tolerance * typical, equal_nan=True)
        if not off.any():
            return None
        with np.errstate(invalid="ignore"):
            errors = np.where(off, np.abs(found - expected), 0)
        worst = np.unravel_index(errors.argmax(), errors.shape)
        size = f"{percent(errors[worst] / typical)} of a typical value" if np.isfinite(errors[worst]) else "not finite"
        return (
            f"differs from one device's in {np.count_nonzero(off):,} of {off.size:,} values. The worst, at "
            f"{list(map(int, worst))}, is {found[worst]:.4g} and should be {expected[worst]:.4g}: the error is {size}"
        )

    def _require_like_shapes(self, shapes: dict[str, tuple[int, ...]]) -> None:
        nodes = [[node for node in model.graph if node.op_type == OP_TYPE] for model in self._graphs]
        for step in zip(*nodes, strict=True):
            names = [walk.name_of(node.inputs[0]) for node in step]
            given = [shapes.get(f"{name}@rank{rank}", shapes.get(name)) for rank, name in enumerate(names)]
            for rank, node in enumerate(step):
                collective = Collective.of(node)
                for peer in collective.group or range(len(step)):
                    if None not in (given[rank], given[peer]) and given[rank] != given[peer]:
                        raise ShardingError(
                            f"the ranks' collectives do not pair up, so they would hang or mix up their data: the "
                            f"{collective} {walk.label(node)!r} gets the shape {given[rank]} on rank {rank}, and "
                            f"{given[peer]} on rank {peer}. Give it one shape on all ranks, by padding if need be."
                        )
