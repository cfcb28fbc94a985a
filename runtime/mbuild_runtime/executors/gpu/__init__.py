"""The GPU executor, which runs its forward pass from cubins or from a TensorRT plan."""
