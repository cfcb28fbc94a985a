"""Rewrites the standard graph into plugin nodes."""
