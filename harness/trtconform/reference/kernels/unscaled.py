"""TensorRT may write a product as plain sums, and leave its bias or its quantization scales to the next kernel."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform.ops.estimates import rounding_of, underflow_of
from trtconform.ops.families.products import dequantizer_of
from trtconform.reference.kernels.observed import Entry, ObservedTensors

_MOST_LOST = 0.005
"""The share of a product of two scales that may be lost, where that is a subnormal number."""


class Scaling(NamedTuple):
    """What turns such a sum into the graph's tensor."""

    factor: np.ndarray
    offset: Any

    def applied(self, sums: np.ndarray) -> np.ndarray:
        return (sums.astype(np.float64) * self.factor + self.offset).astype(np.float32)

    def undone(self, values: Any) -> Any:
        return (values - self.offset) / self.factor

    def amended(self, entry: Entry, dtype: ir.DataType | None) -> Entry:
        """The entry of a tensor that was made so. The next kernel has yet to round the factor, and then the product."""
        scaled = np.nan_to_num(np.abs(entry.array - self.offset), posinf=0)
        lost = np.minimum(underflow_of(dtype) / np.abs(self.factor), _MOST_LOST)
        noise = np.maximum(
            0 if entry.noise is None else np.asarray(entry.noise.astype(np.float64)),
            scaled * (2 * rounding_of(dtype) + lost),
        )
        step = entry.step
        if step.status == "wrong" and np.isinf(entry.array).any() and (self.factor != 1).any():
            cause = "The kernel stores its sums without their scales, and they overflow"
            step = dataclasses.replace(step, problem=f"{step.problem}. {cause}")
        return dataclasses.replace(entry, noise=noise.astype(np.float32), step=step)


def scaling_of(observed: ObservedTensors, value: ir.Value, shape: tuple[int, ...]) -> Scaling | None:
    """None unless `value`, of this shape, is a product with a bias or with scales that can be applied afterwards."""
    node = value.producer()
    if node is None or not ops.of(node).linear_layer or len(shape) < 2:
        return None
    attributes = observed.graph.operators[node].attributes
    by_channel = (-1, *[1] * (len(shape) - 2)) if node.op_type == "Conv" else (-1,)
    factor = _scales(observed, node, shape[-len(by_channel)])
    if factor is not None:
        factor = factor.reshape(by_channel) * attributes.get("alpha", 1.0)
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return None if factor is None else Scaling(factor, 0.0)
    bias = np.asarray(observed.estimate(node.inputs[2]).values) * attributes.get("beta", 1.0)
    return Scaling(
        np.ones(1) if factor is None else factor, bias.reshape(by_channel) if node.op_type == "Conv" else bias
    )


def _scales(observed: ObservedTensors, product: ir.Node, channels: int) -> np.ndarray | None:
    """The scale of the first operand times those of the second, if it has one for all or for each channel."""
    factor = np.ones(1)
    for operand, most in zip(product.inputs, (1, channels), strict=False):
        source = dequantizer_of(operand)
        if source is None or source.inputs[1] is None:
            return None
        scale = np.asarray(observed.estimate(source.inputs[1]).values)
        if scale.size not in (1, most) or not scale.all():
            return None
        factor = factor * scale.ravel()
    return factor
