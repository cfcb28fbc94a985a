"""Writes an engine's weights."""
