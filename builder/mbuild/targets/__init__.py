"""Lowers the plugin graph for one kind of hardware."""
