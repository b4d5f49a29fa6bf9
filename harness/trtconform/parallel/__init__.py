"""Collectives, sharders, and the graphs of several ranks."""
