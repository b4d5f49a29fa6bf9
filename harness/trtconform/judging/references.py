"""Where a run gets its expected values: from goldens, or from the oracle on the spot."""

import contextlib
import functools
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trtconform._util import progress
from trtconform.case import Case
from trtconform.compare.expected import Expectation
from trtconform.errors import BuildError, GoldenMissing, GoldenStale, InputError, NotJudged, PluginError, RunError
from trtconform.model.precision import Precision
from trtconform.model.samples import Sample
from trtconform.processes.world import World
from trtconform.reference.cached import cached_expectation
from trtconform.reference.expectation import expect
from trtconform.reference.goldens.store import GoldenFile
from trtconform.reference.goldens.update import update
from trtconform.reference.mixed import expect_mixed, serves_a_mix
from trtconform.reference.oracle import devices


@dataclass(eq=False)
class References:
    """The expectations of one case in one precision, each worked out once. Rank 0 does that, and all ranks call."""

    case: Case
    precision: Precision
    world: World
    searching: bool = False
    """For a search for faults, which needs every value and no explanations."""
    _known: dict[Sample, Expectation] = field(default_factory=dict)
    _ready: dict[Sample, Expectation] = field(default_factory=dict)
    oracle: str | None = None
    """What computed the last of them."""

    def load_goldens(self, folder: Path, samples: Iterable[Sample], *, updating: bool) -> tuple[list[str], list[str]]:
        """Take these samples' expectations from their goldens. Returns the notes, and the goldens that were written.

        Raises:
            GoldenError: One is missing, stale or damaged.
        """
        notes = []
        changes = []
        for sample in samples:
            if sample in self._known:
                continue
            golden = GoldenFile(folder, self.case, sample, self.precision)
            found, change = self.world.once(functools.partial(_load, golden, updating))
            if change and self.world.rank == 0:
                changes.append(f"{golden.path}: {change}")
            if isinstance(found, str):
                notes.append(f"{self.case.name} has {found}; its oracle was run on the spot")
            elif not self.case.is_mixed or serves_a_mix(found, self.case):
                self._known[sample] = found
        return notes, changes

    def of(self, sample: Sample, *, whole: bool = False) -> Expectation:
        """A large output may come as a sketch, unless all its values are asked for with `whole`.

        Raises:
            NotJudged: The reference failed, which says nothing of the engine.
        """
        known = self._known.get(sample)
        if known is None or (whole and any(output.sketch for output in known.outputs.values())):
            known = self._known[sample] = self.world.once(lambda: self._compute(sample, whole))
        self.oracle = known.oracle
        return known

    def of_one_run(self, sample: Sample) -> Expectation:
        """As `of`, for inputs that do not come again, such as those with an engine's own cache."""
        return self.world.once(lambda: self._compute(sample, whole=True, once=True))

    def known(self, sample: Sample) -> Expectation | None:
        """A sample's expectation, if that has been worked out. One rank alone may ask."""
        return self._known.get(sample)

    @contextlib.contextmanager
    def working_ahead(self, samples: Collection[Sample]) -> Iterator[None]:
        """While the block runs, a thread works out as many of these samples' expectations as it gets to."""
        stop = threading.Event()

        def work() -> None:
            with contextlib.suppress(Exception):  # the same error comes again in its turn, and is reported then
                devices.start_for(self.case.graph, (sample.inputs for sample in samples))
                for sample in samples:
                    if not stop.is_set() and sample not in self._known:
                        self._ready[sample] = self._expect(sample)

        thread = threading.Thread(target=work, name="oracle", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _expect(self, sample: Sample, once: bool = False) -> Expectation:
        work_out = expect_mixed if self.case.is_mixed else expect
        anew = functools.partial(work_out, self.case, sample.inputs, self.precision, explain=not self.searching)
        return anew() if once else cached_expectation(self.case, sample, self.precision, anew, keep=not self.searching)

    def _compute(self, sample: Sample, whole: bool, once: bool = False) -> Expectation:
        case = self.case
        progress.report(f"{case.name} in {self.precision}: judging the sample {sample.name}")
        try:
            found = self._ready.pop(sample, None) or self._expect(sample, once)
        except (BuildError, RunError, InputError, PluginError) as error:
            raise NotJudged(str(error)) from None
        may_be_large = case.reference or self.world.size > 1
        return found.compact() if may_be_large and not (whole or self.searching) else found


def _load(golden: GoldenFile, updating: bool) -> tuple[Expectation | str, str | None]:
    """The golden, or what there is in its place for a sample that needs none; and why it was written, if it was."""
    progress.report(f"{golden.case.name} in {golden.precision}: the golden of the sample {golden.sample.name}")
    change = update(golden) if updating else None
    try:
        return golden.load(), change
    except GoldenMissing:
        if golden.sample.needs_golden:
            raise
        return "no stored goldens", None
    except GoldenStale as stale:
        if golden.sample.needs_golden or not stale.only_inputs:
            raise
        return "goldens for other inputs", None
