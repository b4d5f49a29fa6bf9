"""One node: in torch if its inputs are, or else by a plugin's reference, NumPy, ONNX Runtime or onnx.reference."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtconform._util import tensors
from trtconform.errors import BuildError
from trtconform.graph import walk
from trtconform.graph.types import FLOAT, numpy_type
from trtconform.graph.widen import ROUNDING_ATTRIBUTE
from trtconform.plugins import catalog, reference
from trtconform.plugins.plugin import field_values
from trtconform.reference.oracle.attention import attention
from trtconform.reference.oracle.devices import HOST
from trtconform.reference.oracle.overrides import FLOAT32_INSIDE, OVERRIDES, override, wrong_in_runtime
from trtconform.reference.oracle.runners import RUNNERS, Form

_BLAS_FROM = 1 << 16
"""Values. A product that reads so many is faster in NumPy than in ONNX Runtime."""
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
"""ONNX Runtime can neither take nor return their narrowest types."""
_BFLOAT16 = numpy_type(ir.DataType.BFLOAT16)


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
        self.exact = node.op_type not in FLOAT32_INSIDE
        self._operator = "" if node.domain or self.plugin else node.op_type
        self._opsets = opsets
        self._opset = opsets.get("") or opsets.get("ai.onnx", 0)
        self._wide = wide
        self._count = len(node.outputs)
        self._named = [index for index, value in enumerate(node.outputs) if value.name]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The results of the named outputs. They may share memory with `inputs`, so write to neither.

        `inputs` has None where an optional one is left out. If some are torch tensors, the node is computed on their
        device if it is mapped to torch. Otherwise the results are NumPy arrays.
        """
        if self._operator in ("Shape", "Size") or (self._operator == "Identity" and inputs[0] is not None):
            return [self._without_values(inputs[0])]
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

    @functools.cached_property
    def _attributes(self) -> dict[str, Any]:
        return walk.attributes(self.node)

    @functools.cached_property
    def form(self) -> Form:
        """The node without its names."""
        return Form.of(self.node, self._opsets, wide=self._wide)

    def _without_values(self, x: Any) -> Any:
        if self._operator == "Identity":
            return x
        if self._operator == "Size":
            return np.array(math.prod(x.shape), np.int64)
        return np.array(x.shape[self._attributes.get("start") : self._attributes.get("end")], np.int64)

    def _in_torch(self, inputs: Sequence[Any]) -> list[Any] | None:
        import torch

        from trtconform.reference.oracle import torch_ops

        attributes = self._attributes | {"num_outputs": self._count} if self._operator == "Split" else self._attributes
        try:
            results = torch_ops.run(self._operator, self._opset, inputs, attributes)
            named = [results[index] for index in self._named]
        except torch.OutOfMemoryError:
            raise
        except torch_ops.NOT_MAPPED:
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
        operator = self._operator
        self.source = "override"
        if self._wide and (function := override(operator, self._opset, inputs)):
            return function(*inputs, **self._attributes)
        if operator in _QUANTIZERS or wrong_in_runtime(self.node):
            return _in_float32(OVERRIDES[operator](*inputs, **self._attributes))
        if operator == "Constant" and "value" in self.node.attributes:
            return [self.node.attributes["value"].value.numpy()]
        if operator == "Cast" and _BFLOAT16 in (inputs[0].dtype, numpy_type(self._attributes["to"])):
            return [tensors.convert(inputs[0], numpy_type(self._attributes["to"]))]
        if operator == "Transpose" and inputs[0].size >= _BLAS_FROM:
            return [inputs[0].transpose(self._attributes.get("perm"))]
        if operator == "MatMul" and inputs[0].dtype.kind == "f" and inputs[0].size + inputs[1].size >= _BLAS_FROM:
            return [np.matmul(*inputs)]
        if operator == "Attention" and max(self._named) < 3:
            if _scores(*inputs[:5]) > HOST.block:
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


def _scores(query: Any, key: Any, _value: Any, _mask: Any = None, past_key: Any = None) -> int:
    """About how many an Attention has. Heads that are packed into the last axis are taken to be 64 wide."""
    keys = key.shape[-2] + (0 if past_key is None else past_key.shape[-2])
    return keys * query.size // (64 if query.ndim == 3 else max(1, query.shape[-1]))
