"""A node test as a case that TensorRT can take."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.case import Case
from trtconform.graph import editing, walk
from trtconform.graph.loading import load_graph
from trtconform.graph.retype import clamp
from trtconform.graph.signature import Signature
from trtconform.graph.types import HALF_TYPES
from trtconform.graph.widen import widen
from trtconform.model.precision import Precision
from trtconform.model.samples import Sample
from trtconform.tools.operators.node_tests import NodeTest


def is_retyped(precision: Precision) -> bool:
    """Whether a node test runs in this precision, and not in its own types."""
    return precision.dtype != np.float32


def constant_choices(inputs: Mapping[str, np.ndarray]) -> list[tuple[str, ...]]:
    """Which inputs to make constants, the fewest first: none, the later integers, all but the first, and all.

    All are made so only if the first may be a size: TensorRT would otherwise fold the operator, and run none of it.
    """
    names = list(inputs)
    whole = [name for name in names[1:] if not tensors.is_float(inputs[name].dtype)]
    sizes = bool(names) and inputs[names[0]].ndim <= 1 and inputs[names[0]].dtype.kind == "i"
    return list(dict.fromkeys(map(tuple, [[], whole, names[1:], names if sizes else []])))


def as_case(test: NodeTest, precision: Precision, constants: Collection[str] = ()) -> Case:
    """To be retyped, it is first made an fp32 graph whose inputs that precision holds exactly.

    The oracle then has the same inputs as the engine, and Floor, Less or ArgMax have one right answer.
    """
    model = load_graph(test.model())
    inputs = test.data()[0]
    if is_retyped(precision):
        widen(model, (*HALF_TYPES, ir.DataType.DOUBLE), ir.DataType.FLOAT)
        ports = Signature.of(model).inputs
        inputs = {name: _held(each, ports[name].dtype, precision) for name, each in inputs.items()}
    for name, value in walk.defined(model.graph).items():
        if name in constants:
            value.const_value = ir.tensor(inputs[name], name=name)
            model.graph.register_initializer(value)
    editing.drop_weight_inputs(model.graph)
    model.ir_version = max(model.ir_version, 4)
    return Case(
        test.name, model, [Sample("onnx", {name: each for name, each in inputs.items() if name not in constants})]
    )


def _held(values: np.ndarray, dtype: np.dtype, precision: Precision) -> np.ndarray:
    if dtype != np.float32:
        return values
    within = clamp(tensors.convert(values, dtype), precision.dtype)
    return tensors.convert(within, precision.dtype).astype(dtype)
