"""Discrete decisions, which may fall either way where the deciding value is within its error budget."""
