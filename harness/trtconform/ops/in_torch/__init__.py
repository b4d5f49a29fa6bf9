"""Kernels in torch. Importing them imports torch, so that is left until a tensor is on one of its devices."""
