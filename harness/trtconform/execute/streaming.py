"""Taking a dataset through an engine, one sample at a time."""

from collections.abc import Iterator

from trtconform._util import progress
from trtconform._util.plurals import plural
from trtconform.backends.base import Engine
from trtconform.errors import RunError
from trtconform.execute.debug_engine import DebugEngine
from trtconform.model.recording import Entry, ExampleRun, StreamEnded
from trtconform.prepare.datasets import examples_of
from trtconform.prepare.prepared import PreparedCase
from trtconform.processes import job
from trtconform.target import rounds


def stream(prepared: PreparedCase, engine: Engine, debug: DebugEngine | None) -> Iterator[Entry]:
    """The engine is timed last, since a stopwatch may change how it runs."""
    case = prepared.case
    assert case.dataset is not None
    for count, example in enumerate(progress.paced(examples_of(case, case.dataset), case.dataset.likely_count())):
        job.stage("running")
        progress.report(f"{case.name} in {prepared.precision}: {plural(count + 1, 'sample')} of {case.dataset.name}")
        try:
            outputs = engine.run(example.inputs)
        except RunError as error:
            raise RunError(f"on the sample {example.name}, {error}", failure=error.failure) from None
        yield ExampleRun(example.name, example.inputs, example.label, outputs)
    job.stage("running")
    first = prepared.steps[0]
    launch = engine.prepare(first.sample.inputs, profile=first.profile)
    timing = rounds.measure(launch, rounds.OneRank(), rounds.Effort())
    yield StreamEnded(timing, engine.layers(), debug.run if debug else None)
