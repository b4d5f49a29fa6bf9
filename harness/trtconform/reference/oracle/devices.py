"""Where the oracle and the rounded run keep their tensors: in NumPy on the host, or in torch on the GPU."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import onnx_ir as ir

from trtconform._util import tensors
from trtconform.backends import machine
from trtconform.errors import InputError, SetupError
from trtconform.reference.oracle import cost

CHOICE = "TRTCONFORM_REFERENCE"

T = TypeVar("T")


class Device:
    """The host, where ONNX Runtime and NumPy compute."""

    name = "ONNX Runtime"
    block = 1 << 21
    """The most attention scores that exist at once."""
    out_of_memory: tuple[type[Exception], ...] = ()
    """The errors after which the host takes over."""

    def put(self, array: Any) -> Any:
        """`array` on this device, if it is a float tensor that is large enough to be worth it."""
        return array

    def weight(self, tensor: ir.TensorProtocol) -> Any:
        """A weight's values, as `put` would place them."""
        return tensor.numpy()

    def decode(self, array: Any) -> Any:
        """What DequantizeLinear is to read in place of these quantized values."""
        return array

    def computing(self) -> contextlib.AbstractContextManager[object]:
        """The settings under which the calling thread computes exactly here."""
        return contextlib.nullcontext()

    def release(self) -> None:
        """Give back the memory that holds no tensor."""


HOST = Device()


def uses_gpu() -> bool:
    """Whether heavy work goes to a GPU. torch is not imported to find out."""
    return _choice() != "cpu" and bool(machine.gpus()) and machine.installed("torch")


def choose(model: ir.Model, inputs: tensors.Tensors) -> Device:
    """The GPU, if torch can use it and it is the faster. TRTCONFORM_REFERENCE may say ``cpu`` or ``gpu``."""
    forced = _choice() == "gpu"
    is_wanted = uses_gpu() and (forced or _is_worth_it(model, [inputs]))
    device = _gpu() if is_wanted else HOST
    if forced and device is HOST:
        raise SetupError(
            f"{CHOICE} is gpu, and there is no GPU that torch can use. Unset it, or run trtconform doctor."
        )
    return device


def start() -> None:
    """Get the GPU ready, if heavy work goes to it."""
    if uses_gpu():
        _gpu()


def start_for(model: ir.Model, samples: Iterable[tensors.Tensors]) -> None:
    """Several samples may together be worth starting the GPU, though none is by itself."""
    if uses_gpu() and _is_worth_it(model, samples):
        _gpu()


def _is_worth_it(model: ir.Model, samples: Iterable[tensors.Tensors]) -> bool:
    saved = sum(max(0.0, cost.seconds_saved(model, inputs, machine.gpu_float64_rate())) for inputs in samples)
    return saved > (0.0 if "torch" in sys.modules else cost.GPU_START)


def compute(device: Device, work: Callable[[Device], T]) -> T:
    """`work` on the device or, if its memory runs out, on the host."""
    try:
        with device.computing():
            return work(device)
    except device.out_of_memory:
        pass
    finally:
        device.release()
    return work(HOST)


def _choice() -> str:
    choice = os.environ.get(CHOICE, "").strip().lower() or "auto"
    if choice not in ("auto", "cpu", "gpu"):
        raise InputError(f"{CHOICE} is {choice!r}. Use auto, cpu or gpu.")
    return choice


def _gpu() -> Device:
    """The host, unless torch is 2.9 or later and gets to compute on the GPU, which may be full or too new for it."""
    import torch

    if not torch.cuda.is_available() or not hasattr(torch.backends.cuda.matmul, "fp32_precision"):
        return HOST
    try:
        return in_torch(str(torch.ones(1, device="cuda").device))
    except RuntimeError:
        return HOST


@functools.cache
def in_torch(name: str) -> Device:
    """The device that torch knows by this name."""
    from trtconform.reference.oracle.torch_device import TorchDevice

    return TorchDevice(name)
