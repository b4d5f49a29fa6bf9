"""Setting up a contract check, and reading its outcome."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtconform.backends import machine, sessions
from trtconform.backends.plugin_loading import portable_sources
from trtconform.compare.tolerance import Tolerance
from trtconform.errors import InputError, SetupError, Unavailable
from trtconform.model.precision import Precision
from trtconform.model.samples import Sample
from trtconform.plugins.plugin import Plugin
from trtconform.processes.executor import Executor, Transcript, WorkerLost
from trtconform.status import Status
from trtconform.tools.contract import life_cycle
from trtconform.tools.contract.job import (
    INSIDE,
    Begun,
    Broken,
    Event,
    Headroom,
    Job,
    Kept,
    Raised,
    Serialized,
    Suspected,
    TimedOut,
    Unchecked,
)
from trtconform.tools.contract.rules import ContractReport, Rule
from trtconform.tools.contract.trials import TrialMaker, typed_fields

_PACKAGE = f"{Path(__file__).parents[2]}/"
_NEED_SEVERAL_SHAPES = (Rule.SHAPES, Rule.INDEPENDENT_CLONE, Rule.LEAKS)


def check_plugin(
    plugin: Plugin,
    samples: Sequence[Sample | Sequence[Any]],
    fields: Mapping[str, Any] | None = None,
    *,
    precision: Precision | str = "fp32",
    keep_types: Sequence[int] = (),
    shape_inputs: Sequence[int] = (),
    tolerance: Tolerance | None = None,
    device: str = "cuda",
    timeout: float = 120,
) -> ContractReport:
    """Take a plugin through its life cycle as TensorRT would, in worker processes, and hold it to each `Rule`.

    Args:
        plugin: With a creator and a reference function.
        samples: Each has the plugin's inputs in order. Give the smallest shape, an odd one and the largest.
        fields: The plugin's fields, by name.
        precision: What floating-point inputs are rounded to.
        keep_types: The positions of the inputs that keep their own type.
        shape_inputs: The positions of the inputs that the plugin takes as shapes.
        tolerance: Takes the place of the error budget.
        device: With ``"cpu"`` the plugin is given host memory, which suits Triton's interpreter and little else.
        timeout: The seconds allowed for each step.

    Example:
        >>> check_plugin(SCALE, [[np.ones((1, 8))], [np.ones((7, 8))]], {"factor": 2.0}).require()
    """
    if os.environ.get(INSIDE):
        raise InputError("importing the plugin's module starts a contract check. Put that call under a main guard.")
    if device not in ("cuda", "cpu") or (device == "cuda" and not machine.gpus()):
        raise SetupError(f"the contract check cannot run on the device {device!r} here. It needs an NVIDIA GPU.")
    if sessions.other_python():
        raise Unavailable("the contract check drives a plugin in this Python. Drop --tensorrt-python")
    if not (machine.tensorrt_module() and machine.installed("torch")):
        raise SetupError("the contract check needs TensorRT and torch. Install trtconform's [tensorrt] or [rtx] extra.")
    precision = Precision.parse(precision)
    if precision.quantized:
        raise InputError(f"a plugin cannot be quantized to {precision}. Use fp32, fp16 or bf16.")
    fields = typed_fields(fields or {}, precision)
    maker = TrialMaker(plugin, fields, precision, keep_types, shape_inputs, by_budget=tolerance is None)
    trials, twins = maker.trials(samples)
    job = Job(plugin.identity, portable_sources([plugin]), fields, trials, tolerance, device, twins)
    events = _run(job, timeout if timeout > 0 else math.inf)
    return _report(f"{plugin.identity} in {precision}", events, len({trial.sizes for trial in trials}))


def _run(job: Job, timeout: float) -> list[Event]:
    environment = {INSIDE: "1"}
    with Executor(prepare=life_cycle.prepare, environment=environment) as fresh:
        fresh.warm_up()
        with Executor(prepare=life_cycle.prepare, environment=environment) as first:
            events = _events_of(first, life_cycle.check_whole_life, job, timeout=timeout)
        for serialized in [event for event in events if isinstance(event, Serialized)]:
            events += _events_of(fresh, life_cycle.check_restored, job, serialized, timeout=timeout)
    for suspected in [event for event in events if isinstance(event, Suspected)]:
        with Executor(prepare=life_cycle.prepare, environment=environment) as unused:
            events += _events_of(unused, life_cycle.check_suspicion, job, suspected, timeout=timeout)
    return events


def _events_of(executor: Executor, check: Callable[..., None], *arguments: object, timeout: float) -> list[Event]:
    """What the check found. A crash breaks the rule which was being checked."""
    transcript = Transcript()
    ending = None
    timed_out = False
    try:
        executor.call(check, *arguments, timeout=timeout, transcript=transcript)
    except WorkerLost as lost:
        timed_out = lost.failure == Status.TIMED_OUT
        ending = f"the process {lost.cause}" if timed_out else lost.cause
    output = _shortened(transcript.output)
    begun = None
    events: list[Event] = []
    for event in transcript.events:
        match event:
            case Begun():
                begun = event
            case Raised():
                ending = f"it raised {event.error}"
            case Broken(see_output=True):
                events.append(Broken(event.rule, event.seen + output))
            case _:
                events.append(event)
    if ending is None:
        return events
    if begun is None:
        raise SetupError(f"before the contract check began, {ending}{output}")
    if timed_out:
        return [*events, TimedOut(f"while {begun.doing}, {ending}. If it is only slow, raise `timeout`.{output}")]
    if begun.optional:
        return [*events, Unchecked(begun.rule, f"while {begun.doing}, {ending}")]
    return [*events, Broken(begun.rule, f"while {begun.doing}, {ending}{output}")]


def _shortened(output: str) -> str:
    """What the process printed, without the harness's own stack frames."""
    text = output.partition("\nExtension modules")[0]
    lines = [line for line in text.splitlines() if line.strip() and _PACKAGE not in line and "<frozen" not in line]
    if not lines:
        return ""
    shown = lines if len(lines) <= 20 else [*lines[:10], "...", *lines[-10:]]
    return "\n".join(["", "its output:", *shown])


def _report(subject: str, events: Sequence[Event], shapes: int) -> ContractReport:
    broken = {event.rule: event.seen for event in reversed(events) if isinstance(event, Broken)}  # the first of a rule
    kept = {event.rule for event in events if isinstance(event, Kept)}
    reasons = {event.rule: event.reason for event in events if isinstance(event, Unchecked)}
    if shapes == 1:
        reasons |= dict.fromkeys(_NEED_SEVERAL_SHAPES, "all samples have the same shapes")
    timed_out = next((event.seen for event in events if isinstance(event, TimedOut)), None)
    otherwise = "the check timed out first" if timed_out else "a broken rule has to be mended first"
    not_checked = {
        rule: reasons.get(rule, otherwise)
        for rule in Rule
        if rule not in broken and (rule in reasons or rule not in kept)
    }
    headroom = min((event.share for event in events if isinstance(event, Headroom)), default=-1.0)
    in_order = {rule: broken[rule] for rule in Rule if rule in broken}
    return ContractReport(subject, in_order, not_checked, headroom, timed_out)
