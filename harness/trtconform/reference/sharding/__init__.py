"""Whether the graphs of several ranks compute what one device does, with no TensorRT and no NCCL."""
