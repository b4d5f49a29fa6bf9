"""Generating graphs, and searching them for faults."""
