"""One node in float64: by a plugin's reference, an override, ONNX Runtime or onnx.reference, or else in float32."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from trtconform.errors import BuildError
from trtconform.graph import walk
from trtconform.graph.runtime import newest_opset, open_session
from trtconform.graph.types import onnx_type
from trtconform.plugins import catalog, reference
from trtconform.plugins.plugin import field_values
from trtconform.reference.oracle.overrides import FLOAT32_INSIDE, OVERRIDES, REFERENCE_ONLY

_INNER_TYPE_ATTRIBUTES = ("stash_type", "softmax_precision")


class Kernel:
    """Computes one node. Its ONNX Runtime session has `threads` threads for as long as the kernel lives."""

    def __init__(self, node: ir.Node, opsets: Mapping[str, int], threads: int = 1) -> None:
        self.node = node
        self.threads = threads
        self.opsets = {"" if domain == "ai.onnx" else domain: version for domain, version in opsets.items()}
        self.source = "override" if node.op_type in OVERRIDES and not node.domain else ""
        """What computes the node; decided by the first run."""
        self.plugin = catalog.with_reference(node) if catalog.needs_reference(node) else None
        self.exact = node.op_type not in FLOAT32_INSIDE
        self._runner: Any = None

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """`inputs` has None where an optional one is left out. The results are those of the named outputs."""
        results = list(self._compute(inputs))
        for index, result in enumerate(results):
            if isinstance(result, np.ndarray | np.generic):
                results[index] = np.asarray(result, np.float64 if result.dtype == np.float32 else None)
                self.exact &= result.dtype != np.float32
        return results

    def _compute(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.plugin:
            return reference.compute(self.plugin, inputs, field_values(self.node), count=len(self.node.outputs))
        if self.source == "override":
            try:
                results = OVERRIDES[self.node.op_type](*inputs, **walk.attributes(self.node))
            except ValueError as error:
                raise self._refusal([str(error)]) from None
            return [np.asarray(result) for value, result in zip(self.node.outputs, results, strict=False) if value.name]
        feeds = {walk.name_of(value): array for value, array in zip(self.node.inputs, inputs, strict=True) if value}
        if self._runner is not None:
            return self._runner.run(None, feeds)
        failures = []
        for source, open_runner in (
            ("onnxruntime", self._in_runtime),
            ("onnx.reference", self._in_reference),
            ("onnxruntime in float32", self._in_float32),
        ):
            try:
                runner = open_runner(feeds)
                results = runner.run(None, feeds)
            except Exception as error:  # either library may raise anything for a node that it cannot do
                failures.append(f"{source}: {str(error).strip()[:300]}")
                continue
            self.source = source
            self._runner = runner
            return results
        raise self._refusal(failures[:2])

    def _refusal(self, failures: list[str]) -> BuildError:
        return BuildError(
            f"the oracle cannot compute {walk.describe(self.node)}. Check its inputs, or "
            "give the case a reference of its own.\n  " + "\n  ".join(failures)
        )

    def _model(self, feeds: dict[str, Any], opsets: dict[str, int]) -> onnx.ModelProto:
        inputs = [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()]
        node = ir.serde.serialize_node(self.node)
        for attribute in node.attribute:
            if attribute.name in _INNER_TYPE_ATTRIBUTES:
                attribute.i = TensorProto.DOUBLE
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        return helper.make_model(helper.make_graph([node], "node", inputs, outputs), opset_imports=imports)

    def _in_runtime(self, feeds: dict[str, Any]) -> Any:
        opset = self.opsets.get("", newest_opset())
        if self.node.op_type in REFERENCE_ONLY:
            raise NotImplementedError("not exact in float64")
        if opset > newest_opset() and onnx.defs.get_schema(self.node.op_type, opset).since_version > newest_opset():
            raise NotImplementedError(f"opset {opset} is too new")
        return open_session(self._model(feeds, self.opsets | {"": min(opset, newest_opset())}), threads=self.threads)

    def _in_float32(self, feeds: dict[str, Any]) -> Any:
        """The last resort. Its results are float32, by which the oracle knows to say so."""
        session = self._in_runtime(_narrowed(feeds))
        return SimpleNamespace(run=lambda names, feed: session.run(names, _narrowed(feed)))

    def _in_reference(self, feeds: dict[str, Any]) -> Any:
        evaluator = ReferenceEvaluator(self._model(feeds, self.opsets))
        for operator in evaluator.rt_nodes_:  # arithmetic on an attribute held as a NumPy float32 is done in float32
            vars(operator).update(
                {name: float(value) for name, value in vars(operator).items() if isinstance(value, np.float32)}
            )
        return evaluator


def _narrowed(feeds: dict[str, Any]) -> dict[str, Any]:
    wide = [name for name, value in feeds.items() if getattr(value, "dtype", None) == np.float64]
    return feeds | {name: feeds[name].astype(np.float32) for name in wide}


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        element = onnx_type(value[0].dtype) if value else TensorProto.DOUBLE
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    return helper.make_tensor_type_proto(onnx_type(value.dtype), value.ndim * [None])
