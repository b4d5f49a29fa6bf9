"""Writes a language model of one attention layer with a KV cache, and a copy that gets its positions wrong."""

import numpy as np
import onnx

from trtconform import GraphBuilder, seeded

WIDTH = 32
VOCABULARY = 64
POSITIONS = 128


def decoder(*, forgets_the_past):
    op = GraphBuilder("lm")

    def weight(name, rows, columns, scale):
        return op.constant(seeded.normal(name, (rows, columns), scale), name)

    def length(tensor):
        return op("Squeeze", op("Shape", tensor, start=1, end=2))

    # trtconform pairs the inputs past.* with the outputs present.* by their names.
    ids = op.input("input_ids", ["batch", "new"], np.int64)
    past_key = op.input("past.key", ["batch", "past", WIDTH])
    past_value = op.input("past.value", ["batch", "past", WIDTH])

    # The planted fault: positions start at 0 in every run. That is right for a prefill, and for nothing after it.
    from_zero = op("Range", 0, length(ids), 1)
    positions = op("Add", from_zero, length(past_key))
    embedded = op("Gather", weight("positions", POSITIONS, WIDTH, 0.5), from_zero if forgets_the_past else positions)
    hidden = op("Add", op("Gather", weight("tokens", VOCABULARY, WIDTH, 1.0), ids), embedded)

    query, key, value = (op("MatMul", hidden, weight(name, WIDTH, WIDTH, 0.1)) for name in ("wq", "wk", "wv"))
    keys = op("Concat", past_key, key, axis=1, name="present.key")
    values = op("Concat", past_value, value, axis=1, name="present.value")
    scores = op("MatMul", query, op("Transpose", keys, perm=[0, 2, 1]))
    visible = op("LessOrEqual", op("Range", 0, length(keys), 1), op("Unsqueeze", positions, [1]))
    attended = op("MatMul", op("Softmax", op("Where", visible, scores, -1e4)), values)
    op("MatMul", op("Add", hidden, attended), weight("head", WIDTH, VOCABULARY, 0.2), name="logits")

    cache = ["batch", "total", WIDTH]
    return op.model({"logits": ["batch", "new", VOCABULARY], keys: cache, values: cache})


onnx.save(decoder(forgets_the_past=False), "lm.onnx")
onnx.save(decoder(forgets_the_past=True), "broken.onnx")
