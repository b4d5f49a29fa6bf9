"""What is known to go wrong in TensorRT, and recognising it in a failure."""
