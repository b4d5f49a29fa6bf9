"""Task metrics. Each compares an engine with its float model on the same samples."""
