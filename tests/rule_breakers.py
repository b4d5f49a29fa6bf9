"""A correct plugin, and for each rule of the contract one that breaks only that rule."""

import contextlib
import ctypes
import functools
import os
import signal
import time
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import torch

from fixtures.plugins.base import PythonCreator, PythonPlugin
from fixtures.plugins.launching import TORCH_TYPES
from trtconform import Field
from trtconform.backends import machine
from trtconform.backends.tensorrt.plugins.fields import to_tensorrt
from trtconform.plugins.plugin import Identity
from trtconform.target.compat import trt

DEVICE = "cuda" if machine.gpus() else "cpu"


def view(address, dtype, count):
    size = count * dtype.itemsize
    if DEVICE == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda").view(dtype)


class Correct(PythonPlugin):
    """x * factor, plus the number of the channel, by way of a float32 workspace."""

    identity = Identity("Ramp")
    defaults: ClassVar = {"factor": 1.0}

    def get_output_data_types(self, types):
        return types

    def get_output_shapes(self, inputs, shape_inputs, builder):
        return [trt.DimsExprs(inputs[0])]

    def supports_format_combination(self, position, tensors, inputs):
        return tensors[position].desc.format == trt.TensorFormat.LINEAR

    def get_workspace_size(self, inputs, outputs):
        return 4 * int(np.prod(inputs[0].max))

    def on_shape_change(self, inputs, outputs):
        self.shape = tuple(inputs[0].dims)

    def enqueue(self, described, _, inputs, outputs, workspace, stream):
        self.addresses, dtype = (*inputs, *outputs, workspace), TORCH_TYPES[described[0].type.name]
        count = int(np.prod(self.shape))
        with self.stream(stream):
            x, y, scratch = map(view, self.addresses, (dtype, dtype, torch.float32), 3 * [count])
            self.ramp = torch.arange(count, device=DEVICE) // (self.shape[2] * self.shape[3]) % self.shape[1]
            self.work(x, y, scratch)

    def stream(self, given):
        return torch.cuda.stream(torch.cuda.ExternalStream(given)) if given else contextlib.nullcontext()

    def work(self, x, y, scratch):
        scratch.copy_(x.float() * self.fields["factor"])
        y.copy_(scratch + self.ramp)


class CorrectInPlace(Correct):
    def get_aliased_input(self, output):
        return 0


class CorrectLikeTheSamples(Correct):
    """NVIDIA's samples serialize temporaries, take memory from the context, and wait for their stream."""

    def get_fields_to_serialize(self):
        factor = np.array([self.fields["factor"]], np.float32)
        return trt.PluginFieldCollection([trt.PluginField("factor", factor, trt.PluginFieldType.FLOAT32)])

    def attach_to_context(self, context):
        attached = self.clone()
        attached.own = context.gpu_allocator.allocate_async(1 << 16, 256, 0, 0)
        return attached

    def work(self, x, y, scratch):
        float(x[0])
        super().work(x, y, view(self.own, torch.float32, len(x)))


class ForgetsAField(Correct):
    def get_fields_to_serialize(self):
        return trt.PluginFieldCollection([])


class SerializesAHandle(Correct):
    table: ClassVar = {}

    def __init__(self, **fields):
        super().__init__(**self.table.get(fields.pop("handle", None), fields))

    def get_fields_to_serialize(self):
        self.table[1], self.handle = self.fields, np.array([1], np.int32)
        return trt.PluginFieldCollection([trt.PluginField("handle", self.handle, trt.PluginFieldType.INT32)])


class ClonesWithoutFields(Correct):
    def clone(self):
        return type(self)()

    def attach_to_context(self, context):
        return super().clone()


class SharesItsShape(Correct):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.state = {}

    def clone(self):
        clone = super().clone()
        clone.state = self.state
        return clone

    shape = property(lambda self: self.state["shape"], lambda self, shape: self.state.update(shape=shape))


class DeclaresSquareImages(Correct):
    def get_output_shapes(self, inputs, shape_inputs, builder):
        batch, channels, height, _ = inputs[0]
        return [trt.DimsExprs([batch, channels, height, height])]


class KeepsItsFirstShape(Correct):
    def on_shape_change(self, inputs, outputs):
        self.shape = getattr(self, "shape", tuple(inputs[0].dims))


class DeclaresFloat(Correct):
    def get_output_data_types(self, types):
        return [trt.DataType.FLOAT]


class AcceptsAnyFormat(Correct):
    def supports_format_combination(self, position, tensors, inputs):
        return True


class HasAWrongTactic(Correct):
    def get_valid_tactics(self):
        return [1, 2]

    def set_tactic(self, tactic):
        self.tactic = tactic

    def work(self, x, y, scratch):
        super().work(x * (1.05 if self.tactic == 2 else 1), y, scratch)


class UsesTheDefaultStream(Correct):
    def stream(self, given):
        return torch.cuda.stream(torch.cuda.default_stream())


class ClearsOnAnotherStream(Correct):
    def work(self, x, y, scratch):
        with torch.cuda.stream(torch.cuda.Stream()):
            scratch.zero_()
            torch.cuda.current_stream().synchronize()
        scratch += x.float() * self.fields["factor"]
        y.copy_(scratch + self.ramp)


class SkipsTheLastElement(Correct):
    def work(self, x, y, scratch):
        y[:-1] = (x.float() * self.fields["factor"] + self.ramp)[:-1]


class WritesPastItsOutput(Correct):
    def work(self, x, y, scratch):
        super().work(x, y, scratch)
        view(self.addresses[1], y.dtype, len(y) + 1)[-1:].zero_()


class AsksForTooLittleWorkspace(Correct):
    def get_workspace_size(self, inputs, outputs):
        return 4 * int(np.prod(inputs[0].opt))


class ScalesItsInput(Correct):
    def work(self, x, y, scratch):
        super().work(x, y, scratch)
        x.copy_(scratch)


class OverwritesItsAlias(CorrectInPlace):
    def work(self, x, y, scratch):
        y.copy_(self.ramp)
        y.copy_(y.float() + x.float() * self.fields["factor"])


class AddsToItsWorkspace(Correct):
    def work(self, x, y, scratch):
        scratch += x.float() * self.fields["factor"]
        y.copy_(scratch + self.ramp)


class KeepsEveryBuffer(Correct):
    kept: ClassVar = []

    def on_shape_change(self, inputs, outputs):
        super().on_shape_change(inputs, outputs)
        self.kept.append(torch.empty(1024, device=DEVICE))


class NeverFreesDeviceMemory(Correct):
    def on_shape_change(self, inputs, outputs):
        super().on_shape_change(inputs, outputs)
        ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 18))


class WritesToNowhere(Correct):
    def work(self, x, y, scratch):
        from fixtures.plugins.scatter.kernel import scatter_add

        scatter_add(5 * [1 << 20], "FLOAT", 1, 0, 1, torch.cuda.current_stream().cuda_stream)


class KeepsItsFirstInput(Correct):
    def on_shape_change(self, inputs, outputs):
        super().on_shape_change(inputs, outputs)
        self.scaled = None

    def work(self, x, y, scratch):
        if self.scaled is None:
            self.scaled = x.float() * self.fields["factor"]
        y.copy_(self.scaled + self.ramp)


class KeepsItsFirstAddresses(Correct):
    def on_shape_change(self, inputs, outputs):
        super().on_shape_change(inputs, outputs)
        self.views = None

    def work(self, *views):
        self.views = self.views or views
        super().work(*self.views)


class RemembersEachShapeForGood(Correct):
    known: ClassVar = {}

    def work(self, x, y, scratch):
        if self.shape not in self.known:
            self.known[self.shape] = x.clone()
        super().work(self.known[self.shape], y, scratch)


class SharesItsScratch(Correct):
    """All instances have one buffer, which nothing but two contexts at once can show."""

    shared = None

    def configure_plugin(self, inputs, outputs):
        if SharesItsScratch.shared is None:
            SharesItsScratch.shared = torch.empty(1 << 12, device=DEVICE)

    def attach_to_context(self, context):
        self.configure_plugin(None, None)
        return self.clone()

    def work(self, x, y, scratch):
        super().work(x, y, self.shared[: len(x)])


class SwapsItsSumsOnTheHost(Correct):
    """It adds into one buffer and clears the other for the next call. A replay always takes the same one."""

    def on_shape_change(self, inputs, outputs):
        super().on_shape_change(inputs, outputs)
        self.sums = [torch.zeros(self.shape, device=DEVICE).flatten() for _ in range(2)]
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def work(self, x, y, scratch):
        self.sums.reverse()
        self.sums[0] += x.float() * self.fields["factor"]
        self.sums[1].zero_()
        y.copy_(self.sums[0] + self.ramp)


class Rows(Correct):
    """The rows of x that an int64 input names."""

    def get_output_data_types(self, types):
        return types[:1]

    def get_output_shapes(self, inputs, shape_inputs, builder):
        return [trt.DimsExprs([inputs[1][0], inputs[0][1]])]

    def enqueue(self, described, _, inputs, outputs, workspace, stream):
        dtype, (rows, width), (count,) = TORCH_TYPES[described[0].type.name], *(each.dims for each in described)
        with self.stream(stream):
            x = view(inputs[0], dtype, rows * width).view(rows, width)
            view(outputs[0], dtype, count * width).copy_(x[self.indices(view(inputs[1], torch.int64, count))].flatten())

    def indices(self, given):
        return given


class ReadsItsIndicesEarly(Rows):
    def indices(self, given):
        with torch.cuda.stream(torch.cuda.default_stream()):
            on_host = given.cpu()
        return on_host.to(DEVICE)


class Positives(Correct):
    """The positive ones among the first n elements, and their count. n is a shape input."""

    outputs = 2

    def get_output_data_types(self, types):
        return [types[0], trt.DataType.INT64]

    def get_output_shapes(self, inputs, shape_inputs, builder):
        first = shape_inputs[0][0]
        return [trt.DimsExprs([builder.declare_size_tensor(1, first, self.most(first, builder))]), trt.DimsExprs(0)]

    def most(self, first, builder):
        return first

    def enqueue(self, described, results, inputs, outputs, workspace, stream):
        dtype, (first,) = TORCH_TYPES[described[0].type.name], results[0].dims
        with self.stream(stream):
            x = view(inputs[0], dtype, first)
            found = x[x > 0]
            view(outputs[0], dtype, first)[: len(found)] = found
            view(outputs[1], torch.int64, 1).fill_(self.count(found))

    def count(self, found):
        return len(found)


class CountsOneTooMany(Positives):
    def count(self, found):
        return len(found) + 1


class BoundsItsSizeTooLow(Positives):
    def most(self, first, builder):
        return builder.constant(1)


class CorrectV2(trt.IPluginV2DynamicExt):
    identity = Identity("Ramp")

    def __init__(self, factor):
        trt.IPluginV2DynamicExt.__init__(self)
        self.plugin_type, self.plugin_version, self.plugin_namespace = self.identity
        self.num_outputs = 1
        self.fields = {"factor": factor}

    def get_output_datatype(self, index, types):
        return types[0]

    def get_output_dimensions(self, index, inputs, builder):
        return trt.DimsExprs(inputs[0])

    def supports_format_combination(self, position, tensors, inputs):
        return tensors[position].format == trt.TensorFormat.LINEAR

    def get_workspace_size(self, inputs, outputs):
        return 4 * int(np.prod(inputs[0].dims))

    def configure_plugin(self, inputs, outputs):
        self.shape = tuple(inputs[0].desc.dims)

    def serialize(self):
        return str(self.fields["factor"]).encode()

    def clone(self):
        return type(self)(**self.fields)

    enqueue, stream, work = Correct.enqueue, Correct.stream, Correct.work


class SerializesOneDigitV2(CorrectV2):
    def get_serialization_size(self):
        return 1


class CreatorV2(trt.IPluginCreator):
    def __init__(self):
        trt.IPluginCreator.__init__(self)
        self.name, self.plugin_version, self.plugin_namespace = self.makes.identity
        self.field_names = to_tensorrt([Field.of("factor", 1.0)])

    def create_plugin(self, layer, fields):
        return self.makes(float(fields[0].data[0]))

    def deserialize_plugin(self, layer, data):
        return self.makes(float(data))


class Raises(Correct):
    def work(self, x, y, scratch):
        raise ValueError("no kernel for this")


class Crashes(Correct):
    def work(self, x, y, scratch):
        os.kill(os.getpid(), signal.SIGSEGV)


class CrashesWhenConfigured(Correct):
    def configure_plugin(self, inputs, outputs):
        os.abort()


class Hangs(Correct):
    def work(self, x, y, scratch):
        time.sleep(1000)


@functools.cache
def __getattr__(name):
    """``CreatorOfCorrect`` makes the plugin Ramp; ``NamedCreatorOfCorrect`` makes it under its class's name."""
    prefix, _, plugin = name.partition("CreatorOf")
    if prefix not in ("", "Named") or plugin not in globals():
        raise AttributeError(name)
    makes = globals()[plugin]
    if prefix:
        makes = type(plugin, (makes,), {"identity": Identity(plugin)})
    return type(name, (CreatorV2 if plugin.endswith("V2") else PythonCreator,), {"makes": makes})
