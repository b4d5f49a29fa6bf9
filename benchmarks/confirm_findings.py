"""Confirms the findings without the harness: ``python -m benchmarks.confirm_findings [NAME]...``, on a GPU.

It writes the bug report of each finding, and runs its standalone script on the graph and on the control. A fault is
confirmed if the harness and the script both fail the graph, and both pass the control.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx

from fixtures.patterns.findings import BY_NODE_TESTS, FINDINGS
from trtconform import Precision
from trtconform.backends import choice
from trtconform.processes.launcher import find_launcher
from trtconform.runner.run import Runner
from trtconform.tools.operators import running
from trtconform.tools.operators.node_tests import node_tests
from trtconform.tools.triage import bug_report
from trtconform.tools.triage.symptoms import reason

SECONDS = 45


def node_test(name):
    return next((each for each in node_tests() if each.name == name), None)


def in_the_harness(runner, subject, precision):
    if isinstance(subject, str):
        return running.run(runner, node_test(subject), precision, SECONDS)
    return subject, runner.run(subject, precision, timeout=SECONDS)


def standalone(folder, ranks):
    command = [*(find_launcher().starting(ranks) if ranks > 1 else ()), sys.executable, "reproduce.py"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return None, "no answer"
    return done.returncode, " ".join((done.stdout or done.stderr[-200:]).split())[:200]


def confirm(runner, folder, name, faulty, precision, control, its_precision):
    precision, its_precision = Precision(precision), Precision(its_precision)
    case, result = in_the_harness(runner, faulty, precision)
    twin, its_result = in_the_harness(runner, control, its_precision)
    description = f"{control if isinstance(control, str) else 'the same graph but for one thing'}, in {its_precision}"
    bug_report.write(
        folder / name, case, precision, result, runner.backend, bug_report.Control(twin, its_precision, description)
    )
    (code, said), (its_code, it_said) = (standalone(folder / name / each, case.ranks) for each in ("", "control"))
    confirmed = result.failed and code != 0 and not its_result.failed and its_code == 0
    print(
        f"{name}: {'confirmed' if confirmed else 'NOT CONFIRMED'}\n"
        f"  graph:   {result.status}, {reason(result.message)[:150]}\n           script: {code}, {said}\n"
        f"  control: {its_result.status}; script: {its_code}, {it_said}",
        flush=True,
    )
    return confirmed


if __name__ == "__main__":
    folder = Path("reports/findings")
    jobs = [
        (each.name, each.case(faulty=True), each.precision, each.case(faulty=False), each.precision)
        for each in FINDINGS
    ]
    jobs += [(name, *pair) for name, pair in BY_NODE_TESTS.items()]
    jobs = [job for job in jobs if job[0] in sys.argv[1:] or not sys.argv[1:]]
    if missing := [name for name, subject, *_ in jobs if isinstance(subject, str) and not node_test(subject)]:
        print(f"NOT RUN: onnx {onnx.__version__} has no node test for {', '.join(missing)}. Upgrade it.")
    jobs = [job for job in jobs if job[0] not in missing]
    with Runner.for_search(choice.resolve("auto"), 6) as runner, ThreadPoolExecutor(16) as threads:
        print(f"{sum(threads.map(lambda job: confirm(runner, folder, *job), jobs))} of {len(jobs)} confirmed")
