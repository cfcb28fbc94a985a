"""The GPU targets: one executor, whose forward pass is the cubins or a TensorRT plan."""
