"""Writes a model repository for Triton Inference Server, and starts a local server on one."""
