"""One transformer layer, in the many ways in which exporters write it."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import helper

from trtconform import GraphBuilder, seeded
from trtconform.graph.loading import load_graph

HIDDEN = 12
HEAD = 4
INNER = 40
BLOCK = 4


@dataclass(frozen=True)
class Layer:
    kv_heads: int = 4
    group: int = 1
    attention: str = "spelled"
    """Or ``operator``, or ``operator3d`` on tensors whose heads have no axis."""
    fused: str = ""
    """How Q, K and V are cut from one product: ``Split`` or ``Slice``."""
    linear: str = "MatMul"
    weights: str = "float"
    mask: str = ""
    """The type of the mask for each batch row, head, query and key."""
    causal: bool = False
    cache: bool = False
    gated: bool = False

    @property
    def heads(self):
        return self.kv_heads * self.group

    def inputs(self, batch, length, past=3):
        arrays = {"x": seeded.normal("x", (batch, length, HIDDEN))}
        keys = length + past * self.cache
        if self.cache:
            arrays |= {name: seeded.normal(name, (batch, self.kv_heads, past, HEAD)) for name in ("past_k", "past_v")}
        if self.mask:
            bias = seeded.normal("mask", (batch, self.heads, length, keys))
            arrays["mask"] = bias if self.mask == "float" else (bias > -0.5) | (np.arange(keys) == 0)
        return arrays

    def model(self):
        op = GraphBuilder("layer", 23)
        shape = ["batch", "length", HIDDEN]
        x = op.input("x", shape)
        x = op("Add", x, self._attention(op, op("LayerNormalization", x, np.ones(HIDDEN))))
        normal = op("RMSNormalization", x, np.ones(HIDDEN))
        if self.gated:
            gate, up = self._cut(op, self._linear(op, normal, "gate_up", HIDDEN, 2 * INNER), [INNER, INNER])
            inner = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        else:
            inner = op("Relu", self._linear(op, normal, "up", HIDDEN, INNER))
        op("Add", x, self._linear(op, inner, "down", INNER, HIDDEN), name="y")
        outputs = {"y": shape}
        if self.cache:
            outputs |= dict.fromkeys(("present_k", "present_v"), ("batch", self.kv_heads, "total", HEAD))
        return load_graph(op.model(outputs))

    def _weight(self, op, name, rows, columns):
        values = seeded.normal(name, (rows, columns), rows**-0.5)
        if self.weights == "float":
            return op.constant(values, f"{name}/weight")
        blocks = values.reshape(-1, BLOCK if self.weights == "int4" else rows, columns)
        scale = np.abs(blocks).max(1) / 7
        steps = np.round(blocks / scale[:, None]).reshape(rows, columns).astype(np.int8)
        if self.weights == "int8":
            return op("DequantizeLinear", op.constant(steps, f"{name}/weight"), scale[0], axis=1)
        stored = op.constant(steps.astype(ml_dtypes.int4), f"{name}/weight")
        return op("DequantizeLinear", stored, scale, axis=0, block_size=BLOCK)

    def _linear(self, op, x, name, rows, columns):
        weight = self._weight(op, name, rows, columns)
        bias = seeded.normal(f"{name}/bias", (columns,))
        if self.linear == "MatMul":
            return op("Add", op("MatMul", x, weight, name=name), bias)
        flat = op("Gemm", op("Reshape", x, [-1, rows]), weight, bias, name=name)
        return op("Reshape", flat, op("Concat", op("Shape", x, end=2), [columns], axis=0))

    def _cut(self, op, x, sizes):
        if self.fused == "Slice":
            ends = np.cumsum(sizes)
            return [op("Slice", x, [end - size], [end], [-1]) for size, end in zip(sizes, ends, strict=True)]
        names = [f"{x}/{index}" for index in range(len(sizes))]
        op.nodes.append(helper.make_node("Split", [x, op.constant(sizes)], names, f"{x}/split", axis=2))
        return names

    def _attention(self, op, x):
        counts = [self.heads, self.kv_heads, self.kv_heads]
        widths = [count * HEAD for count in counts]
        if self.fused:
            qkv = self._cut(op, self._linear(op, x, "qkv", HIDDEN, sum(widths)), widths)
        else:
            qkv = [self._linear(op, x, name, HIDDEN, width) for name, width in zip("qkv", widths, strict=True)]
        if self.attention != "operator3d":
            targets = [op("Concat", op("Shape", x, end=2), [count, HEAD], axis=0) for count in counts]
            qkv = [op("Transpose", op("Reshape", *pair), perm=[0, 2, 1, 3]) for pair in zip(qkv, targets, strict=True)]
        mask = self.mask and op.input("mask", ["batch", self.heads, "length", "keys"], self.mask.replace("float", "f"))
        past = [op.input(f"past_{name}", ["batch", self.kv_heads, "past", HEAD]) for name in "kv" if self.cache]
        if self.attention == "spelled":
            result = self._spelled(op, *qkv, mask, past)
        else:
            result = "attended"
            attributes = {"is_causal": int(self.causal)}
            if self.attention == "operator3d":
                attributes |= {"q_num_heads": self.heads, "kv_num_heads": self.kv_heads}
            results = [result, "present_k", "present_v"] if past else [result]
            op.nodes.append(helper.make_node("Attention", [*qkv, mask, *past], results, result, **attributes))
        if self.attention != "operator3d":
            result = op("Reshape", op("Transpose", result, perm=[0, 2, 1, 3]), [0, 0, -1])
        return self._linear(op, result, "out", widths[0], HIDDEN)

    def _spelled(self, op, query, key, value, mask, past):
        def repeated(heads):
            sizes = [op("Shape", heads, end=2), [self.group], op("Shape", heads, start=2)]
            wide = op("Expand", op("Unsqueeze", heads, [2]), op("Concat", *sizes, axis=0))
            return op("Reshape", wide, op("Concat", op("Shape", query, end=2), sizes[2], axis=0))

        if past:
            key = op("Concat", past[0], key, axis=2, name="present_k")
            value = op("Concat", past[1], value, axis=2, name="present_v")
        scores = op("MatMul", query, op("Transpose", repeated(key), perm=[0, 1, 3, 2]))
        if self.causal:
            ones = op("Expand", np.array(True), op("Shape", scores, start=2))
            cached = op("Sub", op("Gather", op("Shape", key), 2), op("Gather", op("Shape", query), 2))
            scores = op("Where", op("Trilu", ones, cached, upper=0), scores, -np.inf)
        if mask:
            scores = op("Add", scores, mask) if self.mask == "float" else op("Where", mask, scores, -np.inf)
        return op("MatMul", op("Softmax", scores), repeated(value))
