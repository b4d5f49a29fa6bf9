"""Setting up a contract check, and reading its outcome."""

import math
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtconform._util.cache import Cache
from trtconform.backends import machine
from trtconform.backends.plugin_loading import portable_sources
from trtconform.case import Sample
from trtconform.compare.tolerance import Tolerance
from trtconform.errors import InputError, SetupError
from trtconform.execution.launched import without_launcher
from trtconform.execution.naming import name_exit
from trtconform.plugins.plugin import Plugin
from trtconform.precision import Precision
from trtconform.tools.contract.job import INSIDE, Job, Journal
from trtconform.tools.contract.rules import ContractReport, Rule
from trtconform.tools.contract.trials import make_trials, typed_fields

_PACKAGE = f"{Path(__file__).parents[2]}/"
_NEED_SEVERAL_SHAPES = (Rule.SHAPES, Rule.INDEPENDENT_CLONE, Rule.LEAKS)


def check_plugin(
    plugin: Plugin,
    samples: Sequence[Sample | Sequence[Any]],
    fields: Mapping[str, Any] | None = None,
    *,
    precision: Precision | str = "fp32",
    keep_types: Sequence[int] = (),
    tolerance: Tolerance | None = None,
    device: str = "cuda",
    timeout: float = 120,
) -> ContractReport:
    """Each sample has the plugin's inputs in order. Give the smallest shape, an odd one and the largest.

    Floating-point inputs are rounded to `precision`, but for those whose positions are in `keep_types`. With `device`
    ``cpu`` the plugin is given host memory, which suits Triton's interpreter and little else.
    """
    if os.environ.get(INSIDE):
        raise InputError("importing the plugin's module starts a contract check. Put that call under a main guard.")
    if device not in ("cuda", "cpu") or (device == "cuda" and not machine.gpus()):
        raise SetupError(f"the contract check cannot run on the device {device!r} here. It needs an NVIDIA GPU.")
    if not (machine.tensorrt_module() and machine.installed("torch")):
        raise SetupError("the contract check needs TensorRT and torch. Install trtconform's [tensorrt] or [rtx] extra.")
    precision = Precision.parse(precision)
    fields = typed_fields(fields or {}, precision)
    trials = make_trials(plugin, samples, fields, precision, keep_types, by_budget=tolerance is None)
    job = Job(plugin.identity, portable_sources([plugin]), fields, trials, tolerance, device)
    with Cache().scratch() as folder:
        (folder / "job").write_bytes(pickle.dumps(job))
        entries = _run(folder, timeout)
    return _report(f"{plugin.identity} in {precision}", entries, len({tuple(each.shapes) for each in trials}))


def _run(folder: Path, timeout: float) -> list[list[Any]]:
    environment = without_launcher(os.environ) | {INSIDE: "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    processes = {}
    try:
        for role in ("first", "fresh"):
            with (folder / f"{role}.log").open("wb") as log:
                command = [sys.executable, "-m", "trtconform.tools.contract.child", str(folder), role]
                processes[role] = subprocess.Popen(
                    command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log
                )
        entries = _finish(processes["first"], folder, "first", timeout)
        return entries + (
            _finish(processes["fresh"], folder, "fresh", timeout) if (folder / "serialized").exists() else []
        )
    finally:
        for process in processes.values():
            with process:
                process.kill()


def _finish(process: subprocess.Popen[bytes], folder: Path, role: str, timeout: float) -> list[list[Any]]:
    try:
        process.communicate(timeout=timeout if 0 < timeout < math.inf else None)
        ending = name_exit(process.returncode)
    except subprocess.TimeoutExpired:
        ending = f"did not finish in {timeout:g} s"
    entries = Journal(folder / f"{role}.journal").read()
    output = _output(folder / f"{role}.log")
    begun = [entry for entry in entries if entry[0] == "begin"]
    if not begun:
        raise SetupError(
            next((text for kind, _, text in entries if kind == "refused"), f"the checking process {ending}{output}")
        )
    if entries[-1][0] != "done":
        entries.append(["broken", begun[-1][1], f"while {begun[-1][2]}, the process {ending}{output}"])
    return [
        [kind, rule, text + output if kind == "broken" and text.endswith("stderr.") else text]
        for kind, rule, text in entries
    ]


def _output(log: Path) -> str:
    """What the process printed, without the harness's own stack frames."""
    text = log.read_text(errors="replace").partition("\nExtension modules")[0]
    lines = [line for line in text.splitlines() if line.strip() and _PACKAGE not in line and "<frozen" not in line]
    shown = lines if len(lines) <= 20 else [*lines[:10], "...", *lines[-10:]]
    return "".join(f"\n{line}" for line in ["its output:", *shown]) if lines else ""


def _report(subject: str, entries: list[list[Any]], shapes: int) -> ContractReport:
    def of_kind(wanted: str) -> dict[Rule, str]:
        """The first entry for each rule."""
        return {Rule(rule): text for kind, rule, text in reversed(entries) if kind == wanted}

    if refusals := [text for kind, _, text in entries if kind == "refused"]:
        raise InputError(refusals[0])
    broken, kept, excuses = of_kind("broken"), of_kind("kept"), of_kind("unchecked")
    if shapes == 1:
        excuses |= dict.fromkeys(_NEED_SEVERAL_SHAPES, "all samples have the same shapes")
    not_checked = {
        rule: excuses.get(rule, "a broken rule has to be mended first")
        for rule in Rule
        if rule not in broken and (rule in excuses or rule not in kept)
    }
    headroom = min((text for kind, _, text in entries if kind == "headroom"), default=-1.0)
    return ContractReport(subject, {rule: broken[rule] for rule in Rule if rule in broken}, not_checked, headroom)
