"""Building and running a case where a crash or a hang does no harm."""

import functools
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from trtconform import progress, workers
from trtconform.backends import choice, tf32
from trtconform.backends.base import Backend, Builder
from trtconform.backends.loading import load_plugin, portable_sources
from trtconform.backends.pipeline import build_plan, load_engine
from trtconform.case import Case, Sample
from trtconform.errors import BuildError, InputError, NeedsGpu, PluginError, RunError
from trtconform.plugins import catalog
from trtconform.plugins.plugin import Library
from trtconform.precision import Precision
from trtconform.ranks.world import World
from trtconform.verdicts.assess import Tolerances, assess
from trtconform.verdicts.expected import Expectation
from trtconform.verdicts.judge import expect
from trtconform.workers import Lost, Workers


class Result(StrEnum):
    PASSED = "passed"
    BUILT = "built"
    UNSUPPORTED = "unsupported"
    BUILD_ERROR = "build error"
    RUN_ERROR = "run error"
    WRONG_VALUES = "wrong values"
    WRONG_SHAPE = "wrong shape"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    NOT_JUDGED = "not judged"


@dataclass(frozen=True)
class Outcome:
    result: Result
    text: str = ""
    sample: int = 0
    """The position of the sample that failed."""
    headroom: float | None = None
    outputs: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    expectation: Expectation | None = field(default=None, repr=False)
    wrong: tuple[str, ...] = ()
    """The outputs that failed."""
    seconds: float = 0.0

    @property
    def failed(self) -> bool:
        return self.result not in (Result.PASSED, Result.BUILT, Result.NOT_JUDGED)

    @property
    def symptom(self) -> tuple[Result, str]:
        """Equal for the same failure in another graph: an error's first words, without its names and numbers."""
        errors = re.findall(r"\[(?:error|critical)\] (.*)", self.text) or self.text.splitlines()[:1]
        reasons = re.findall(r"^  node .*?\): (.*)", self.text, re.MULTILINE) or errors
        worded = self.result in (Result.UNSUPPORTED, Result.BUILD_ERROR, Result.RUN_ERROR) and reasons
        plain = re.sub(r"\{.*|\[.*?\]|'.*?'|\".*?\"|\S*\d\S*", "", reasons[0]) if worded else ""
        return self.result, " ".join(plain.split()[:8])


_INTERNAL = re.compile(r"Internal Error|Myelin|Cuda Runtime|Could not find any implementation", re.IGNORECASE)


def open_workers(backend: str, precision: Precision, cases: Sequence[Case] = (), most: int = 4) -> Workers:
    """With the cpu backend they only build, which takes a TensorRT that can."""
    for case in cases:
        case.register_plugins()
    used = {catalog.find(node) for case in cases for node in catalog.candidates(case.model)}
    plugins = [each for each in used if each and not hasattr(each, "define")]
    count = max(1, min(most, len(os.sched_getaffinity(0)) // (2 if backend == "tensorrt" else 1)))
    environment = {
        tf32.REQUEST: str(int(precision == Precision.TF32)),
        progress.FILE: "",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    return Workers(count, functools.partial(_prepare, backend, portable_sources(plugins)), environment)


_builder: list[Builder] = []


def _prepare(backend: str, sources: Sequence[Library | str]) -> None:
    from trtconform.cache import Cache

    builder = choice.open_backend(backend) if backend == "tensorrt" else choice.open_builder()
    builder.cache = Cache(limit=0)  # type: ignore[attr-defined]
    _builder.append(builder)
    for source in sources:
        load_plugin(source)


def _execute(case: Case, precision: Precision) -> list[dict[str, np.ndarray]] | Outcome:
    """In a worker: the outputs for each sample."""
    (builder,), world, outputs = _builder, World(), []
    try:
        built = build_plan(builder, case, precision, world)
    except NeedsGpu as error:
        return Outcome(Result.NOT_JUDGED, str(error))
    except (BuildError, PluginError) as error:
        refusal = "parser refused" in str(error) or not _INTERNAL.search(str(error))
        return Outcome(Result.UNSUPPORTED if refusal else Result.BUILD_ERROR, str(error))
    if not hasattr(builder, "load"):
        return Outcome(Result.BUILT)
    backend: Backend = builder  # type: ignore[assignment]
    try:
        with load_engine(backend, built, precision, world)[0] as engine:
            for sample in case.samples:
                outputs.append(engine.run(sample.inputs))
    except (RunError, PluginError, RuntimeError) as error:
        workers.retire()
        return Outcome(Result.RUN_ERROR, str(error), len(outputs))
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


def attempt(
    pool: Workers, case: Case, precision: Precision, *, timeout: float = 120, tolerances: Tolerances | None = None
) -> Outcome:
    """Run the samples in turn through one engine, and judge them."""
    start = time.monotonic()
    ran = pool.call(_execute, portable(case), precision, timeout=timeout)
    if isinstance(ran, Lost):
        ran = Outcome(Result.TIMED_OUT if ran.timed_out else Result.CRASHED, ran.text)
    outcome = ran if isinstance(ran, Outcome) else judge_outputs(case, precision, ran, tolerances)
    return replace(outcome, seconds=time.monotonic() - start)


def judge_outputs(
    case: Case, precision: Precision, ran: Sequence[Mapping[str, np.ndarray]], tolerances: Tolerances | None = None
) -> Outcome:
    headroom = 1.0
    for index, (sample, outputs) in enumerate(zip(case.samples, ran, strict=True)):
        try:
            expectation = expect(case, sample.inputs, precision, explain=False)
        except (BuildError, RunError, InputError) as error:
            return Outcome(Result.NOT_JUDGED, str(error), index)
        if expectation.unfit and not tolerances:
            return Outcome(Result.NOT_JUDGED, expectation.unfit, index)
        own = {name: each for name, each in (tolerances or {}).items() if name in expectation.outputs}
        if not (verdict := assess(outputs, expectation, tolerances=own)):
            shapes = any(outputs[name].shape != each.shape for name, each in expectation.outputs.items())
            result = Result.WRONG_SHAPE if shapes else Result.WRONG_VALUES
            wrong = tuple(each.name for each in verdict.outputs if not each.passed)
            return Outcome(result, str(verdict), index, verdict.headroom, outputs, expectation, wrong)
        headroom = min(headroom, verdict.headroom)
    return Outcome(Result.PASSED, headroom=headroom)
