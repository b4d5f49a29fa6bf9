"""TensorRT's network API, with a precision that can be set for a stretch of layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.backends.tensorrt.types import DTYPES, type_name
from trtconform.errors import BuildError
from trtconform.graph.signature import Signature
from trtconform.model.precision import Precision
from trtconform.plugins.network import Network
from trtconform.target import compat
from trtconform.target.compat import trt
from trtconform.target.log import LOG


class Definition:
    """Has the ``add_*`` methods of ``trt.INetworkDefinition``.

    A strongly typed layer computes in the type of its inputs, so each method first casts its floating-point tensors to
    the current precision.
    """

    trt = trt

    def __init__(self, native: Any, precision: Precision) -> None:
        self.native = native
        self._precision = precision
        self._weights: list[np.ndarray] = []  # TensorRT reads them only when it builds

    @contextlib.contextmanager
    def precision(self, name: str) -> Iterator[None]:
        outer = self._precision
        self._precision = Precision.parse(name)
        try:
            yield
        finally:
            self._precision = outer

    def weights(self, values: Any) -> Any:
        """``trt.Weights``, in the current precision if they are floats."""
        array = np.asarray(values)
        dtype = self._precision.dtype if tensors.is_float(array.dtype) else tensors.dtype_of(array)
        self._weights.append(array := np.array(tensors.convert(array, dtype), order="C"))
        return trt.Weights(getattr(trt.DataType, type_name(dtype)), array.ctypes.data, array.size)

    def constant(self, values: Any) -> Any:
        return self.add_constant(np.shape(values), self.weights(values)).get_output(0)

    def cast(self, tensor: Any, dtype: np.dtype) -> Any:
        wanted = getattr(trt.DataType, type_name(dtype))
        return tensor if tensor.dtype == wanted else self.native.add_cast(tensor, wanted).get_output(0)

    def _in_precision(self, argument: Any) -> Any:
        if isinstance(argument, list) and argument and isinstance(argument[0], trt.ITensor):
            return [self._in_precision(each) for each in argument]
        follows = isinstance(argument, trt.ITensor) and argument.dtype.name in ("FLOAT", "HALF", "BF16")
        return self.cast(argument, self._precision.dtype) if follows else argument

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.native, name)
        if not name.startswith("add_") or name == "add_cast":
            return method

        def add(*arguments: Any, **named: Any) -> Any:
            named = {key: self._in_precision(value) for key, value in named.items()}
            if (layer := method(*map(self._in_precision, arguments), **named)) is None:
                raise BuildError(LOG.explain(f"{compat.NAME} refused {name}."))
            return layer

        return add


def define(network: Network, model: ir.Model, native: Any, precision: Precision) -> Definition:
    """Add the layers. `model` is the network's one node, retyped. Keep the result until the plan is built."""
    signature = Signature.of(model)
    definition = Definition(native, precision)
    inputs = [
        native.add_input(
            name,
            getattr(trt.DataType, type_name(port.dtype)),
            [-1 if size is None else size for size in port.shape or ()],
        )
        for name, port in signature.inputs.items()
    ]
    made = network.define(definition, *inputs)
    made = made if isinstance(made, tuple | list) else [made]
    if len(made) != len(signature.outputs) or not all(isinstance(each, trt.ITensor) for each in made):
        raise BuildError(
            f"network {network.name!r} must return a tensor for each of {list(signature.outputs)}, and returned "
            f"{[type(each).__name__ for each in made]}. Take a layer's tensor with get_output(0)."
        )
    for tensor, (name, port) in zip(made, signature.outputs.items(), strict=True):
        if tensors.is_float(DTYPES[tensor.dtype.name]) and tensors.is_float(port.dtype):
            tensor = definition.cast(tensor, port.dtype)
        output = native.add_identity(tensor).get_output(0)
        output.name = name
        native.mark_output(output)
    return definition
