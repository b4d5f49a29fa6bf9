"""Plumbing that knows nothing of TensorRT."""
