"""Finding whether a model can run some inputs, at little cost."""

import re

import onnx_ir as ir

from trtconform._util import tensors
from trtconform.reference.oracle.dry_run import DryRun, MetaTensor, NeedsValues
from trtconform.reference.oracle.evaluate import Oracle
from trtconform.reference.oracle.kernels import NodeRefused


class ShapeTrial:
    """Tries inputs in a dry run, which computes only sizes and indices, or else in the oracle."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._oracle: Oracle | None = None

    def run(self, inputs: tensors.Tensors) -> tensors.Tensors:
        """The outputs, as meta tensors unless their shapes depend on values."""
        run = DryRun(self._model)
        try:
            shapes = run.shapes(run.signature.conform(inputs))
        except NeedsValues:
            self._oracle = self._oracle or Oracle(self._model)
            return self._oracle.evaluate(inputs).values
        return {name: MetaTensor(shapes[name], port.dtype) for name, port in run.signature.outputs.items()}


def describe_shapes(inputs: tensors.Tensors) -> str:
    """As in ``x [2, 3], mask [2]``."""
    return ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())


def refusal_in(error: Exception) -> str:
    """The node at which ONNX Runtime or the oracle failed, and the reason, without the library's own preamble."""
    where = ""
    said = str(error)
    if isinstance(error, NodeRefused):
        where = f"{error.node}: "
        said = error.reason
    elif node := re.search(r"while running (\w+) node\. Name:'(.*?)'", said):
        where = f"node {node[2]!r} ({node[1]}): "
    reason = said.rpartition("Status Message: ")[2].partition("\n")[0]
    reason = re.sub(r"^/\S+:\d+ .*?\) (?=\w)(.*was false\. )?", "", reason)
    return f"{where}{reason:.300}"
