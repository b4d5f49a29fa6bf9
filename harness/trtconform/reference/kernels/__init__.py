"""Judging an engine kernel by kernel: each of its tensors from the ones that it had before."""
