"""Finding the nodes that have to stay in fp32."""

import functools
import glob
from collections.abc import Sequence

from trtconform._util import progress
from trtconform.case import Case
from trtconform.graph import walk
from trtconform.graph.types import element_types, numpy_type
from trtconform.precision import Precision
from trtconform.runner.worker import run_on_cpu
from trtconform.tensors import is_float
from trtconform.tools.triage.shrinking import shrink


def keeping(case: Case, labels: Sequence[str]) -> Case:
    """The case with these nodes in fp32 too."""
    return case.replace(keep_fp32=(*case.keep_fp32, *map(glob.escape, labels)))


def nodes_to_keep(case: Case, precision: Precision, deadline: float) -> list[str] | None:
    """With these in fp32 every sample passes on the cpu backend. None if it does not even with all."""
    types = element_types(case.graph)
    labels = [
        walk.label(node)
        for node in case.graph.graph
        if node.op_type != "Constant"
        and any(value in types and is_float(numpy_type(types[value])) for value in (*walk.reads(node), *node.outputs))
    ]

    def suffice(chosen: Sequence[str], on: Case) -> bool:
        progress.report(f"{case.name} in {precision}: trying {len(chosen)} nodes in fp32")
        return run_on_cpu(keeping(on, chosen), precision).passed

    if not suffice(labels, case):
        return None
    # The search takes only the steps that are known to need something.
    kept: list[str] = []
    hard = []
    while not (result := run_on_cpu(keeping(case, kept), precision)).passed:
        hard.append(case.steps_on()[result.failed_step])
        few = case.replace(samples=(), steps=hard, profiles=case.shape_profiles())
        kept, _ = shrink(list(dict.fromkeys(labels)), functools.partial(suffice, on=few), deadline)
    return kept
