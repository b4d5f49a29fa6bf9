"""Reading, retyping and sharding ONNX graphs."""
