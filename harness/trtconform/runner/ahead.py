"""Working out what to expect of a case while its engine is built."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from trtconform.case import Case
from trtconform.model.samples import Sample, Step
from trtconform.plugins import catalog
from trtconform.processes import job
from trtconform.reference.expectation import expect
from trtconform.reference.oracle import devices
from trtconform.runner.builders import EngineBuilder
from trtconform.runner.judge import JUDGING, Judge


@contextlib.contextmanager
def expecting_ahead(case: Case, steps: Sequence[Step], build_engine: EngineBuilder, judge: Judge) -> Iterator[None]:
    """While the block runs, a thread puts the steps' expectations into ``judge.ready``, as many as it gets to."""
    samples = list(dict.fromkeys(step.sample for step in steps))
    if not _is_worth_it(case, samples, build_engine, judge):
        yield
        return
    whole = case.unrolled()
    stop = threading.Event()

    def work() -> None:
        with contextlib.suppress(Exception):  # the same error comes again in its turn, and is reported then
            for sample in samples:
                if not stop.is_set():
                    judge.ready[whole, sample.name] = expect(whole, sample.inputs, judge.precision)

    thread = threading.Thread(target=work, name="oracle", daemon=True)
    thread.start()
    try:
        yield
        job.stage(JUDGING, judge.timeout)
    finally:
        stop.set()
        thread.join()


def _is_worth_it(case: Case, samples: Sequence[Sample], build_engine: EngineBuilder, judge: Judge) -> bool:
    """A user's reference and plugins are not called from a thread. A builder that times kernels gets a quiet GPU."""
    if judge.world.rank or judge.searching or case.goldens or judge.folder or case.reference:
        return False
    if case.plugins or catalog.candidates(case.graph):
        return False
    if "tensorrt" not in build_engine.builder.identity():
        return False
    from trtconform.backends.tensorrt import compat

    return not compat.TIMES_TACTICS and any(devices.is_heavy(case.graph, sample.inputs) for sample in samples)
