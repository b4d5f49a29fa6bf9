"""The cpu backend: ONNX Runtime, with every result rounded to its declared type."""
