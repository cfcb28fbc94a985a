"""The ONNX graph: trace it, inject plugins, shard it, and lower it to a program."""
