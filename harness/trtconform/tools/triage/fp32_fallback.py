"""Finding the nodes that have to stay in fp32."""

import dataclasses
import glob
from collections.abc import Sequence

from trtconform._util import progress
from trtconform.backends.cpu.backend import open_engine
from trtconform.case import Case
from trtconform.compare.assess import Tolerances
from trtconform.graph import walk
from trtconform.graph.retype import retype
from trtconform.graph.types import element_types, numpy_type
from trtconform.precision import Precision
from trtconform.status import Status
from trtconform.tensors import is_float
from trtconform.tools.triage.attempts import Outcome, judge_outputs
from trtconform.tools.triage.shrinking import shrink


def keeping(case: Case, labels: Sequence[str]) -> Case:
    return dataclasses.replace(case, keep_fp32=(*case.keep_fp32, *map(glob.escape, labels)))


def honest_outcome(case: Case, precision: Precision, tolerances: Tolerances | None) -> Outcome:
    """How the cpu backend fares, which rounds as the graph says and does nothing else."""
    case.register_plugins()
    engine = open_engine(retype(case.graph, precision, keep_fp32=case.keep_fp32).graph, precision)
    return judge_outputs(case, precision, [engine.run(each.inputs) for each in case.samples], tolerances)


def nodes_to_keep(case: Case, precision: Precision, tolerances: Tolerances | None, deadline: float) -> list[str] | None:
    """With these in fp32 every sample passes on the cpu backend. None if it does not even with all."""
    types = element_types(case.graph)
    labels = [
        walk.label(node)
        for node in case.graph.graph
        if node.op_type != "Constant"
        and any(value in types and is_float(numpy_type(types[value])) for value in (*walk.reads(node), *node.outputs))
    ]

    def mends(chosen: Sequence[str], on: Case) -> bool:
        progress.report(f"{case.name} in {precision}: trying {len(chosen)} nodes in fp32")
        return honest_outcome(keeping(on, chosen), precision, tolerances).result == Status.PASSED

    if not mends(labels, case):
        return None
    # The search takes only the samples that are known to need something.
    kept: list[str] = []
    hard = []
    while (outcome := honest_outcome(keeping(case, kept), precision, tolerances)).result != Status.PASSED:
        hard.append(case.samples[outcome.sample])
        few = dataclasses.replace(case, samples=hard, profiles=case.shape_profiles())
        kept, _ = shrink(list(dict.fromkeys(labels)), lambda chosen, few=few: mends(chosen, few), deadline)  # type: ignore[misc]
    return kept
