"""``trtconform hunt``."""

import argparse
import itertools
import math
import secrets
import shlex
import signal
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtconform._util import progress
from trtconform._util.files import file_name, require_writable
from trtconform._util.plurals import first_few, plural
from trtconform.backends import choice
from trtconform.errors import InputError, SetupError
from trtconform.processes.launcher import find_launcher
from trtconform.reporting.environment import describe, headline
from trtconform.runner.run import Runner
from trtconform.status import Status
from trtconform.tools.fuzz.recipes import realize
from trtconform.tools.fuzz.search import Fault, Search, Trial
from trtconform.tools.triage import bug_report
from trtconform.tools.triage.symptoms import reason as reason_in

_USUAL_MINUTES = 5.0
_MOST_NAMED = 12
_ASIDES = {
    "close call": "beyond the error budget, but not clearly",
    "did not repeat": "failed once, but not again in the time left",
}


def hunt(options: argparse.Namespace) -> int:
    """1 if there is a fault, and 3 if nothing was checked."""
    backend = choice.resolve(options.backend)
    if backend == "cpu" and (reason := choice.why_no_builder()):
        raise SetupError(f"there is nothing to hunt in: {reason}.")
    if options.only and options.seed is None:
        raise InputError("--only replays trials of a seed. Give its --seed too.")
    options.seed = secrets.randbelow(10**6) if options.seed is None else options.seed
    options.ranks = options.ranks or _usual_ranks()
    report = _Report(options, backend)
    environment = describe(backend)
    only_builds = f"no GPU is used: {environment['tensorrt']} only builds each graph, which says nothing of its numbers"
    print(f"{headline(environment) if backend == 'tensorrt' else only_builds}\nseed {options.seed}", flush=True)

    counted = options.trials or options.only
    seconds = 60 * (options.minutes if options.minutes is not None else math.inf if counted else _USUAL_MINUTES)
    numbers = iter(options.only) if options.only else itertools.islice(itertools.count(), options.trials)
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # a CI job's time limit loses no report
    try:
        with (
            progress.shown(at_most_every=15, follow_workers=False),
            Runner.for_search(backend, options.workers) as runner,
        ):
            search = Search(
                runner, options.seed, options.precision, options.ranks, seconds, options.timeout or math.inf, _tell
            )
            for trial in search.trials(numbers):
                report.add(trial)
    finally:
        signal.signal(signal.SIGTERM, usual)
        print("\n".join(report.closing()))
    return 1 if report.faults else 0 if report.endings[Status.PASSED] + report.endings[Status.BUILT] else 3


def _tell(fault: Fault, seconds: float) -> None:
    """The report comes in the order of the trials, and so may have to wait for an earlier one."""
    print(f"[{seconds:4.0f} s] found: {fault.title}", file=sys.stderr, flush=True)


def _usual_ranks() -> tuple[int, ...]:
    try:
        find_launcher()
    except SetupError as error:
        print(f"not checked: several ranks, as {error}")
        return (1,)
    return (1, 2)


class _Report:
    def __init__(self, options: argparse.Namespace, backend: str) -> None:
        self._options = options
        self._backend = backend
        self._folder = Path(options.report_dir) / "hunt" / f"seed{options.seed}"
        require_writable(self._folder.parent)
        self._aside: dict[str, list[int]] = {}
        self._reached = 0
        self.endings = Counter[str]()
        self.faults: dict[object, tuple[str, list[int]]] = {}
        """By key: its title, and the trials that showed it."""

    def _command(self, *more: str) -> str:
        options = self._options
        lists = (f"--{name}={','.join(map(str, getattr(options, name)))}" for name in ("precision", "ranks"))
        backend = [] if options.backend == "auto" else [f"--backend={options.backend}"]
        return shlex.join(["trtconform", "hunt", f"--seed={options.seed}", *lists, *backend, *more])

    def add(self, trial: Trial) -> None:
        self.endings[trial.ending] += 1
        self._reached = trial.number + 1
        if self._options.only:
            print(f"trial {trial.number}: {trial.recipe}: {trial.ending}\n{_indented(trial.result.message)}".strip())
        if trial.ending in _ASIDES:
            self._aside.setdefault(trial.ending, []).append(trial.number)
        if trial.fault:
            if trial.fault.key not in self.faults:
                self._announce(trial, trial.fault)
                self.faults[trial.fault.key] = trial.fault.title, []
            self.faults[trial.fault.key][1].append(trial.number)
        progress.report(f"{plural(self.endings.total(), 'graph')}, {plural(len(self.faults), 'fault')}")

    def _announce(self, trial: Trial, fault: Fault) -> None:
        folder = self._folder / file_name(
            f"trial{trial.number}-{'-'.join(fault.operators[:4])}-{fault.recipe.precision}"
        )
        passing = fault.control
        control = bug_report.Control(realize(passing)[1], passing.precision, str(passing)) if passing else None
        bug_report.write(folder, fault.case, fault.recipe.precision, fault.result, self._backend, control)
        nodes = plural(len(fault.case.graph.graph), "node") + ("" if fault.smallest else ", and fewer may do")
        lines = [
            f"graph:   {fault.recipe} ({nodes})",
            f"control: {fault.control or 'none was found'}",
            f"symptom: {reason_in(fault.result.message)}",
            f"report:  {folder}",
            f"replay:  {self._command(f'--only={trial.number}')}",
        ]
        print(
            f"fault {len(self.faults) + 1}: {fault.title}",
            _indented("\n".join(lines)),
            sep="\n",
            flush=True,
        )

    def closing(self) -> Iterator[str]:
        total = self.endings.total()
        yield f"\n{plural(total, 'graph')}: " + (
            ", ".join(f"{n:,} {ending}" for ending, n in self.endings.most_common()) or "nothing was checked"
        )
        for ending, numbers in self._aside.items():
            yield f"{_ASIDES[ending]}: {_trials(numbers)}"
        yield plural(len(self.faults), "distinct fault") + (f", in {self._folder}:" if self.faults else "")
        for number, (title, numbers) in enumerate(self.faults.values(), 1):
            yield f"  {number}. {title}: {_trials(numbers)}"
        if total and not self._options.only:
            yield f"to try the same graphs again: {self._command(f'--trials={self._reached}')}"


def _indented(text: str) -> str:
    return textwrap.indent(text, "  ")


def _trials(numbers: Sequence[int]) -> str:
    listed = first_few(map(str, numbers), _MOST_NAMED, ",")
    return f"trial {listed}" if len(numbers) == 1 else f"trials {listed}"
