"""The model that Triton Inference Server's Python backend loads."""
