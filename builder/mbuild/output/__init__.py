"""Writes an engine folder: its weights, and its atomic replacement."""
