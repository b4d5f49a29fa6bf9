"""``trtconform check``: a model's case file is written in a scratch folder, and run by pytest."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from trtconform._util import progress
from trtconform._util.cache import Cache
from trtconform._util.files import file_name, open_error
from trtconform.backends import choice
from trtconform.cli.model_options import spec_from
from trtconform.errors import InputError, SetupError
from trtconform.execution.launched import without_launcher
from trtconform.precision import Precision
from trtconform.pytest_plugin.rerun import COMMAND
from trtconform.pytest_plugin.state import CASE_FILE_SUFFIX
from trtconform.reporting.model_table import tabulate
from trtconform.reporting.results import FAILURES, Json
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.precomputed import given_outputs, precision_of
from trtconform.sources.spec import CaseSpec
from trtconform.sources.validation import validate_model
from trtconform.sources.writing import as_toml

_BAD_INPUT = ("InputError", "SetupError", "ShardingError", "GoldenMissing", "GoldenStale", "GoldenDamaged")


def check(given: argparse.Namespace) -> int:
    spec = spec_from(given)
    backend = "cpu" if spec.outputs else choice.resolve(given.backend)
    with progress.shown():
        subject = prepare(spec, backend, precision_given=bool(given.precision) or given.model.lower().endswith(".toml"))
        results = run_case(subject, given, backend, ["--trtconform-triage"] * given.triage)
    print("\n".join(tabulate(results, describe(subject))))
    print(f"reports: {Path(given.report_dir) / 'report.html'}, and results.json, summary.md and junit.xml beside it")
    return exit_code(results)


def prepare(spec: CaseSpec, backend: str, *, precision_given: bool) -> LoadedModel:
    """Refuse all that is wrong with the request. Outputs and plans that come from elsewhere have one precision."""
    shown = None
    if spec.engine:
        spec, shown = _fit_to_engine(spec, backend)
    subject = validate_model(spec)
    if spec.outputs:
        shown = precision_of({name: each.dtype for name, each in given_outputs(subject)[0].values.items()})
    if spec.engine or spec.outputs:
        if precision_given and len(spec.precisions) > 1:
            raise InputError("what was made elsewhere has one precision. Name it, as in --precision fp16.")
        precisions = spec.precisions if precision_given else (shown or subject.own_precision,)
        subject = LoadedModel(dataclasses.replace(subject.spec, precisions=precisions), subject.graphs)
    for ranks in subject.ranks:
        subject.steps_on(ranks)
    return subject


def _fit_to_engine(spec: CaseSpec, backend: str) -> tuple[CaseSpec, Precision | None]:
    """Take the profiles from the plan."""
    assert spec.engine is not None
    if problem := open_error(spec.path(spec.engine)):
        raise InputError(problem)
    if backend != "tensorrt" or max(spec.ranks, default=1) > 1:
        raise SetupError(
            "a plan runs only on the tensorrt backend, with a GPU, on one rank. Without one, drop --engine."
        )
    from trtconform.backends.tensorrt.prebuilt import open_plan

    own = LoadedModel(spec).signature  # loads the plugins too
    _, signature = open_plan(spec.path(spec.engine))
    for role, ours, theirs in (("inputs", own.inputs, signature.inputs), ("outputs", own.outputs, signature.outputs)):
        if ours.keys() != theirs.keys():
            raise InputError(f"the plan's {role} are {list(theirs)}, and the model's {list(ours)}. Give its own model.")
    fixed = {name: [list(port.shape or ())] for name, port in signature.inputs.items() if not port.dynamic}
    profiles = tuple(
        fixed | {name: [list(each) for each in dataclasses.astuple(span)] for name, span in profile.items()}
        for profile in signature.profiles or [{}]
    )
    types = {name: port.dtype for name, port in (signature.inputs | signature.outputs).items()}  # type: ignore[operator]
    return spec if spec.profiles else dataclasses.replace(spec, profiles=profiles), precision_of(types)


def describe(subject: LoadedModel) -> str:
    nodes = len(subject.graphs[0].graph)
    samples = ", ".join(dict.fromkeys(step.sample.name for step in subject.steps))
    ranges = [", ".join(f"{name} {low} to {high}" for name, (low, _, high) in each.items()) for each in subject.ranges]
    size = f"{subject.spec.title}: {nodes:,} node{'s' * (nodes != 1)}"
    return "; ".join([size, *filter(None, ranges), f"samples {samples}"])


def run_case(subject: LoadedModel, given: argparse.Namespace, backend: str, extra: Sequence[str] = ()) -> Json:
    spec = dataclasses.replace(subject.spec, ranks=subject.ranks)
    builds = backend == "cpu" and not choice.why_no_builder() and not getattr(given, "no_build", True)
    with Cache().scratch() as folder:
        path = folder / f"{file_name(spec.title)}{CASE_FILE_SUFFIX}"
        path.write_text(as_toml(spec.relocated(folder, absolute=True)), encoding="utf-8", errors="surrogateescape")
        (folder / "pytest.ini").write_text("[pytest]\n")
        tests = ["test_given_outputs"] if spec.outputs else ["test_outputs", *["test_builds"] * builds]
        goldens = spec.folder / "golden" if spec.goldens else folder
        reports = Path(given.report_dir).absolute()
        arguments = [
            *(f"{path}::{test}" for test in tests),
            *("-c", str(folder / "pytest.ini"), f"--rootdir={folder}", f"--confcutdir={folder}", "--tb=short"),
            *("-p", "no:cacheprovider", f"--trtconform-report-dir={reports}"),
            *(f"--trtconform-backend={backend}", f"--trtconform-golden-dir={goldens}"),
            *(f"--trtconform-rank-timeout={given.timeout}", *extra),
        ]
        environment = {name: value for name, value in without_launcher(os.environ).items() if name != "PYTEST_ADDOPTS"}
        environment[COMMAND] = json.dumps(["trtconform", *given.arguments])
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *arguments],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if done.returncode not in (0, 1) or "trtconform" not in done.stdout:
        raise SetupError((done.stderr.strip() or done.stdout.strip()).removeprefix("ERROR: ")[-2000:])
    return json.loads((reports / "results.json").read_text())


def exit_code(results: Json) -> int:
    failed = [test for test in results["tests"] if test["outcome"] in FAILURES]
    if failed:
        return 2 if all(test["error"] and test["error"]["kind"] in _BAD_INPUT for test in failed) else 1
    return 0 if results["finished"] and any(test["checks"] for test in results["tests"]) else 3
