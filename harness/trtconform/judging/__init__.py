"""Answering the items of a checklist from a recording. Nothing here raises a verdict or changes a result."""
