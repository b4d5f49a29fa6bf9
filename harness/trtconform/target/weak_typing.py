"""What only a weakly typed network has: layers that are pinned to fp32, and int8 scales by calibration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError, TrtconformError
from . import cuda
from .buffers import Buffer
from .compat import trt
from .recipe import Recipe
from .tensors import KINDS, Tensor

_CALIBRATORS = {
    "EntropyCalibration2": "IInt8EntropyCalibrator2",
    "EntropyCalibration": "IInt8EntropyCalibrator",
    "MinMaxCalibration": "IInt8MinMaxCalibrator",
}
"""By the last word of a cache's first line. TensorRT ignores the cache of another algorithm."""
_OWN_ALGORITHM = "MinMaxCalibration"
"""Entropy calibration needs hundreds of samples, and clips much with a few."""


def keep_in_fp32(network: Any, config: Any, in_fp32: Mapping[str, bool]) -> None:
    """The parser adds a node's layers one after the other, and gives the last the name of the node's result."""
    if not in_fp32:
        return
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    of_one_node = []
    for layer in map(network.get_layer, range(network.num_layers)):
        of_one_node.append(layer)
        results = [layer.get_output(index).name for index in range(layer.num_outputs)]
        if any(in_fp32.get(name) for name in results):
            for own in of_one_node:
                _pin(own)
        if any(name in in_fp32 for name in results):
            of_one_node = []


def _pin(layer: Any) -> None:
    outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
    floats = [index for index, tensor in enumerate(outputs) if tensor.dtype == trt.float32]
    if len(floats) == len(outputs):
        layer.precision = trt.float32
    for index in floats:
        layer.set_output_type(index, trt.float32)


def calibrate(
    builder: Any, network: Any, config: Any, gpu: cuda.Gpu, recipe: Recipe, samples: Sequence[Mapping[str, Tensor]]
) -> Any:
    """Give the build a calibrator. Afterwards that has the `cache`, and any `problem` that it had with the samples."""
    header = recipe.calibration_cache.partition("\n")[0].strip()
    algorithm = header.rpartition("-")[2] if header else _OWN_ALGORITHM
    if algorithm not in _CALIBRATORS:
        raise InputError(f"the calibration cache is of {algorithm}. Give one of {', '.join(_CALIBRATORS)}.")
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    kinds = {tensor.name: KINDS[tensor.dtype.name] for tensor in inputs}
    batches = _of_one_shape(samples)
    if batches and recipe.profiles:
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            given = batches[0][tensor.name]
            if tensor.is_shape_tensor:
                profile.set_shape_input(tensor.name, *[given.numpy().ravel().tolist()] * 3)
            else:
                profile.set_shape(tensor.name, *[given.shape] * 3)
        config.set_calibration_profile(profile)
    base = getattr(trt, _CALIBRATORS[algorithm])

    class Calibrator(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.cache = recipe.calibration_cache
            self.problem: TrtconformError | None = None
            self._left = iter(batches)
            self._buffers: list[Buffer] = []

        def get_batch_size(self) -> int:
            return 1  # the batch is an axis of the inputs

        def get_batch(self, names: Sequence[str]) -> list[int] | None:
            batch = next(self._left, None)
            if recipe.calibration_cache:
                self.problem = InputError("TensorRT does not take the calibration cache. Give this model's own.")
            if batch is None or self.problem:
                return None
            try:
                self._buffers = [Buffer.holding(batch[name].converted(kinds[name], name), gpu) for name in names]
            except TrtconformError as error:  # TensorRT would only print it
                self.problem = error
                return None
            gpu.finish_copies()
            return [buffer.address for buffer in self._buffers]

        def read_calibration_cache(self) -> bytes | None:
            return recipe.calibration_cache.encode() or None

        def write_calibration_cache(self, cache: Any) -> None:
            self.cache = bytes(cache).decode()

    config.int8_calibrator = calibrator = Calibrator()
    return calibrator


def _of_one_shape(samples: Sequence[Mapping[str, Tensor]]) -> list[Mapping[str, Tensor]]:
    """TensorRT calibrates at one shape. This takes the one at which the samples have the most values."""
    groups: dict[object, list[Mapping[str, Tensor]]] = {}
    for sample in samples:
        groups.setdefault(tuple(sorted((name, own.shape) for name, own in sample.items())), []).append(sample)

    def size(group: Sequence[Mapping[str, Tensor]]) -> int:
        return sum(tensor.data.size for sample in group for tensor in sample.values())

    return max(groups.values(), key=size, default=[])
