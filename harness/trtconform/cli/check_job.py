"""``trtconform check JOB``: judge a device's recordings, with the reports of any other run."""

import argparse
from pathlib import Path

from trtconform._util import progress
from trtconform.backends.plugin_loading import load_references
from trtconform.cli import check
from trtconform.cli.arguments import parser
from trtconform.cli.model_options import max_drop_from, metrics_from
from trtconform.errors import InputError, NotJudged, TrtconformError
from trtconform.model.precision import Precision
from trtconform.model.result import CaseResult, Error
from trtconform.prepare.datasets import refuse_unusable_metrics
from trtconform.reporting import environment
from trtconform.reporting.commit import commit_of
from trtconform.reporting.previous import PreviousReports
from trtconform.reporting.results import Results
from trtconform.target.job import Job
from trtconform.tools.jobs.frozen_case import thaw
from trtconform.tools.jobs.frozen_dataset import with_scoring
from trtconform.tools.jobs.replay import Replay

_FOR_THE_JUDGE = ("report_dir", "verbose", "only", "plugin", "metric", "postprocess", "max_drop", "arguments")
"""The options that a job does not fix."""


def check_job(options: argparse.Namespace) -> int:
    """The exit codes are those of any check. A run that was not recorded is not judged."""
    PreviousReports.set_aside(Path(options.report_dir))
    usual = vars(parser().parse_args(["check", "--", options.model]))
    for name, value in vars(options).items():
        if name not in _FOR_THE_JUDGE and value != usual[name]:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(
                f"{flag} can have no effect: a job is judged as it was packed. Give it to `trtconform pack`."
            )
    job = Job(Path(options.model))
    for source in options.plugin:
        load_references(source)
    case = with_scoring(thaw(job), job, metrics_from(options), options.postprocess, max_drop_from(options))
    refuse_unusable_metrics(case)
    runs = {f"{run['id']}-1rank": run for run in job.manifest["runs"]}
    results = Results(environment.of_a_device(None), commit=commit_of(Path.cwd()))
    devices = []
    codes = set()
    with progress.shown():
        for chosen in check.only(list(runs), options.only):
            run = runs[chosen]
            precision = Precision.parse(run["precision"] or "fp32")
            try:
                replay = Replay(job, run, case)
                devices.append(replay.environment)
                precision = replay.precision
                result = replay.judge()
                code = check.exit_code(result, is_optional=run["optional"])
            except TrtconformError as error:
                result = CaseResult(workload=case.name, precision=precision, backend="tensorrt", error=Error.of(error))
                code = 3 if isinstance(error, NotJudged) else 2
            test = check.Test("test_outputs", "tensorrt", precision, 1, is_optional=run["optional"])
            results.tests.append(check.entry(case.name, test, result, options, only=chosen))
            codes.add(code)
    if changes := [line for device in devices for line in environment.differences(devices[0], device)]:
        raise InputError(f"the job's recordings are of several setups ({changes[0]}). Run all of it again on one.")
    results.environment = devices[0] if devices else results.environment
    return check.finish(results, codes, job.manifest["description"], options)
