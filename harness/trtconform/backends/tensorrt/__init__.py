"""The tensorrt backend: TensorRT or TensorRT-RTX, with torch for memory and streams."""
