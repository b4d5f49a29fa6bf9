"""Running a plugin once, in memory that shows what it touched."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from trtconform._util import tensors
from trtconform._util.plurals import plural
from trtconform.backends.tensorrt.plugins.instance import Call, Instance, PluginTensorDesc
from trtconform.backends.tensorrt.types import DTYPES
from trtconform.graph.signature import Shape
from trtconform.target import cuda
from trtconform.tools.contract import formats
from trtconform.tools.contract.job import Sizes, Trial

POISON = (0xFF, 0x3F)
"""As floats: NaN, and a number near 1 that does not swallow what is added to it."""
_GUARD = 1 << 16
_MOST_GUARD = 1 << 28


class Guarded:
    """Memory between two guard zones. The one behind has room for the same elements in a wider type."""

    def __init__(self, label: str, size: int, fill: int, device: str, content: np.ndarray | None = None) -> None:
        self.label = label
        self.size = size
        self.fill = fill
        behind = min(_MOST_GUARD, max(_GUARD, 3 * size))
        self._whole = torch.full((_GUARD + size + behind,), fill, dtype=torch.uint8, device=device)
        self.memory = self._whole[_GUARD : _GUARD + size]
        self.address = self._whole.data_ptr() + _GUARD
        self.hold(content)

    def hold(self, content: np.ndarray | None) -> None:
        self.content = None
        if content is not None:
            self.content = torch.from_numpy(content.view(np.uint8).copy()).to(self._whole.device)
        self.reset()

    def reset(self) -> None:
        if self.content is None:
            self.memory.fill_(self.fill)
        else:
            self.memory.copy_(self.content)

    def out_of_bounds_write(self) -> str | None:
        for where, zone in (("before", self._whole[:_GUARD]), ("after", self._whole[_GUARD + self.size :])):
            if count := int((zone != self.fill).sum()):
                return f"{plural(count, 'byte')} changed {where} {self.label}, which has {self.size:,}"
        return None

    def from_start(self) -> torch.Tensor:
        return self._whole[_GUARD:]


@dataclass(frozen=True)
class Setup:
    """What a plugin has declared, and been configured with."""

    inputs: Sequence[PluginTensorDesc]
    outputs: Sequence[PluginTensorDesc]
    aliased: Sequence[int]
    shapes: Mapping[Sizes, list[Shape]]
    """Of the outputs, for each trial. A size that depends on the data is at its upper bound."""
    workspace: int
    tactic: int = 0

    def in_other_formats(self) -> list["Setup"]:
        """In each format: all tensors that can have it, only the inputs, and only the outputs."""

        def change(descs: Sequence[PluginTensorDesc], name: str) -> list[PluginTensorDesc]:
            return [
                replace(desc, format=name) if formats.can_have(name, desc.type, desc.fixed) else desc for desc in descs
            ]

        found = [self]
        for name in formats.LAYOUTS:
            inputs = change(self.inputs, name)
            outputs = change(self.outputs, name)
            for other in (
                replace(self, inputs=inputs, outputs=outputs),
                replace(self, inputs=inputs),
                replace(self, outputs=outputs),
            ):
                pairs = zip(other.aliased, other.outputs, strict=True)
                if other not in found and all(at < 0 or other.inputs[at] == output for at, output in pairs):
                    found.append(other)
        return found[1:]


class GuardedBuffers:
    """The memory for one run. Outputs, workspace and guard zones are filled with the byte `fill`."""

    def __init__(self, setup: Setup, trial: Trial, fill: int, device: str) -> None:
        self.setup = setup
        self.device = device
        packed = self._take(trial)
        self.inputs = [Guarded(f"input {at}", data.nbytes, fill, device, data) for at, data in enumerate(packed)]
        declared = setup.shapes[trial.sizes]
        counts = [formats.places(shape, desc.format)[0] for shape, desc in zip(declared, setup.outputs, strict=True)]
        self.outputs = [
            self.inputs[alias]
            if alias >= 0
            else Guarded(f"output {at}", count * DTYPES[desc.type].itemsize, fill, device)
            for at, (desc, alias, count) in enumerate(zip(setup.outputs, setup.aliased, counts, strict=True))
        ]
        self.workspace = Guarded("the workspace", setup.workspace, fill, device)
        self.call = Call(
            list(zip(setup.inputs, trial.shapes, (buffer.address for buffer in self.inputs), strict=True)),
            list(zip(setup.outputs, declared, (buffer.address for buffer in self.outputs), strict=True)),
            self.workspace.address,
        )
        self._stream = torch.cuda.Stream() if device == "cuda" else None
        self._seen = [buffer.from_start() for buffer in self.outputs]
        self.seconds = 0.0
        """How long the host spent in ``enqueue``."""

    def _take(self, trial: Trial) -> list[np.ndarray]:
        """Returns its inputs in their formats."""
        self.trial = trial
        self.shapes: list[Shape] = [output.shape for output in trial.expectation.outputs.values()]
        self._places = [
            formats.places(shape, desc.format) for shape, desc in zip(self.shapes, self.setup.outputs, strict=True)
        ]
        return [formats.pack(array, desc.format) for array, desc in zip(trial.inputs, self.setup.inputs, strict=True)]

    def refill(self, trial: Trial) -> "GuardedBuffers":
        """Start anew at the same addresses, with a trial of the same shapes."""
        for buffer, data in zip(self.inputs, self._take(trial), strict=True):
            buffer.hold(data)
        for buffer in self._all():
            buffer.reset()
        self.synchronize()
        return self

    @property
    def stream(self) -> cuda.Stream:
        assert self._stream is not None
        return cuda.Stream(_gpu(), self._stream.cuda_stream)

    def enqueue(self, plugin: Instance) -> None:
        plugin.enqueue(self.call, self._stream.cuda_stream if self._stream else 0)

    def run_again(self, plugin: Instance) -> "GuardedBuffers":
        """As TensorRT does while the shapes stay the same: without ``on_shape_change``."""
        self.synchronize()
        self.enqueue(plugin)
        self.synchronize()
        return self

    def synchronize(self) -> None:
        if self._stream:
            torch.cuda.synchronize()

    def run(self, plugin: Instance, meanwhile: Callable[[], object] = lambda: None) -> "GuardedBuffers":
        """The whole device is idle before and after, so the plugin's choice of stream makes no difference."""
        self.synchronize()
        plugin.set_tactic(self.setup.tactic)
        plugin.on_shape_change(self.call)
        meanwhile()
        start = time.perf_counter()
        self.enqueue(plugin)
        self.seconds = time.perf_counter() - start
        self.synchronize()
        return self

    def run_late(self, plugin: Instance, delay: float, *, hold_default: bool) -> "GuardedBuffers":
        """The stream is held up, and only then gets the inputs. Work on another stream comes too early.

        With `hold_default`, work on the default stream comes too late instead.
        """
        plugin.set_tactic(self.setup.tactic)
        plugin.on_shape_change(self.call)
        for buffer, array in zip(self.inputs, self.trial.inputs, strict=True):
            _spoil(buffer, array)
        self._seen = [torch.empty_like(buffer.memory) for buffer in self.outputs]
        self.synchronize()
        self.stream.hold_up(delay)
        with torch.cuda.stream(self._stream):
            for buffer in self._all():
                buffer.reset()
        if hold_default:
            cuda.Stream(_gpu(), torch.cuda.default_stream().cuda_stream).hold_up(2 * delay)
        self.enqueue(plugin)
        with torch.cuda.stream(self._stream):
            for copy, buffer in zip(self._seen, self.outputs, strict=True):
                copy.copy_(buffer.memory)
        self.synchronize()
        return self

    def _all(self) -> list[Guarded]:
        return list(dict.fromkeys([*self.inputs, *self.outputs, self.workspace]))

    def read(self, index: int, dtype: np.dtype | None = None) -> np.ndarray:
        """An output, taken to be of its declared type or of `dtype`."""
        dtype = dtype or DTYPES[self.setup.outputs[index].type]
        count, places = self._places[index]
        raw = self._seen[index][: count * dtype.itemsize].cpu().numpy()
        raw = np.pad(raw, (0, count * dtype.itemsize - raw.size))
        return raw.view(dtype)[places].reshape(self.shapes[index])

    def untouched(self, index: int) -> np.ndarray:
        """Which elements of an output still hold the fill."""
        bits = tensors.bits(self.read(index))
        filled = np.full(bits.itemsize, self.outputs[index].fill, np.uint8).view(bits.dtype)[0]
        return np.asarray((bits == filled) & (self.setup.aliased[index] < 0))

    def out_of_bounds_write(self) -> str | None:
        return next(filter(None, (buffer.out_of_bounds_write() for buffer in self._all())), None)

    def changed_input(self) -> str | None:
        for at, buffer in enumerate(self.inputs):
            if at not in self.setup.aliased and (count := int((buffer.memory != buffer.content).sum())):
                return f"{count:,} of the {buffer.size:,} bytes of input {at} changed"
        return None


def _spoil(buffer: Guarded, array: np.ndarray) -> None:
    """Other values than the input's. An integer may be an index, so it becomes 0 or, if all are 0, 1."""
    if tensors.is_float(array.dtype):
        buffer.memory.fill_(POISON[0])
    else:
        buffer.memory.zero_()
        if not array.any():
            buffer.memory[:: array.itemsize].fill_(1)


@functools.cache
def _gpu() -> cuda.Gpu:
    return cuda.Gpu(torch.cuda.current_device())
