"""The life cycle, step by step. This runs in the checking process."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from trtconform import tensors
from trtconform.backends.tensorrt.plugins.instance import Instance
from trtconform.backends.tensorrt.types import DTYPES
from trtconform.errors import PluginError
from trtconform.execution.job import emit
from trtconform.plugins.fields import Field
from trtconform.tools.contract import leaks, running
from trtconform.tools.contract.guarded import POISON, Setup
from trtconform.tools.contract.job import Begun, Broken, Headroom, Kept, Stop, Unchecked
from trtconform.tools.contract.rules import Rule
from trtconform.tools.contract.under_test import PluginUnderTest, field_difference

_LEAST_DELAY = 0.05


class Probes:
    """Tries a plugin against the rules."""

    def __init__(self, subject: PluginUnderTest) -> None:
        self.subject = subject
        self.trials = subject.job.trials

    @contextlib.contextmanager
    def step(self, rule: Rule, doing: str, *, needed: bool = False) -> Iterator[None]:
        """A failed call, or a crash, is put down to `rule`."""
        emit(Begun(rule, doing))
        try:
            yield
        except PluginError as error:
            emit(Broken(rule, f"while {doing}: {str(error).partition(': ')[2]}", see_output=True))
            if needed:
                raise Stop from None
        except RuntimeError as error:  # CUDA's, after which the process can do nothing more
            culprit = Rule.BOUNDS if "illegal memory access" in str(error) else rule
            emit(Broken(culprit, f"while {doing}: {str(error).splitlines()[0]}"))
            raise Stop from None

    def record(self, rule: Rule, seen: str | None, *, needed: bool = False) -> None:
        emit(Broken(rule, seen) if seen else Kept(rule))
        if seen and needed:
            raise Stop

    def declarations(self) -> tuple[Instance, Setup]:
        subject = self.subject
        inputs = subject.inputs
        with self.step(Rule.LIFE_CYCLE, "creating it and asking for its declarations", needed=True):
            plugin = subject.create()
            if (own := plugin.own_identity()) != subject.job.identity:
                self.record(Rule.LIFE_CYCLE, f"it calls itself {own}, so a loaded plan would not find its creator")
            types = plugin.output_types(inputs)
        with self.step(Rule.SHAPES, "asking for its output shapes", needed=True):
            shapes = [plugin.output_shapes(inputs, trial.shapes) for trial in self.trials]
        for trial, declared in zip(self.trials, shapes, strict=True):
            if declared != (expected := [output.shape for output in trial.expectation.outputs.values()]):
                self.record(
                    Rule.SHAPES, f"on {trial}: it declares {declared}, and the reference gives {expected}", needed=True
                )
        for at, (kind, wanted) in enumerate(zip(types, self.trials[0].expectation.outputs.values(), strict=True)):
            if tensors.is_float(DTYPES[kind]) != tensors.is_float(wanted.dtype):
                self.record(
                    Rule.TYPES, f"output {at} is declared {kind}, and the reference gives {wanted.dtype}", needed=True
                )
        outputs = subject.describe(types, shapes)
        with self.step(Rule.ALIASING, "asking for its aliases", needed=True):
            aliased = plugin.aliased_inputs(len(inputs))
        for at, (output, alias) in enumerate(zip(outputs, aliased, strict=True)):
            if alias >= 0 and output != inputs[alias]:
                self.record(Rule.ALIASING, f"output {at} aliases input {alias}, of another type or shape", needed=True)
        with self.step(Rule.LIFE_CYCLE, "configuring it", needed=True):
            if not plugin.accepts(inputs, outputs):
                kinds = [tensor.type for tensor in inputs]
                self.record(
                    Rule.FORMATS, f"it refuses inputs of {kinds} with outputs of {types} as LINEAR", needed=True
                )
            return plugin, Setup(inputs, outputs, aliased, plugin.configure(inputs, outputs), plugin.tactics()[0])

    def runs(self, plugin: Instance, setup: Setup) -> Instance:
        """Returns the instance that has run."""
        with self.step(Rule.LIFE_CYCLE, "attaching it to a context", needed=True):
            attached = self.subject.attach(plugin)
            tactics = plugin.tactics()
        usable = True
        for tactic in tactics:
            for trial in (*self.trials, self.trials[0]):
                where = f"{trial}, with tactic {tactic}" if len(tactics) > 1 else str(trial)
                with self.step(Rule.LIFE_CYCLE, f"running {where}", needed=True):
                    own = dataclasses.replace(setup, tactic=tactic)
                    breaches, verdict = running.examine(self.subject, attached, own, trial)
                    if not verdict and (lost := field_difference(plugin.serialize(), attached.serialize())):
                        breaches = [(Rule.EQUAL_CLONE, f"after attach_to_context {lost}")]
                for rule, seen in breaches:
                    self.record(rule, f"on {where}: {seen}")
                usable &= verdict.passed
                emit(Headroom(max(-1.0, verdict.headroom)))
        for rule in (Rule.LIFE_CYCLE, Rule.SHAPES, *running.RULES) if usable else (Rule.BOUNDS, Rule.INPUTS):
            self.record(rule, None)
        if not usable:
            raise Stop
        return attached

    def formats(self, setup: Setup) -> None:
        with self.step(Rule.FORMATS, "trying the formats that it accepts"):
            plugin = self.subject.create()
            seen = None
            for other in setup.in_other_formats():
                accepted = plugin.accepts(other.inputs, other.outputs)
                if accepted and (wrong := self.subject.first_wrong(*self.subject.ready(other))):
                    inputs = [tensor.format for tensor in other.inputs]
                    outputs = [tensor.format for tensor in other.outputs]
                    seen = f"it accepts inputs as {inputs} and outputs as {outputs}, but {wrong}"
                    break
            self.record(Rule.FORMATS, seen)

    def stream(self, plugin: Instance, setup: Setup) -> None:
        if self.subject.job.device != "cuda":
            emit(Unchecked(Rule.STREAM, "there are no streams without a GPU"))
            return
        with self.step(Rule.STREAM, "running it on a busy stream"):
            seen = None
            for trial in self.trials:
                idle = self.subject.buffers(setup, trial, POISON[1]).run(plugin)
                # Poison shows memory that is cleared on another stream.
                fill = POISON[1] if self.subject.judge(idle) else 0
                late = self.subject.buffers(setup, trial, fill).run_late(plugin, max(_LEAST_DELAY, 3 * idle.seconds))
                if not (verdict := self.subject.judge(late)):
                    seen = f"on {trial}: right on an idle GPU, but when its stream is busy {verdict}"
            self.record(Rule.STREAM, seen)

    def clones(self, setup: Setup) -> None:
        subject = self.subject
        smallest = self.trials[0]
        largest = self.trials[-1]
        seen: str | None = "it could not be cloned"
        with self.step(Rule.EQUAL_CLONE, "cloning it"):
            original = subject.create()
            original.configure(setup.inputs, setup.outputs)
            clone = original.clone()
            clone.configure(setup.inputs, setup.outputs)
            second = subject.attach(clone)
            seen = field_difference(original.serialize(), clone.serialize()) or subject.first_wrong(second, setup)
            self.record(Rule.EQUAL_CLONE, seen and f"in the clone {seen}")
        if seen:
            return
        with self.step(Rule.INDEPENDENT_CLONE, "using a clone and its original in turns"):
            first = subject.attach(original)
            for own, other in ((smallest, largest), (largest, smallest)):
                run = subject.buffers(setup, own).run(first, lambda t=other: subject.buffers(setup, t).run(second))  # type: ignore[misc]
                if not (verdict := subject.judge(run)):
                    self.record(Rule.INDEPENDENT_CLONE, f"after the clone ran {other.name}, in the original {verdict}")
                    return
        with self.step(Rule.INDEPENDENT_CLONE, "using a clone whose original is destroyed"):
            first.destroy()
            original.destroy()
            seen = subject.first_wrong(second, setup)
            self.record(Rule.INDEPENDENT_CLONE, seen and f"once the original is destroyed, {seen}")

    def restored(self, rule: Rule, fields: Sequence[Field], setup: Setup) -> bool:
        with self.step(rule, "making it again from its serialized fields"):
            plugin, attached = self.subject.restore(fields)
            seen = field_difference(fields, plugin.serialize()) or self.subject.first_wrong(attached, setup)
            names = ", ".join(field.name for field in fields) or "none"
            self.record(rule, seen and f"made from its serialized fields ({names}), {seen}")
            return not seen
        return False

    def leaks(self, plugin: Instance, setup: Setup) -> None:
        with self.step(Rule.LEAKS, "changing its shape many times"):
            try:
                self.record(
                    Rule.LEAKS, leaks.find_leak(plugin, [self.subject.buffers(setup, trial) for trial in self.trials])
                )
            except leaks.Disturbed:
                emit(Unchecked(Rule.LEAKS, "another process kept changing the GPU's memory"))
