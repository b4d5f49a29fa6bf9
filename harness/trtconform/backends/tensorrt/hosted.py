"""A plugin that runs between engines, on their stream."""

from collections.abc import Mapping
from typing import Any

from trtconform.backends.base import Plan
from trtconform.backends.tensorrt.partitioned_plan import PartitionedPlan, PluginPartition
from trtconform.backends.tensorrt.plugins import registry
from trtconform.backends.tensorrt.plugins.creator import Creator
from trtconform.backends.tensorrt.plugins.instance import Call
from trtconform.backends.tensorrt.plugins.services import Resources
from trtconform.backends.tensorrt.types import all_to_target
from trtconform.errors import PluginError
from trtconform.target import cuda
from trtconform.target.buffers import Buffer, allocate
from trtconform.target.context import Context
from trtconform.target.engine import Engine, Step
from trtconform.target.log import LOG
from trtconform.target.tensors import KINDS


def load_partitioned(plan: Plan, gpu: cuda.Gpu) -> Engine:
    """The engine of a graph that was cut at its plugins."""
    partitioned = PartitionedPlan.unpack(plan.data)
    LOG.clear()
    stream = cuda.Stream(gpu)
    steps: list[Step] = []
    contexts = 0
    for partition in partitioned.steps:
        if isinstance(partition, PluginPartition):
            steps.append(HostedPlugin(partition, stream))
            continue
        context = Context(partition.plan, stream, None if plan.kernels is None else plan.kernels.get(contexts, b""))
        context.has_collectives = partition.has_collectives
        steps.append(context)
        contexts += 1
    return Engine(stream, steps, all_to_target(partitioned.weights))


class HostedPlugin:
    """It is made from its serialized fields and attached to a context, as when TensorRT loads a plan."""

    def __init__(self, partition: PluginPartition, stream: cuda.Stream) -> None:
        self._partition = partition
        self._stream = stream
        self.layer = partition.layer
        creator = Creator(registry.require(partition.identity))
        self._loaded = creator.create(partition.layer, partition.fields, "RUNTIME")
        self._sizer = creator.create(
            partition.layer, partition.given, "BUILD"
        )  # only this phase has to know its shapes
        self._plugin = self._loaded.attach(Resources(self._allocate))
        self._workspace = self._allocate(partition.workspace)
        self.device_bytes = partition.workspace
        self._copies: list[tuple[Buffer, Buffer]] = []

    def sibling(self, stream: cuda.Stream) -> "HostedPlugin":
        """The same plugin in another context."""
        return HostedPlugin(self._partition, stream)

    def _allocate(self, size: int) -> Any:
        memory = allocate(size, "float32", self._stream.gpu)
        self._stream.gpu.finish_copies()
        return memory.owner  # a torch tensor

    def bind(self, buffers: Mapping[str, Buffer], profile: int) -> dict[str, Buffer]:
        partition = self._partition
        inputs = [buffers[name] for name in partition.inputs]
        slots = partition.slots[profile]
        input_slots = slots[: len(inputs)]
        output_slots = slots[len(inputs) :]
        shapes = self._sizer.output_shapes(input_slots, [each.shape for each in inputs])
        outputs = [
            Buffer(KINDS[slot.type], shape, self._stream.gpu) for slot, shape in zip(output_slots, shapes, strict=True)
        ]
        # An aliased input is copied first, as TensorRT may do: it could be needed again, here or in the next run.
        self._copies = [(output, inputs[at]) for output, at in zip(outputs, partition.aliased, strict=True) if at >= 0]
        for output, source in self._copies:
            if (output.shape, output.kind) != (source.shape, source.kind):
                raise PluginError(
                    f"plugin {partition.identity} aliases an input to an output of another shape or type."
                )
        given = [
            outputs[partition.aliased.index(at)] if at in partition.aliased else each for at, each in enumerate(inputs)
        ]
        sides = ((input_slots, given), (output_slots, outputs))
        described = ([(slot, each.shape, each.address) for slot, each in zip(*side, strict=True)] for side in sides)
        self._call = Call(next(described), next(described), self._workspace.data_ptr())
        self._plugin.set_tactic(partition.tactic)
        self._plugin.on_shape_change(self._call)
        return dict(zip(partition.outputs, outputs, strict=True))

    def enqueue(self) -> None:
        for output, source in self._copies:
            self._stream.copy(output.address, source.address, source.size)
        self._plugin.enqueue(self._call, self._stream.cuda_stream)

    def close(self) -> None:
        for plugin in (self._plugin, self._loaded, self._sizer):
            plugin.destroy()
