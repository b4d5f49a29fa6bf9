"""An honest plugin, and for each rule of the contract one that breaks only that rule."""

import contextlib
import ctypes
import os
import signal
import time
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import torch

from fixtures.plugins.base import PythonCreator, PythonPlugin
from fixtures.plugins.launching import TORCH_TYPES
from trtconform.backends import machine
from trtconform.backends.tensorrt.compat import trt
from trtconform.plugins.plugin import Identity

DEVICE = "cuda" if machine.gpus() else "cpu"


def view(address, dtype, count):
    size = count * dtype.itemsize
    if DEVICE == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda").view(dtype)


class Honest(PythonPlugin):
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


class HonestInPlace(Honest):
    def get_aliased_input(self, output):
        return 0


class HonestLikeTheSamples(Honest):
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


class ForgetsAField(Honest):
    def get_fields_to_serialize(self):
        return trt.PluginFieldCollection([])


class SerializesAHandle(Honest):
    table: ClassVar = {}

    def __init__(self, **fields):
        super().__init__(**self.table.get(fields.pop("handle", None), fields))

    def get_fields_to_serialize(self):
        self.table[1], self.handle = self.fields, np.array([1], np.int32)
        return trt.PluginFieldCollection([trt.PluginField("handle", self.handle, trt.PluginFieldType.INT32)])


class ClonesWithoutFields(Honest):
    def clone(self):
        return type(self)()

    def attach_to_context(self, context):
        return super().clone()


class SharesItsShape(Honest):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.state = {}

    def clone(self):
        clone = super().clone()
        clone.state = self.state
        return clone

    shape = property(lambda self: self.state["shape"], lambda self, shape: self.state.update(shape=shape))


class DeclaresSquareImages(Honest):
    def get_output_shapes(self, inputs, shape_inputs, builder):
        batch, channels, height, _ = inputs[0]
        return [trt.DimsExprs([batch, channels, height, height])]


class KeepsItsFirstShape(Honest):
    def on_shape_change(self, inputs, outputs):
        self.shape = getattr(self, "shape", tuple(inputs[0].dims))


class DeclaresFloat(Honest):
    def get_output_data_types(self, types):
        return [trt.DataType.FLOAT]


class AcceptsAnyFormat(Honest):
    def supports_format_combination(self, position, tensors, inputs):
        return True


class HasAWrongTactic(Honest):
    def get_valid_tactics(self):
        return [1, 2]

    def set_tactic(self, tactic):
        self.tactic = tactic

    def work(self, x, y, scratch):
        super().work(x * (1.05 if self.tactic == 2 else 1), y, scratch)


class UsesTheDefaultStream(Honest):
    def stream(self, given):
        return torch.cuda.stream(torch.cuda.default_stream())


class ClearsOnAnotherStream(Honest):
    def work(self, x, y, scratch):
        with torch.cuda.stream(torch.cuda.Stream()):
            scratch.zero_()
            torch.cuda.current_stream().synchronize()
        scratch += x.float() * self.fields["factor"]
        y.copy_(scratch + self.ramp)


class SkipsTheLastElement(Honest):
    def work(self, x, y, scratch):
        y[:-1] = (x.float() * self.fields["factor"] + self.ramp)[:-1]


class WritesPastItsOutput(Honest):
    def work(self, x, y, scratch):
        super().work(x, y, scratch)
        view(self.addresses[1], y.dtype, len(y) + 1)[-1:].zero_()


class AsksForTooLittleWorkspace(Honest):
    def get_workspace_size(self, inputs, outputs):
        return 4 * int(np.prod(inputs[0].opt))


class ScalesItsInput(Honest):
    def work(self, x, y, scratch):
        super().work(x, y, scratch)
        x.copy_(scratch)


class OverwritesItsAlias(HonestInPlace):
    def work(self, x, y, scratch):
        y.copy_(self.ramp)
        y.copy_(y.float() + x.float() * self.fields["factor"])


class AddsToItsWorkspace(Honest):
    def work(self, x, y, scratch):
        scratch += x.float() * self.fields["factor"]
        y.copy_(scratch + self.ramp)


class KeepsEveryBuffer(Honest):
    kept: ClassVar = []

    def on_shape_change(self, inputs, outputs):
        super().on_shape_change(inputs, outputs)
        self.kept.append(torch.empty(1024, device=DEVICE))


class NeverFreesDeviceMemory(Honest):
    def on_shape_change(self, inputs, outputs):
        super().on_shape_change(inputs, outputs)
        ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1 << 18))


class WritesToNowhere(Honest):
    def work(self, x, y, scratch):
        from fixtures.plugins.scatter.kernel import scatter_add

        scatter_add(5 * [1 << 20], "FLOAT", 1, 0, 1, torch.cuda.current_stream().cuda_stream)


class Raises(Honest):
    def work(self, x, y, scratch):
        raise ValueError("no kernel for this")


class Crashes(Honest):
    def work(self, x, y, scratch):
        os.kill(os.getpid(), signal.SIGSEGV)


class CrashesWhenConfigured(Honest):
    def configure_plugin(self, inputs, outputs):
        os.abort()


class Hangs(Honest):
    def work(self, x, y, scratch):
        time.sleep(1000)


def __getattr__(name):
    """``CreatorOfHonest`` makes the plugin Ramp; ``NamedCreatorOfHonest`` makes it under its class's name."""
    prefix, _, plugin = name.partition("CreatorOf")
    if prefix not in ("", "Named") or plugin not in globals():
        raise AttributeError(name)
    makes = globals()[plugin]
    if prefix:
        makes = type(plugin, (makes,), {"identity": Identity(plugin)})
    return type(name, (PythonCreator,), {"makes": makes})
