"""Judging the outputs of a shallow quantized graph as one kernel's, where the engine's own kernels cannot be seen.

An output's error budget lets any value tip into the next step. Here only one at a step's edge may, so a dropped Q/DQ
pair or a wrong scale shows.
"""

from collections.abc import Sequence

import onnx_ir as ir

from trtconform._util import tensors
from trtconform.graph.quantized import quantizers
from trtconform.graph.retype import retype
from trtconform.model.arithmetic import Arithmetic
from trtconform.model.kernel_verdict import LayersVerdict
from trtconform.model.precision import Precision
from trtconform.reference.kernels.graph import StepGraph
from trtconform.reference.kernels.judging import judge_named

_MOST_QUANTIZERS = 6
"""After more, so many values may have tipped that this shows no more than the budget does."""


def wrong_as_one_step(
    model: ir.Model,
    keep_fp32: Sequence[str],
    precision: Precision,
    inputs: tensors.Tensors,
    outputs: tensors.Tensors,
    arithmetic: Arithmetic,
) -> LayersVerdict | None:
    """The verdict, if it finds a fault. None for a graph that is not quantized, or deep."""
    if not 0 < len(quantizers(model)) <= _MOST_QUANTIZERS:
        return None
    graph = StepGraph(retype(model, precision, keep_fp32=keep_fp32).graph, precision, arithmetic)
    ports = graph.signature.outputs
    returned = {name: tensors.to_host(outputs[name]) for name in ports if name in outputs}
    if any(array.dtype.itemsize < ports[name].dtype.itemsize for name, array in returned.items()):
        return None  # they were rounded once more than the graph says
    verdict = judge_named(graph, inputs, returned)
    return verdict if verdict.first_wrong else None
