"""``trtconform check``: one model, through the runner, with the reports of a pytest run."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import math
import shlex
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from trtconform._util import progress
from trtconform._util.files import CASE_FILE_SUFFIX, as_text, file_name
from trtconform._util.plurals import plural
from trtconform.backends import choice
from trtconform.case import Case
from trtconform.cli.model_options import names_precision, spec_from
from trtconform.errors import (
    GoldenError,
    InputError,
    NeedsGpu,
    PrecisionUnavailable,
    SetupError,
    ShardingError,
    TrtconformError,
)
from trtconform.model.precision import Precision
from trtconform.model.result import BUILD_ONLY, CaseResult, Error
from trtconform.processes.executor import Executor
from trtconform.processes.naming import count_ranks
from trtconform.reporting import environment, model_names, views
from trtconform.reporting.commit import commit_of
from trtconform.reporting.model_table import tabulate
from trtconform.reporting.previous import PreviousReports
from trtconform.reporting.results import NOT_RUN, Json, Results, make_entry
from trtconform.runner.run import Runner
from trtconform.runner.sharing import require_gpus
from trtconform.runner.side_by_side import workers_for
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.opening import open_model
from trtconform.sources.spec import CaseSpec
from trtconform.sources.triton import served_name
from trtconform.status import PASSED_OR_BUILT, Status
from trtconform.tools.history import entries
from trtconform.tools.triage.triage import Triage

_BAD_INPUT = (InputError, SetupError, ShardingError, GoldenError)


class Test(NamedTuple):
    """One run of the model. It has the id that it has in the model's case file under pytest."""

    name: str
    backend: str
    precision: Precision
    ranks: int
    is_optional: bool = False
    """Its precision is only a default, and is skipped where TensorRT or the GPU lacks it."""

    @property
    def parameters(self) -> str:
        """As in ``fp16-2ranks``."""
        return f"{self.precision}-{count_ranks(self.ranks).replace(' ', '')}"


def check(options: argparse.Namespace, started: Executor | None = None) -> int:
    """0 if every output is right, 1 if one is not, 2 for bad input, and 3 if one could not be judged."""
    folder = Path(options.report_dir)
    PreviousReports.set_aside(folder)  # whatever happens now, no earlier run's reports are left
    with progress.shown():
        spec = spec_from(options)
        backend = "cpu" if spec.outputs else choice.resolve(options.backend)
        results = Results(environment.describe(backend), commit=commit_of(Path.cwd()))
        precision_given = names_precision(options)
        model = open_model(spec, backend, precision_given=precision_given)

        if options.allow_host_code and not model.spec.engine:
            raise InputError("--allow-host-code is for a plan that was built elsewhere. Give one with --engine.")
        if options.no_gpu_sharing and not model.outputs:
            require_gpus(max(model.ranks), backend)
        tests = _tests(model, backend, builds=not options.no_build, are_optional=not precision_given)
        chosen = only([test.parameters for test in tests], options.only)
        tests = [test for test in tests if test.parameters in chosen]
        title, workload = _names(model.spec)
        results.tests = [entry(title, test, None, options) for test in tests]
        views.publish(results, folder)
        codes = set()
        with contextlib.closing(_run_all(model, tests, options, started)) as outcomes:
            for index, (result, code) in enumerate(outcomes):
                results.tests[index] = model_names.renamed(entry(title, tests[index], result, options), workload)
                codes.add(code)
    return finish(results, codes, describe(model), options)


def finish(results: Results, codes: set[int], description: str, options: argparse.Namespace) -> int:
    """Write and print the reports, and return the exit code for runs that have these."""
    folder = Path(options.report_dir)
    if all(test["outcome"] == "skipped" for test in results.tests):
        codes = codes | {3}
    results.finished = True
    results.exit_code = code = min(codes - {0}, default=0)
    views.publish(results, folder)
    warnings = entries.append(results.as_json(), folder)
    print("\n".join([*tabulate(results.as_json(), description, verbose=options.verbose), *warnings]))
    print(f"reports: {folder / 'report.html'}, and results.json, summary.md and junit.xml beside it")
    return code


def describe(model: LoadedModel) -> str:
    """Its size, the ranges of its axes and its samples, in a line."""
    size = f"{model.spec.title}: {plural(len(model.files.graph.graph), 'node')}"
    ranges = [
        ", ".join(f"{name} {low}" + (f" to {high}" if high != low else "") for name, (low, _, high) in own.items())
        for own in model.ranges
    ]
    samples = ", ".join(dict.fromkeys(step.sample.name for step in model.steps))
    dataset = model.case().dataset
    return "; ".join(
        [size, *filter(None, ranges), f"samples {samples}", *([f"dataset {dataset.name}"] if dataset else [])]
    )


def _names(spec: CaseSpec) -> tuple[str, str]:
    """A model's name in the ids of its tests, and in the reports. That of a model.onnx comes from where it lies."""
    path = spec.path(spec.model).absolute()
    if spec.title != model_names.ANY_MODEL or path.parent == Path.cwd():
        return spec.title, spec.title
    if served := served_name(path):
        return served, served
    folder = path.parent.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path.parent.name
    return spec.title, model_names.in_folder(spec.title, as_text(folder))


def _tests(model: LoadedModel, backend: str, *, builds: bool, are_optional: bool) -> list[Test]:
    kinds = [("test_given_outputs" if model.outputs else "test_outputs", backend)]
    if builds and backend == "cpu" and not model.outputs and not choice.why_no_builder():
        kinds.append(("test_builds", BUILD_ONLY))
    return [
        Test(*kind, precision, ranks, are_optional)
        for kind in kinds
        for precision in model.spec.precisions
        for ranks in model.ranks
    ]


def only(asked: list[str], chosen: str | None) -> list[str]:
    """Of the parameters of the runs that are asked for, those that ``--only`` leaves."""
    if chosen is not None and chosen.lower() not in asked:
        known = ", ".join(dict.fromkeys(asked))
        raise InputError(f"--only {chosen!r} is none of the runs that are asked for. Use one of {known}.")
    return asked if chosen is None else [chosen.lower()]


def _run_all(
    model: LoadedModel, tests: list[Test], options: argparse.Namespace, started: Executor | None
) -> Generator[tuple[CaseResult, int], None, None]:
    """Each test's result, and its exit code."""
    for backend, group in itertools.groupby(tests, lambda test: test.backend):
        own = list(group)
        cases = [model.case(test.ranks, own_goldens=True) for test in own]
        may_overlap = backend != BUILD_ONLY and model.ranks == (1,) and not (options.triage or started)
        workers = workers_for(cases[0], len(own), backend) if may_overlap else 1
        # The runner closes first, which ends the threads' calls.
        with ThreadPoolExecutor(workers) as threads, Runner(backend, workers=workers, started=started) as runner:
            each = threads.map if workers > 1 else map
            yield from each(functools.partial(_run, runner, options), cases, own)


def _run(runner: Runner, options: argparse.Namespace, case: Case, test: Test) -> tuple[CaseResult, int]:
    try:
        result = runner.run(case, test.precision, ranks=test.ranks, timeout=options.timeout or math.inf)
    except TrtconformError as error:
        facts: Json = {"workload": case.name, "precision": test.precision, "backend": test.backend}
        return CaseResult(ranks=test.ranks, error=Error.of(error), **facts), 2 if isinstance(error, _BAD_INPUT) else 1
    if result.error and result.failed and options.triage and result.status != Status.EXCESSIVE_LOSS:
        backend = "tensorrt" if test.backend == "tensorrt" else "cpu"
        folder = Path(options.report_dir) / "triage"
        triage = Triage(case, test.precision, backend, folder, test.ranks, timeout=options.timeout or math.inf)
        text = f"{result.message}\ntriage: {triage.explain()}"
        result = result.replace(error=dataclasses.replace(result.error, text=text))
    return result, exit_code(result, is_optional=test.is_optional)


def exit_code(result: CaseResult, *, is_optional: bool) -> int:
    """That of one run."""
    if result.status == Status.NOT_JUDGED and not _skipped(result, is_optional):
        return 3
    return int(result.failed)


def _skipped(result: CaseResult, is_optional: bool) -> bool:
    kind = result.error.kind if result.error else None
    return kind == NeedsGpu.__name__ or (is_optional and kind == PrecisionUnavailable.__name__)


def entry(title: str, test: Test, result: CaseResult | None, options: argparse.Namespace, only: str = "") -> Json:
    """A run in results.json. `only` is what reruns it, if not its parameters."""
    test_id = f"{file_name(title)}{CASE_FILE_SUFFIX}::{test.name}[{test.parameters}]"
    words = ["trtconform", *options.arguments, *([] if options.only else [f"--only={only or test.parameters}"])]
    if result is None:
        blank = CaseResult(ranks=test.ranks, precision=test.precision)
        return make_entry(test_id, NOT_RUN, "the run ended first", 0.0, blank.as_json(), shlex.join(words))
    outcome = "passed"
    if result.status not in PASSED_OR_BUILT:
        outcome = "skipped" if _skipped(result, test.is_optional) else "failed"
    return make_entry(test_id, outcome, result.message or None, result.seconds, result.as_json(), shlex.join(words))
