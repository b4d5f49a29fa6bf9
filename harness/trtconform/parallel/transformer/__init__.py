"""Tensor and context parallelism for transformers, found from the graph alone."""
