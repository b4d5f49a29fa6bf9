"""The contract check: a plugin is taken through TensorRT's life cycle, in a process of its own."""
