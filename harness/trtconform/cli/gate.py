"""``trtconform gate``, ``accept`` and ``report``."""

import argparse
from pathlib import Path

from trtconform._util.parsing import parse_share
from trtconform._util.plurals import plural
from trtconform.reporting import digest, results, views
from trtconform.reporting.environment import run_headline
from trtconform.reporting.summary import gate_summary
from trtconform.tools.gate import baselines
from trtconform.tools.gate.verdict import EXIT_CODES, Thresholds, against


def _read(name: str) -> results.Json:
    path = Path(name).expanduser()
    return results.read(path / results.FILE_NAME if path.is_dir() else path)


def gate(options: argparse.Namespace) -> int:
    """Hold runs against a baseline."""
    shares = (options.threshold, options.memory_threshold, options.headroom_threshold)
    thresholds = Thresholds(*map(parse_share, shares))
    candidates = [_read(name) for name in options.candidates]
    baseline = Path(options.baseline).expanduser()
    if (baseline / results.FILE_NAME).exists():
        baseline /= results.FILE_NAME
    verdict = against(baseline, candidates, thresholds)
    print("\n".join([run_headline(candidates[-1]), *gate_summary(verdict)]))
    if options.report_dir:
        views.write(candidates[-1] | {"gate": verdict}, Path(options.report_dir))
    return EXIT_CODES[verdict["verdict"]]


def accept(options: argparse.Namespace) -> int:
    """Pin a run as the baseline for its kind of machine."""
    runs = [_read(name) for name in options.results or ["reports/results.json"]]
    choices = {"add": options.add, "force": options.force, "replace": options.replace}
    path, count, kept = baselines.accept(runs, Path(options.baselines), **choices)
    is_timed = any(test["timing"] for test in runs[-1]["tests"])
    times = f", with the times of {plural(count, 'run')}" if is_timed else ""
    print(f"wrote {path}: {digest.tally(runs[-1])}{times}. Commit it.")
    if kept:
        print(f"kept as pinned: {plural(kept, 'test')} that this run lacks, skipped or did not time (see --replace).")
    return 0


def report(options: argparse.Namespace) -> int:
    """Write the views of a results.json again."""
    folder = Path(options.report_dir)
    views.write(_read(options.results), folder)
    print(f"wrote {', '.join(str(folder / name) for name in views.VIEWS)}")
    return 0
