"""The rules that show in what one run does to memory."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from trtconform._util import tensors
from trtconform.backends.tensorrt.plugins.instance import Instance
from trtconform.backends.tensorrt.types import DTYPES, type_name
from trtconform.compare.verdict import Verdict
from trtconform.tools.contract.guarded import POISON, GuardedBuffers, Setup
from trtconform.tools.contract.job import Trial
from trtconform.tools.contract.rules import Rule
from trtconform.tools.contract.under_test import PluginUnderTest

RULES = (Rule.TYPES, Rule.VALUES, Rule.WRITES_ALL, Rule.BOUNDS, Rule.INPUTS, Rule.ALIASING, Rule.DIRTY_MEMORY)
Breach = tuple[Rule, str]


def examine(subject: PluginUnderTest, plugin: Instance, setup: Setup, trial: Trial) -> tuple[list[Breach], Verdict]:
    """Run in zeroed memory and in two kinds of poison. A wrong output is put down to the one rule that explains it."""
    clean, *dirty = runs = [subject.buffers(setup, trial, fill).run(plugin) for fill in (0, *POISON)]
    verdict = subject.judge(clean)
    if not verdict and (cause := _cause(subject, plugin, clean, verdict)):
        return [cause], verdict
    breaches = [
        (rule, seen)
        for rule, look in (
            (Rule.BOUNDS, GuardedBuffers.out_of_bounds_write),
            (Rule.INPUTS, GuardedBuffers.changed_input),
        )
        if (seen := next(filter(None, map(look, runs)), None))
    ]
    unwritten = [dirty[0].untouched(at) & dirty[1].untouched(at) for at in range(len(setup.outputs))]
    written = [subject.judge(run, _completed(run, unwritten)) for run in runs]
    if verdict and not all(written):
        wrong = next(judged for judged in written if not judged)
        return [*breaches, (Rule.DIRTY_MEMORY, f"right in zeroed memory, but otherwise {wrong}")], verdict
    breaches += list(_unwritten(unwritten))[:1]
    if not written[0]:
        breaches.append((Rule.VALUES, str(written[0])))
    return breaches, verdict


def _completed(buffers: GuardedBuffers, unwritten: list[np.ndarray]) -> list[np.ndarray]:
    """The outputs, with the right values where nothing was written."""
    expected = buffers.trial.expectation.outputs.values()
    return [
        np.where(mask, tensors.convert(wanted.values, (output := buffers.read(at)).dtype), output)
        for at, (mask, wanted) in enumerate(zip(unwritten, expected, strict=True))
    ]


def _unwritten(masks: list[np.ndarray]) -> Iterator[Breach]:
    for at, mask in enumerate(masks):
        if mask.any():
            first = np.argwhere(mask)[0].tolist()
            yield (
                Rule.WRITES_ALL,
                f"output {at}: {mask.sum():,} of {mask.size:,} were never written, the first at {first}",
            )


def _other_type(subject: PluginUnderTest, buffers: GuardedBuffers) -> str | None:
    outputs = [buffers.read(at) for at in range(len(buffers.outputs))]
    for at, output in enumerate(outputs):
        for kind in ("FLOAT", "HALF", "BF16") if tensors.is_float(output.dtype) else ("INT32", "INT64"):
            if subject.judge(buffers, [*outputs[:at], buffers.read(at, DTYPES[kind]), *outputs[at + 1 :]]):
                return f"output {at} is declared {type_name(output.dtype)}, and is right only when read as {kind}"
    return None


def _cause(subject: PluginUnderTest, plugin: Instance, wrong: GuardedBuffers, verdict: Verdict) -> Breach | None:
    """The rule whose breach explains a wrong output: without the demand that it makes, the output is right."""
    setup = wrong.setup
    trial = wrong.trial
    if seen := _other_type(subject, wrong):
        return Rule.TYPES, seen
    if max(setup.aliased) >= 0:
        apart = dataclasses.replace(setup, aliased=[-1] * len(setup.aliased))
        if subject.judge(subject.buffers(apart, trial).run(plugin)):
            return Rule.ALIASING, f"right with separate buffers, but in its input's memory {verdict}"
    if subject.judge(subject.buffers(setup, trial).run(subject.ready(setup)[0])):
        if any(other is not trial and other.sizes == trial.sizes for other in subject.job.trials):
            return Rule.NEW_DATA, f"right in a new instance, but after a run on other data {verdict}"
        return Rule.SHAPES, f"right in a new instance, but after runs at other shapes {verdict}"
    return None
