"""Building and running a case where a crash or a hang does no harm."""

import functools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import onnx

from trtconform import tensors
from trtconform._util import progress
from trtconform.backends import choice, machine, tf32
from trtconform.backends.base import Backend, Builder, BuildOptions
from trtconform.backends.plugin_loading import load_plugin, portable_sources
from trtconform.case import Case, Sample
from trtconform.compare.assess import Tolerances, assess
from trtconform.compare.expected import Expectation
from trtconform.compare.heat import largest_error
from trtconform.compare.limits import CEILINGS
from trtconform.compare.verdict import Verdict
from trtconform.errors import BuildError, InputError, NeedsGpu, PluginError, RunError, SetupError
from trtconform.execution import workers
from trtconform.execution.workers import Lost, Workers
from trtconform.graph.loading import load_graph
from trtconform.parallel.collectives import collectives
from trtconform.parallel.unrolling import on_rank, unroll
from trtconform.plugins import catalog
from trtconform.plugins.plugin import Library
from trtconform.precision import Precision
from trtconform.reference.expectation import expect
from trtconform.runner.build import build_plan, load_engine
from trtconform.status import Status
from trtconform.tools.triage import wording

R = TypeVar("R")
Outputs = Sequence[Mapping[str, np.ndarray]]
"""For each sample."""
_JUDGING_SECONDS = 300
CLEAR_FROM = 4
"""Times the error budget."""


@dataclass(frozen=True)
class Outcome:
    result: Status
    text: str = ""
    sample: int = 0
    """The position of the sample that failed."""
    headroom: float | None = None
    outputs: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    expectation: Expectation | None = field(default=None, repr=False)
    wrong: tuple[str, ...] = ()
    """The outputs that failed."""
    seconds: float = 0.0
    against: str = "oracle"
    deviation: float = 0.0
    """The largest error of a failed output, as a share of the RMS of its values."""

    @classmethod
    def of(
        cls, verdict: Verdict, sample: int, outputs: Mapping[str, np.ndarray], expectation: Expectation
    ) -> "Outcome":
        wrong = tuple(each.name for each in verdict.outputs if not each.passed)
        known = {name: each.values for name, each in expectation.outputs.items() if name in outputs}
        deviation = max(_deviation(outputs[name], known[name]) if name in known else math.inf for name in wrong)
        return cls(
            verdict.result, str(verdict), sample, verdict.headroom, outputs, expectation, wrong, deviation=deviation
        )

    def is_clear(self, precision: Precision) -> bool:
        """Whether it failed by more than an engine's approximations of functions could explain.

        The budget was not calibrated on every kind of graph, so values must be far beyond it, and visibly wrong.
        """
        if self.result != Status.WRONG_VALUES or self.headroom is None:
            return self.failed
        return 1 - self.headroom >= CLEAR_FROM and self.deviation > CEILINGS[precision]

    @property
    def failed(self) -> bool:
        return self.result.failed

    @property
    def reason(self) -> str:
        """The text in one line."""
        return wording.reason(self.text)

    @property
    def symptom(self) -> tuple[Status, str]:
        """Equal for the same failure in another graph."""
        worded = self.result in (Status.UNSUPPORTED, Status.BUILD_ERROR, Status.RUN_ERROR)
        return self.result, wording.gist(self.text) if worded else ""

    def without_tensors(self) -> "Outcome":
        return replace(self, outputs={}, expectation=None)


def _deviation(actual: np.ndarray, expected: tensors.Tensor) -> float:
    wanted = tensors.wide(tensors.to_host(expected))
    size = float(np.sqrt(np.square(np.nan_to_num(wanted, posinf=0, neginf=0)).sum() / max(1, wanted.size)))
    return largest_error(actual, wanted) / size if size and tensors.is_float(actual.dtype) else math.inf


def open_workers(
    backend: str, precision: Precision, cases: Sequence[Case] = (), most: int = 4, *, ranks: int = 1
) -> Workers:
    """With the cpu backend they only build, which takes a TensorRT that can."""
    for case in cases:
        case.register_plugins()
    used = {catalog.find(node) for case in cases for node in catalog.candidates(case.graph)}
    plugins = [each for each in used if each and not hasattr(each, "define")]
    count = min(most, len(os.sched_getaffinity(0)), _most_on_the_gpu() if backend == "tensorrt" else most)
    environment = {
        tf32.REQUEST: str(int(precision == Precision.TF32)),
        progress.FILE: "",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    prepare = functools.partial(_prepare, backend, portable_sources(plugins))
    return Workers(max(1, count), prepare, environment, ranks=ranks)


def _most_on_the_gpu() -> int:
    """Each process is allowed 2 GiB of the GPU's memory, and 3 GiB of the host's."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(machine.gpu_memory() >> 31, host // (3 << 30))


_builder: list[Builder] = []


def _prepare(backend: str, sources: Sequence[Library | str]) -> None:
    from trtconform._util.cache import Cache

    if backend == "tensorrt":
        (runner := choice.open_backend(backend)).enter(workers.world())
    _builder.append(runner if backend == "tensorrt" else choice.open_builder())
    _builder[0].cache = Cache(limit=0)  # type: ignore[attr-defined]
    for source in sources:
        load_plugin(source)


def compile_only(model: onnx.ModelProto, options: BuildOptions) -> Outcome:
    """In a worker: whether a graph builds that cannot be run here."""
    try:
        _builder[0].compile(load_graph(model), options)
    except (NeedsGpu, BuildError, InputError) as error:
        return _outcome_of(error)
    return Outcome(Status.BUILT)


def _outcome_of(error: Exception, otherwise: Status = Status.NOT_JUDGED, sample: int = 0) -> Outcome:
    return Outcome(getattr(error, "failure", None) or otherwise, str(error), sample)


def _execute(case: Case, precision: Precision) -> Outputs | Outcome:
    """In a worker: the outputs for each sample. Those of other ranks are named by `on_rank`."""
    (builder,), world = _builder, workers.world()
    outputs: list[dict[str, np.ndarray]] = []
    try:
        built = build_plan(builder, case, precision, world)
    except (NeedsGpu, BuildError) as error:
        return _outcome_of(error)
    except PluginError as error:
        return _outcome_of(error, Status.UNSUPPORTED)
    if not hasattr(builder, "load"):
        return Outcome(Status.BUILT)
    backend: Backend = builder  # type: ignore[assignment]
    try:
        with load_engine(backend, built, precision, world)[0] as engine:
            for sample in case.samples:
                everyone = enumerate(world.allgather(engine.run(sample.inputs)))
                outputs.append({on_rank(name, rank): each for rank, own in everyone for name, each in own.items()})
    except (RunError, PluginError, RuntimeError) as error:
        if world.size > 1 or isinstance(error, PluginError) or not getattr(backend, "is_sound", bool)():
            workers.retire()
        return _outcome_of(error, Status.RUN_ERROR, len(outputs))
    return outputs


def portable(case: Case) -> Case:
    """Without functions, so that it can be sent to a worker."""
    samples = [Sample(each.name, dict(each.inputs)) for each in case.samples]
    return replace(
        case,
        source=case.model,
        samples=samples,
        profiles=case.shape_profiles(),
        sharding=None,
        reference=None,
        plugins=(),
    )


def in_worker(pool: Workers, function: Callable[..., R], *arguments: object, timeout: float) -> R | Outcome:
    answer = pool.call(function, *arguments, timeout=timeout)
    if not isinstance(answer, Lost):
        return answer
    if not answer.started:
        raise SetupError(f"a worker process could not be started: {answer.text}\nRun `trtconform doctor`.")
    return Outcome(Status.TIMED_OUT if answer.timed_out else Status.CRASHED, answer.text)


def execute(pool: Workers, case: Case, precision: Precision, timeout: float) -> Outputs | Outcome:
    """Run the samples in turn through one engine."""
    return in_worker(pool, _execute, portable(case), precision, timeout=timeout)


def judged_apart(pool: Workers, judge: Callable[..., Outcome], *arguments: object) -> Outcome:
    """Judge in a worker, in a job of its own, so that a crash of the oracle is not put down to TensorRT."""
    answer = pool.call(judge, *arguments, timeout=_JUDGING_SECONDS)
    return Outcome(Status.NOT_JUDGED, f"the oracle failed: {answer.text}") if isinstance(answer, Lost) else answer


def attempt(
    pool: Workers,
    case: Case,
    precision: Precision,
    *,
    timeout: float = 120,
    tolerances: Tolerances | None = None,
    judges: Workers | None = None,
) -> Outcome:
    """Execute and judge. Without `judges` that is done here, where the case's reference and plugins are known."""
    start = time.monotonic()
    if isinstance(ran := execute(pool, case, precision, timeout), Outcome):
        outcome = ran
    elif judges:
        outcome = judged_apart(judges, judge_outputs, portable(on_all_ranks(case)), precision, ran, tolerances)
    else:
        outcome = judge_outputs(on_all_ranks(case), precision, ran, tolerances)
    return replace(outcome, seconds=time.monotonic() - start)


def ranks_of(case: Case) -> int:
    return max((each.ranks for each in collectives(case.graph)), default=1)


def on_all_ranks(case: Case) -> Case:
    """A case whose graph has collectives, as one ordinary graph with the outputs of every rank."""
    if not collectives(case.graph):
        return case
    ranks = ranks_of(case)
    kept = [on_rank(label, rank) for label in case.keep_fp32 for rank in range(ranks)]
    return replace(case, source=unroll([case.graph] * ranks), keep_fp32=kept)


def judge_outputs(case: Case, precision: Precision, ran: Outputs, tolerances: Tolerances | None = None) -> Outcome:
    headroom = 1.0
    for index, (sample, outputs) in enumerate(zip(case.samples, ran, strict=True)):
        try:
            expectation = expect(case, sample.inputs, precision, explain=False)
        except (BuildError, RunError, InputError) as error:
            return Outcome(Status.NOT_JUDGED, str(error), index)
        if expectation.unstable and not tolerances:
            return Outcome(Status.NOT_JUDGED, expectation.unstable, index)
        own = {name: each for name, each in (tolerances or {}).items() if name in expectation.outputs}
        if (verdict := assess(outputs, expectation, tolerances=own)).wrong:
            return Outcome.of(verdict, index, outputs, expectation)
        headroom = min(headroom, verdict.headroom)
    return Outcome(Status.PASSED, headroom=headroom)
