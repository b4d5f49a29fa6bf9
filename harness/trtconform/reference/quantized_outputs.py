"""Judging the outputs of a shallow quantized graph as one kernel's, where the engine's own kernels cannot be seen.

An output's error budget lets any value fall on the next level. Here only one in a near tie may, so a dropped Q/DQ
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
from trtconform.reference.kernels.graph import KernelGraph
from trtconform.reference.kernels.judging import judge_named

_MOST_QUANTIZERS = 6
"""After more, so many values may be on another level that this shows no more than the budget does."""


def is_shallow(model: ir.Model) -> bool:
    """Whether a graph has quantized activations, and so few that it can be judged as one kernel."""
    return 0 < len(quantizers(model)) <= _MOST_QUANTIZERS


def judge_as_one_kernel(
    model: ir.Model,
    keep_fp32: Sequence[str],
    precision: Precision,
    inputs: tensors.Tensors,
    outputs: tensors.Tensors,
    arithmetic: Arithmetic,
) -> LayersVerdict:
    """The verdict on the outputs of a graph that `is_shallow`."""
    graph = KernelGraph(retype(model, precision, keep_fp32=keep_fp32).graph, precision, arithmetic)
    ports = graph.signature.outputs
    returned = {name: tensors.to_host(outputs[name]) for name in ports if name in outputs}
    if any(array.dtype.itemsize < ports[name].dtype.itemsize for name, array in returned.items()):
        return LayersVerdict(note="the outputs were rounded once more than the graph says")
    return judge_named(graph, inputs, returned)
