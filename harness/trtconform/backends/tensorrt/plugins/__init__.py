"""TensorRT's plugins: registering them, and driving one from outside an engine."""
