"""Evaluating any graph in float64."""
