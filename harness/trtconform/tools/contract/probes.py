"""The life cycle, step by step. This runs in the checking process."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from trtconform._util import tensors
from trtconform.backends.tensorrt.plugins.instance import Instance
from trtconform.backends.tensorrt.plugins.services import UpperBound
from trtconform.backends.tensorrt.types import DTYPES
from trtconform.errors import PluginError, RunError
from trtconform.graph.signature import Shape
from trtconform.plugins.fields import Field
from trtconform.processes.job import emit, retire, stage
from trtconform.target import cuda
from trtconform.tools.contract import leaks, running
from trtconform.tools.contract.guarded import POISON, Setup
from trtconform.tools.contract.job import Begun, Broken, Headroom, Kept, Stop, Suspected, Unchecked
from trtconform.tools.contract.rules import Rule
from trtconform.tools.contract.under_test import PluginUnderTest, field_difference

_LEAST_DELAY = 0.05
_ROUNDS_AT_ONCE = 8
_NEEDS_GPU = "there are no streams without a GPU"
_NEEDS_TWINS = "no other data with other results could be made up. Give two samples of the same shapes"


class Probes:
    """Tries a plugin against the rules."""

    def __init__(self, subject: PluginUnderTest) -> None:
        self.subject = subject
        self.trials = subject.job.trials
        self._broken: set[Rule] = set()

    @contextlib.contextmanager
    def step(self, rule: Rule, doing: str, *, needed: bool = False) -> Iterator[None]:
        """A failed call, or a crash, is put down to `rule`."""
        stage(doing)
        emit(Begun(rule, doing))
        try:
            yield
        except PluginError as error:
            emit(Broken(rule, f"while {doing}: {str(error).partition(': ')[2]}", see_output=True))
            self._broken.add(rule)
            if needed:
                raise Stop from None
        except (RunError, RuntimeError) as error:  # CUDA's, after which the process can do nothing more
            culprit = Rule.BOUNDS if "illegal memory access" in str(error) and rule == Rule.LIFE_CYCLE else rule
            emit(Broken(culprit, f"while {doing}: {str(error).splitlines()[0]}"))
            retire()
            raise Stop from None

    def record(self, rule: Rule, seen: str | None, *, needed: bool = False) -> None:
        emit(Broken(rule, seen) if seen else Kept(rule))
        if seen:
            self._broken.add(rule)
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
            shapes = [subject.output_shapes(plugin, trial) for trial in self.trials]
        for trial, declared in zip(self.trials, shapes, strict=True):
            expected = [output.shape for output in trial.expectation.outputs.values()]
            if len(declared) != len(expected) or not all(map(_admits, declared, expected)):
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
        if not plugin.can_alias:
            emit(Unchecked(Rule.ALIASING, "a V2 plugin cannot declare aliases"))
        for at, (output, alias) in enumerate(zip(outputs, aliased, strict=True)):
            if alias >= 0 and output != inputs[alias]:
                self.record(Rule.ALIASING, f"output {at} aliases input {alias}, of another type or shape", needed=True)
        with self.step(Rule.LIFE_CYCLE, "configuring it", needed=True):
            if not plugin.accepts(inputs, outputs):
                kinds = [tensor.type for tensor in inputs]
                self.record(
                    Rule.FORMATS, f"it refuses inputs of {kinds} with outputs of {types} as LINEAR", needed=True
                )
            by_sizes = {trial.sizes: own for trial, own in zip(self.trials, shapes, strict=True)}
            workspace = plugin.configure(inputs, outputs)
            return plugin, Setup(inputs, outputs, aliased, by_sizes, workspace, plugin.tactics()[0])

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
            emit(Unchecked(Rule.STREAM, _NEEDS_GPU))
            return
        with self.step(Rule.STREAM, "running it on a busy stream"):
            seen = None
            for trial in self.trials:
                idle = self.subject.buffers(setup, trial, POISON[1]).run(plugin)
                # Poison shows memory that is cleared on another stream.
                fill = POISON[1] if self.subject.judge(idle) else 0
                delay = max(_LEAST_DELAY, 3 * idle.seconds)
                for hold_default in (True, False):
                    late = self.subject.buffers(setup, trial, fill).run_late(plugin, delay, hold_default=hold_default)
                    if not (verdict := self.subject.judge(late)):
                        seen = f"on {trial}: right on an idle GPU, but when its stream is busy {verdict}"
            self.record(Rule.STREAM, seen)

    def new_data(self, setup: Setup) -> None:
        subject = self.subject
        if not subject.job.twins:
            emit(Unchecked(Rule.NEW_DATA, _NEEDS_TWINS))
            return
        trial, other = subject.job.twins
        with self.step(Rule.NEW_DATA, "running it on new data"):
            plugin, setup = subject.ready(setup)
            buffers = subject.buffers(setup, other).run(plugin)
            on_other = subject.judge(buffers)
            if not (verdict := subject.judge(buffers.refill(trial).run_again(plugin))):
                self.record(Rule.NEW_DATA, f"on {trial}: after a run on other data in the same buffers, {verdict}")
            elif not (verdict := subject.judge(subject.buffers(setup, trial).run_again(plugin))):
                self.record(Rule.NEW_DATA, f"on {trial}: at new addresses, {verdict}")
            elif not on_other:
                emit(Suspected(f"on {other}: {on_other}"))
            else:
                self.record(Rule.NEW_DATA, None)

    def first_run_on_other_data(self, setup: Setup, suspected: Suspected) -> None:
        """Data that is wrong even as the first in its process may be data that the plugin need not take."""
        assert self.subject.job.twins is not None
        with self.step(Rule.NEW_DATA, "running it on new data"):
            plugin, setup = self.subject.ready(setup)
            if self.subject.judge(self.subject.buffers(setup, self.subject.job.twins[1]).run(plugin)):
                self.record(Rule.NEW_DATA, f"right as the first run of a process, but after others {suspected.seen}")
            else:
                reason = "it is wrong on made-up data, which may not be valid. Give two samples of the same shapes"
                emit(Unchecked(Rule.NEW_DATA, reason))

    def _can_overlap(self, rule: Rule) -> bool:
        """Whether a rule about queued work can be tried. Most faults that have been found would break it too."""
        if self.subject.job.device != "cuda":
            emit(Unchecked(rule, _NEEDS_GPU))
        elif not self.subject.job.twins:
            emit(Unchecked(rule, _NEEDS_TWINS))
        else:
            return self._broken.isdisjoint((Rule.STREAM, Rule.NEW_DATA, Rule.EQUAL_CLONE, Rule.INDEPENDENT_CLONE))
        return False

    def two_contexts(self, setup: Setup) -> None:
        if not self._can_overlap(Rule.TWO_CONTEXTS):
            return
        subject = self.subject
        twins = subject.job.twins
        assert twins is not None
        with self.step(Rule.TWO_CONTEXTS, "running two contexts at once"):
            plugin = subject.create()
            plugin.configure(setup.inputs, setup.outputs)
            contexts = [subject.attach(plugin), subject.attach(plugin)]
            runs = [subject.buffers(setup, twins[0]).run(context) for context in contexts]
            if not all(map(subject.judge, runs)):
                self.record(Rule.TWO_CONTEXTS, "a second context is wrong, even when the two run in turns")
                return
            for turn in range(_ROUNDS_AT_ONCE):
                own = turn % 2  # this one is judged, and the other has other data
                for at, buffers in enumerate(runs):
                    buffers.refill(twins[at != own])
                jobs = [(run.stream, functools.partial(run.enqueue, contexts[at])) for at, run in enumerate(runs)]
                cuda.at_once(jobs, max(_LEAST_DELAY, 3 * runs[1].seconds))
                if not (verdict := subject.judge(runs[own])):
                    self.record(Rule.TWO_CONTEXTS, f"on {runs[own].trial}: right alone, but beside another {verdict}")
                    return
            self.record(Rule.TWO_CONTEXTS, None)

    def cuda_graph(self, setup: Setup) -> None:
        if not self._can_overlap(Rule.CUDA_GRAPH):
            return
        subject = self.subject
        assert subject.job.twins is not None
        trial, other = subject.job.twins
        with self.step(Rule.CUDA_GRAPH, "running it before a capture"):
            plugin, setup = subject.ready(setup)
            buffers = subject.buffers(setup, other).run(plugin).refill(other)
            emit(Begun(Rule.CUDA_GRAPH, "capturing enqueue", optional=True))
            try:
                replay = buffers.stream.captured(functools.partial(buffers.enqueue, plugin))
            except (PluginError, RunError, RuntimeError):
                reason = "enqueue cannot be captured, as when it waits for the GPU or allocates. Nor can its engines"
                emit(Unchecked(Rule.CUDA_GRAPH, reason))
                retire()
                return
            emit(Begun(Rule.CUDA_GRAPH, "replaying it"))
            for count in (1, 2):
                buffers.refill(trial)
                replay()
                buffers.synchronize()
                if not (verdict := subject.judge(buffers)):
                    self.record(Rule.CUDA_GRAPH, f"on {trial}: it can be captured, but in replay {count} {verdict}")
                    return
            self.record(Rule.CUDA_GRAPH, None)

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


def _admits(declared: Shape, shape: Shape) -> bool:
    if len(declared) != len(shape):
        return False
    pairs = zip(declared, shape, strict=True)
    return all(size <= limit if isinstance(limit, UpperBound) else size == limit for limit, size in pairs)
