"""Expected outputs on disk."""
