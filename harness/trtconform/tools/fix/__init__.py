"""``trtconform fix``: from a model that TensorRT gets wrong to one that it gets right."""
