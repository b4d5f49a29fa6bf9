"""One node: in torch if its inputs are, or else by a plugin's reference, NumPy, ONNX Runtime or onnx.reference."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform import ops
from trtconform._util import tensors
from trtconform.errors import BuildError
from trtconform.graph import walk
from trtconform.graph.runners import RUNNERS, Form
from trtconform.graph.types import FLOAT, numpy_type
from trtconform.graph.widen import ROUNDING_ATTRIBUTE
from trtconform.ops.families.attention import attention, count_scores
from trtconform.ops.operands import Operands
from trtconform.ops.registry import UNKNOWN_OPERATOR
from trtconform.plugins import catalog, reference
from trtconform.plugins.plugin import field_values
from trtconform.reference.oracle.devices import HOST


class NodeRefused(BuildError):
    """Nothing can compute a node from its inputs."""

    node = ""
    reason = ""


class Kernel:
    """Computes one node: exactly in float64 if `wide`, and else in float32 as the cpu backend does."""

    def __init__(self, node: ir.Node, opsets: Mapping[str, int], *, wide: bool = True) -> None:
        self.node = node
        self.source = ""
        """What computed the node last."""
        self.plugin = catalog.with_reference(node) if catalog.needs_reference(node) else None
        self.info = UNKNOWN_OPERATOR if self.plugin else ops.of(node)
        self.exact = not self.info.float32_inside
        self._operator = "" if node.domain or self.plugin else node.op_type
        self._opsets = opsets
        self.opset = opsets.get("") or opsets.get("ai.onnx", 0)
        self._wide = wide
        self._count = len(node.outputs)
        self._named = [index for index, value in enumerate(node.outputs) if value.name]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The results of the named outputs. They may share memory with `inputs`, so write to neither.

        `inputs` has None where an optional one is left out. If some are torch tensors, the node is computed on their
        device if it is mapped to torch. Otherwise the results are NumPy arrays.
        """
        if self.info.takes_any_array and self.info.shortcut:
            return self.info.shortcut(self.operands(inputs)) or ()
        if any(map(tensors.is_torch, inputs)):
            if (results := self._in_torch(inputs)) is not None:
                return results
            inputs = [tensors.to_host(value) if tensors.is_torch(value) else value for value in inputs]
        results = list(self._on_host(inputs))
        for index, result in enumerate(results):
            if isinstance(result, np.ndarray | np.generic):
                widened = self._wide and result.dtype == np.float32
                results[index] = np.asarray(result, np.float64 if widened else None)
                self.exact &= not widened
        return results

    def operands(self, inputs: Sequence[Any], result: Any = None) -> Operands:
        """The node with these inputs, for the operator's rules."""
        return Operands(self.node, self.opset, inputs, result)

    @functools.cached_property
    def _attributes(self) -> dict[str, Any]:
        return walk.attributes(self.node)

    @functools.cached_property
    def form(self) -> Form:
        """The node without its names."""
        return Form.of(self.node, self._opsets, wide=self._wide)

    def _in_torch(self, inputs: Sequence[Any]) -> list[Any] | None:
        import torch

        from trtconform.ops.in_torch import kernels

        attributes = self._attributes | {"num_outputs": self._count} if self._operator == "Split" else self._attributes
        try:
            results = kernels.run(self._operator, self.opset, inputs, attributes)
            named = [results[index] for index in self._named]
        except torch.OutOfMemoryError:
            raise
        except kernels.NOT_MAPPED:
            return None
        self.source = "torch"
        return named

    def _on_host(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.plugin:
            return self._by_reference_function(inputs)
        try:
            results = self._in_numpy(inputs)
        except ValueError as error:
            raise self._refusal([str(error)]) from None
        if results is not None:
            return [np.asarray(results[index]) for index in self._named]
        failures = []
        for source, run in RUNNERS.items():
            try:
                results = run(self.form, inputs)
            except MemoryError:
                raise
            except Exception as error:  # either library may raise anything for a node that it cannot do
                failures.append(f"{source}: {str(error).strip()}")
                continue
            self.source = source
            return results
        raise self._refusal(failures[:2])

    def _in_numpy(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        info = self.info
        self.source = "NumPy"
        if info.kernel and self.opset in info.kernel_opsets:
            if self._wide:
                return info.kernel(*inputs, **self._attributes)
            if info.scales or info.wrong_in_runtime(self.node):  # ONNX Runtime cannot take the narrowest types
                return _in_float32(info.kernel(*inputs, **self._attributes) or ())
        if info.shortcut:
            return info.shortcut(self.operands(inputs))
        if self._operator == "Attention" and max(self._named) < 3:
            if count_scores(*inputs[:5]) > HOST.block:
                self.source = "blocks"
            return attention(*inputs, block=HOST.block, **self._attributes)
        return None

    def _by_reference_function(self, inputs: Sequence[Any]) -> Sequence[Any]:
        assert self.plugin is not None
        fields = field_values(self.node)
        if self._wide:
            return reference.compute(self.plugin, inputs, fields, count=self._count)
        rounding = numpy_type(fields.pop(ROUNDING_ATTRIBUTE, FLOAT))
        return _in_float32(reference.compute(self.plugin, inputs, fields, rounding, count=self._count))

    def _refusal(self, failures: list[str]) -> BuildError:
        error = NodeRefused(
            f"the oracle cannot compute {walk.describe(self.node)}. Check its inputs, or "
            "give the case a reference of its own.\n  " + "\n  ".join(failure[:320] for failure in failures)
        )
        error.node = walk.describe(self.node)
        error.reason = failures[0]
        return error


def _in_float32(results: Sequence[Any]) -> list[Any]:
    return [
        tensors.convert(result, np.dtype(np.float32)) if result.dtype == np.float64 else result for result in results
    ]
