"""``trtconform gate``, ``accept`` and ``report``."""

import argparse
from pathlib import Path

from trtconform._util.parsing import parse_share
from trtconform.reporting import digest, results, views
from trtconform.reporting.environment import run_headline
from trtconform.reporting.summary import gate_summary
from trtconform.tools.gate import baselines
from trtconform.tools.gate.verdict import EXIT_CODES, Thresholds, against


def _read(name: str) -> results.Json:
    path = Path(name).expanduser()
    return results.read(path / "results.json" if path.is_dir() else path)


def gate(given: argparse.Namespace) -> int:
    thresholds = Thresholds(*map(parse_share, (given.threshold, given.memory_threshold, given.headroom_threshold)))
    candidates, baseline = [*map(_read, given.candidates)], Path(given.baseline).expanduser()
    verdict = against(
        baseline / "results.json" if (baseline / "results.json").exists() else baseline, candidates, thresholds
    )
    print("\n".join([run_headline(candidates[-1]), *gate_summary(verdict)]))
    if given.report_dir:
        views.write(candidates[-1] | {"gate": verdict}, Path(given.report_dir))
    return EXIT_CODES[verdict["verdict"]]


def accept(given: argparse.Namespace) -> int:
    runs = [*map(_read, given.results or ["reports/results.json"])]
    path, count = baselines.accept(runs, Path(given.baselines), add=given.add, force=given.force)
    print(f"wrote {path}: {digest.tally(runs[-1])}, with the times of {digest.plural(count, 'run')}. Commit it.")
    return 0


def report(given: argparse.Namespace) -> int:
    views.write(_read(given.results), folder := Path(given.report_dir))
    print(f"wrote {', '.join(str(folder / name) for name in views.VIEWS)}")
    return 0
