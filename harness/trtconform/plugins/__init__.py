"""What trtconform knows of a plugin without TensorRT: its name, its fields and its reference function."""
