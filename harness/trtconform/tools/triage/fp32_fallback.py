"""Finding the nodes with which in fp32 a case that failed passes."""

import functools

from trtconform.case import Case
from trtconform.model.precision import Precision
from trtconform.prepare.profiles import profiles_of
from trtconform.prepare.sharding import steps_on
from trtconform.runner.fp32_search import fewest_nodes, keeping
from trtconform.runner.worker import run_on_cpu


def nodes_to_keep(case: Case, precision: Precision, deadline: float) -> list[str] | None:
    """With these in fp32 every sample passes on the cpu backend. None if it does not even with all.

    The search takes only the steps that are known to need something.
    """
    passes = functools.partial(_passes, precision)
    kept: list[str] | None = []
    hard = []
    while kept is not None and not (result := run_on_cpu(keeping(case, kept), precision)).passed:
        if (step := steps_on(case)[result.failed_step]) in hard:
            return None
        hard.append(step)
        kept = fewest_nodes(case.replace(samples=(), steps=hard, profiles=profiles_of(case)), passes, deadline)
    return kept


def _passes(precision: Precision, case: Case) -> bool:
    return run_on_cpu(case, precision).passed
