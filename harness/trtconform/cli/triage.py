"""``trtconform triage``."""

import argparse
import math
from pathlib import Path

from trtconform._util import progress
from trtconform.backends import choice
from trtconform.cli import check
from trtconform.cli.model_options import spec_from
from trtconform.reporting.environment import describe, headline
from trtconform.sources.validation import validate_model
from trtconform.tools.triage.triage import Triage


def triage(options: argparse.Namespace) -> int:
    """1 if something fails."""
    spec = spec_from(options)
    backend = choice.resolve(options.backend)
    folder = Path(options.report_dir) / "triage"
    found = False
    with progress.shown():
        model = validate_model(spec)
        print(f"{check.describe(model)}\n{headline(describe(backend))}", flush=True)
        ranks, timeout = max(model.ranks), options.timeout or math.inf
        for precision in spec.precisions:
            finding = Triage(model.case(ranks), precision, backend, folder, ranks, options.seconds, timeout).run()
            print(f"{precision}: {finding or 'nothing fails'}", flush=True)
            found |= finding is not None
    return int(found)
