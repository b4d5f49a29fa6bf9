"""A small decoder with faults that can be planted in it, and the options that a case of it may have."""

import dataclasses
import functools

import numpy as np
from hypothesis import strategies as st

from trtconform import Case, GraphBuilder, Precision, Sample, Summation, pipeline, seeded
from trtconform.backends.cpu.backend import CpuBackend
from trtconform.execute.executing import execute
from trtconform.prepare.preparing import prepare
from trtconform.processes.world import World
from trtconform.reference.oracle.evaluate import evaluate
from trtconform.runner.fp32_search import in_precision

WIDTH = 64
PROMPTS = [
    Sample(f"prompt{length}", {"input_ids": seeded.integers(f"prompt/{length}", (2, length), WIDTH)})
    for length in (5, 9)
]


@functools.cache
def decoder(gain=1.0, gain_on_a_past=1.0, hidden=True):
    """One attention layer. Its logits are `gain` times too large, or `gain_on_a_past` times once it has a cache."""
    op = GraphBuilder("lm")

    def weight(name, scale):
        return op.constant(seeded.normal(f"planted/{name}", (WIDTH, WIDTH), scale), name)

    tokens = op("Gather", weight("embedding", 1.0), op.input("input_ids", ["batch", "new"], np.int64))
    past_key, past_value = (op.input(f"past.{name}", ["batch", "past", WIDTH]) for name in ("key", "value"))
    query, key, value = (op("MatMul", tokens, weight(f"w{name}", 0.06), name=name) for name in "qkv")
    keys = op("Concat", past_key, key, axis=1, name="present.key")
    values = op("Concat", past_value, value, axis=1, name="present.value")
    scores = op("MatMul", query, op("Transpose", keys, perm=[0, 2, 1]), name="scores")
    past = op("Squeeze", op("Shape", past_key, start=1, end=2))
    rows = op("Add", op("Range", 0, op("Squeeze", op("Shape", tokens, start=1, end=2)), 1), past)
    columns = op("Range", 0, op("Squeeze", op("Shape", keys, start=1, end=2)), 1)
    visible = op("LessOrEqual", columns, op("Unsqueeze", rows, [1]))
    mixed = op("MatMul", op("Softmax", op("Where", visible, scores, -1e4), name="shares"), values, name="mixed")
    state = op("Add", mixed, tokens, name="hidden")
    factor = op("Where", op("Greater", past, 0), gain * gain_on_a_past, gain)
    op("MatMul", op("Mul", state, factor, name="scaled"), weight("head", 0.125), name="logits")
    outputs = {"logits": ["batch", "new", WIDTH]} | dict.fromkeys([keys, values], ("batch", "total", WIDTH))
    return op.model(outputs | ({"hidden": ["batch", "new", WIDTH]} if hidden else {}))


class OwnReference:
    description = "the right decoder"

    def oracle(self, inputs):
        return evaluate(decoder(), inputs).values

    def baseline(self, inputs, precision):
        return None

    def summation(self, inputs):
        return Summation(WIDTH, WIDTH, 4 * WIDTH)


@dataclasses.dataclass(frozen=True)
class Options:
    precision: str
    layers: bool | None
    decode: int
    held_to: str
    lifecycle: bool
    keep_fp32: tuple[str, ...]

    def case(self, model):
        empty = np.zeros((2, 0, WIDTH), np.float32)
        samples = [Sample(own.name, {**own.inputs, "past.key": empty, "past.value": empty}) for own in PROMPTS]
        return Case(
            "lm",
            model,
            PROMPTS if self.decode else samples,
            layers=self.layers,
            decode=self.decode,
            against=decoder() if self.held_to == "source" else None,
            reference=OwnReference() if self.held_to == "reference" else None,
            lifecycle=["rebuild"] if self.lifecycle else False,
            keep_fp32=self.keep_fp32,
        )


def options(**needed):
    """Any combination that has the `needed` values."""
    choices = {
        "precision": ["bf16", "int8", "fp16", "fp32", "fp8", "int4"],
        "layers": [True, None, False],
        "decode": [3, 0],
        "held_to": ["source", "reference", "itself"],
        "lifecycle": [False, True],
        "keep_fp32": [(), ("Softmax",), ("auto",)],
    }
    return st.builds(Options, **{name: st.sampled_from(values) for name, values in (choices | needed).items()})


def prepared_for(case, precision, kernels_by_default=False):
    precision = Precision(precision)
    return prepare(in_precision(case, precision), precision, World(), kernels_by_default=kernels_by_default)


def result_of(case, precision, change=lambda entries: entries):
    """On the cpu backend, whose recording `change` may spoil."""
    prepared = prepared_for(case, precision)
    entries = list(execute(prepared, CpuBackend(), World()))
    return pipeline.judge_recording(prepared, change(entries), "cpu", World())
