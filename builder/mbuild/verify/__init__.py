"""Checks an engine against a reference that runs the source checkpoint."""
