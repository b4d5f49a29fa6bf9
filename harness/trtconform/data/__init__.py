"""What users bring besides a model: files of arrays, datasets, and the metrics of their task."""
