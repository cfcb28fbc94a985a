"""Normalizes conversations, and parses generated tokens into text, reasoning and tool calls."""
