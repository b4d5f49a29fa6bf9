"""A user's own model: its case file, its inputs and its shapes."""
