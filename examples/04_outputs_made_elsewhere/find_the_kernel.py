"""Judges both responses in Python, with their inner tensors, so that the wrong kernel is named."""

import numpy as np

import trtconform

# The expected values and the error budget are computed once, here.
expected = trtconform.Expected("mlp.onnx", {"x": np.load("x.npy")}, "fp16")

for name in ("right", "wrong"):
    verdict = expected.judge({"y": np.load(f"{name}.npy")}, layers=dict(np.load(f"{name}-inner.npz")))
    print(f"{name}.npy: {verdict.result}\n{verdict}\n")
