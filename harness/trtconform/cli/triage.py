"""``trtconform triage``."""

import argparse
import dataclasses
from pathlib import Path

from trtconform._util import progress
from trtconform.backends import choice
from trtconform.cli import check
from trtconform.cli.model_options import spec_from
from trtconform.precision import Precision
from trtconform.reporting.environment import describe, headline
from trtconform.reporting.results import cause
from trtconform.sources.loaded_model import LoadedModel
from trtconform.sources.validation import validate_model
from trtconform.tools.triage.blame import Finding, RootCause, Triage


def triage(given: argparse.Namespace) -> int:
    """1 if something fails."""
    spec, backend, found = spec_from(given), choice.resolve(given.backend), False
    with progress.shown():
        subject = validate_model(spec)
        print(f"{check.describe(subject)}\n{headline(describe(backend))}", flush=True)
        for precision in spec.precisions:
            finding = _examine(subject, precision, backend, given)
            print(f"{precision}: {finding or 'nothing fails'}", flush=True)
            found |= finding is not None
    return int(found)


def _examine(subject: LoadedModel, precision: Precision, backend: str, given: argparse.Namespace) -> Finding | None:
    folder, ranks = Path(given.report_dir) / "triage", max(subject.ranks)
    inquiry = Triage(subject.case(precision), precision, backend, folder, ranks, subject.spec.tolerances, given.seconds)
    if (finding := inquiry.run()) or ranks == 1:
        return finding
    spec = dataclasses.replace(subject.spec, precisions=(precision,), ranks=(ranks,))
    results = check.run_case(LoadedModel(spec, subject.graphs), given, backend)
    for test in (each for each in results["tests"] if each["outcome"] != "passed"):
        seen = cause(test)
        lines = [f"it is right on one rank, and sharded without TensorRT, but on {ranks} ranks: {seen}"]
        return Finding(RootCause.TENSORRT if backend == "tensorrt" else RootCause.SHARDING, lines)
    return None
