"""Whether the precisions of one model run at the same time, each in a worker of its own."""

from trtconform._util import resources, tensors
from trtconform.backends import machine, sessions
from trtconform.case import Case
from trtconform.graph.footprint import least_bytes
from trtconform.reference.oracle import cost

_BYTES_OF_A_WORKER = 3 << 30
_TIMES_THE_LEAST = 8
"""A worker is allowed so many times the lower estimate of its largest sample: it has two engines and a reference."""


def workers_for(case: Case, runs: int, backend: str) -> int:
    """`runs` if each gets a core and ample memory, and none can disturb another. Otherwise 1.

    An engine that is timed, and a builder that times tactics, need a quiet machine. A user's plugins and functions
    may share files.
    """
    is_timed = case.dataset is not None or (backend == "tensorrt" and sessions.times_tactics())
    if not 1 < runs <= resources.cores() or is_timed or case.plugins or case.reference or case.save_model:
        return 1
    samples = {*case.samples, *(step.sample for step in case.steps)}
    if not any(cost.is_long(case.graph, sample.inputs) for sample in samples):  # starting workers would take longer
        return 1
    shapes = (tensors.shapes(sample.inputs) for sample in samples)
    each = _BYTES_OF_A_WORKER + _TIMES_THE_LEAST * max(least_bytes(case.graph, own) for own in shapes)
    memory = min(resources.memory(), machine.gpu_memory()) if backend == "tensorrt" else resources.memory()
    return runs if runs * each <= memory else 1
