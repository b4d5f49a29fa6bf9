"""Judging an engine step by step: each of its tensors from the ones that it had before."""
