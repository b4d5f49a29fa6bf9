"""Holding a run against a baseline."""
