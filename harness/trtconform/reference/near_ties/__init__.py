"""Discrete decisions, which may tip where the deciding value is within its error budget."""
