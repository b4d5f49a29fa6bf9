"""The plugin under test: making instances of it as TensorRT would, and judging their outputs."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from trtconform._util import tensors
from trtconform.backends.tensorrt.plugins import registry
from trtconform.backends.tensorrt.plugins.creator import Creator
from trtconform.backends.tensorrt.plugins.instance import Instance, PluginTensorDesc
from trtconform.backends.tensorrt.plugins.services import Resources
from trtconform.backends.tensorrt.types import type_name
from trtconform.compare.assess import assess
from trtconform.compare.verdict import Verdict
from trtconform.errors import InputError
from trtconform.plugins.fields import Field
from trtconform.tools.contract.guarded import POISON, GuardedBuffers, Setup
from trtconform.tools.contract.job import Job, Trial

LAYER = "contract"


class PluginUnderTest:
    """Makes, runs and judges the instances of the plugin that is being checked."""

    def __init__(self, job: Job) -> None:
        self.job = job
        for source in job.sources:
            registry.load(source)
        self.creator = Creator(registry.require(job.identity))
        self.fields = self.creator.fields_from(job.fields)
        if unknown := job.fields.keys() - {field.name for field in self.fields}:
            raise InputError(f"the creator of {job.identity} names no field {min(unknown)!r}. Add it to field_names.")
        types = [type_name(array.dtype) for array in job.trials[0].inputs]
        self.inputs = self.describe(types, [trial.shapes for trial in job.trials])

    def describe(self, types: Sequence[str], shapes: Sequence[Sequence[tuple[int, ...]]]) -> list[PluginTensorDesc]:
        """`shapes` has those of each trial."""
        by_tensor = zip(*shapes, strict=True)
        return [
            PluginTensorDesc.over(kind, own, own[len(own) // 2]) for kind, own in zip(types, by_tensor, strict=True)
        ]

    def output_shapes(self, plugin: Instance, trial: Trial) -> list[tuple[int, ...]]:
        """As the plugin declares them. A value of a shape input is a constant if it is the same in all trials."""
        shape_inputs = []
        for at, values in enumerate(trial.shape_inputs):
            seen = zip(*(other.shape_inputs[at] for other in self.job.trials), strict=True)
            shape_inputs.append((values, [len(set(own)) == 1 for own in seen]))
        return plugin.output_shapes(self.inputs, trial.shapes, shape_inputs)

    def create(self) -> Instance:
        return self.creator.create(LAYER, self.fields, "BUILD")

    def attach(self, plugin: Instance) -> Instance:
        return plugin.attach(Resources(self._allocate))

    def restore(self, fields: Sequence[Field]) -> tuple[Instance, Instance]:
        """As when a plan is loaded: the engine's plugin, and a context's."""
        plugin = self.creator.create(LAYER, fields, "RUNTIME")
        return plugin, self.attach(plugin)

    def ready(self, setup: Setup) -> tuple[Instance, Setup]:
        """A new instance that can run, and `setup` with the workspace that it asks for."""
        plugin = self.create()
        workspace = plugin.configure(setup.inputs, setup.outputs)
        return self.attach(plugin), dataclasses.replace(setup, workspace=workspace)

    def _allocate(self, size: int) -> torch.Tensor:
        memory = torch.full((size,), POISON[1], dtype=torch.uint8, device=self.job.device)
        if memory.is_cuda:
            torch.cuda.synchronize()
        return memory

    def buffers(self, setup: Setup, trial: Trial, fill: int = 0) -> GuardedBuffers:
        return GuardedBuffers(setup, trial, fill, self.job.device)

    def judge(self, buffers: GuardedBuffers, outputs: Sequence[np.ndarray] | None = None) -> Verdict:
        """The types are the plugin's to choose, so the values are judged in those of the reference."""
        expectation = buffers.trial.expectation
        outputs = outputs or [buffers.read(index) for index in range(len(buffers.outputs))]
        named = {
            name: tensors.convert(output, expected.dtype)
            for (name, expected), output in zip(expectation.outputs.items(), outputs, strict=True)
        }
        tolerances = dict.fromkeys(named, self.job.tolerance) if self.job.tolerance else None
        verdicts = assess(named, expectation, tolerances=tolerances).outputs
        # An empty trial is there to show that the plugin does no harm, so agreeing is all that it has to do.
        return Verdict(tuple(dataclasses.replace(verdict, vacuous=None) for verdict in verdicts))

    def first_wrong(self, plugin: Instance, setup: Setup) -> str | None:
        """Run the trials in turn, in zeroed memory."""
        for trial in self.job.trials:
            if not (verdict := self.judge(self.buffers(setup, trial).run(plugin))):
                return f"on {trial}: {verdict}"
        return None


def field_difference(first: Sequence[Field], second: Sequence[Field]) -> str | None:
    """Raw bytes are left out: a struct's padding may differ."""
    old = {field.name: field for field in first if field.type != "UNKNOWN"}
    new = {field.name: field for field in second if field.type != "UNKNOWN"}
    for name in old | new:
        if old.get(name) != new.get(name):
            was, now = (f"{side[name].value!s:.60}" if name in side else "missing" for side in (old, new))
            return f"field {name!r} was {was} and is {now}"
    return None
