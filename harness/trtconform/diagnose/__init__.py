"""Whose fault a failure is, and the message that says so."""
