"""The operators that make values from shapes, from attributes or at random."""

import math

import numpy as np
import onnx_ir as ir

from trtconform.ops.axes import operand
from trtconform.ops.families.arithmetic import pointwise
from trtconform.ops.noise import of_selection
from trtconform.ops.operands import Operands
from trtconform.ops.registry import register


def _shape(operands: Operands) -> list[np.ndarray]:
    return [np.array(operands.shape[operands.attribute("start") : operands.attribute("end")], np.int64)]


def _size(operands: Operands) -> list[np.ndarray]:
    return [np.array(math.prod(operands.shape), np.int64)]


def _constant(operands: Operands) -> list[np.ndarray] | None:
    tensor = operands.attribute("value")
    return None if tensor is None else [tensor.numpy()]


def _one_hot(indices: np.ndarray, depth: np.ndarray, values: np.ndarray, *, axis: int = -1) -> list[np.ndarray]:
    classes, wanted = np.arange(int(depth.item())), indices.astype(np.int64)[..., None]
    hot = (wanted == classes) | (wanted == classes - len(classes))
    return [np.moveaxis(np.where(hot, values[1], values[0]), -1, axis)]


def _may_train(dropout: ir.Node) -> bool:
    """A Dropout draws only in training, which its third input switches on."""
    training = operand(dropout, 2)
    if training is None:
        return False
    fixed = ir.convenience.get_const_tensor(training)
    return fixed is None or bool(fixed.numpy().any())


register("Shape", measures=True, ignores_values=True, shortcut=_shape, takes_any_array=True)
register("Size", measures=True, ignores_values=True, shortcut=_size, takes_any_array=True)
register("Constant", ignores_values=True, exact=True, shortcut=_constant)
register("ConstantOfShape", ignores_values=True, exact=True, grows=True, makes_data=True, indices=(0,))
register("EyeLike", ignores_values=True)
register("Range", plain_arithmetic=True, counts=True, grows=True, indices=(0, 1, 2))
register("OneHot", grows=True, indices=(1,), kernel=_one_hot)
register("BlackmanWindow HammingWindow HannWindow MelWeightMatrix", type_attribute="output_datatype")
register("RandomNormal RandomUniform", is_random=lambda node: True, type_attribute="dtype")
register("RandomNormalLike RandomUniformLike Bernoulli Multinomial", is_random=lambda node: True)
pointwise("Dropout", is_random=_may_train, noise=of_selection)
