"""Structured output: constrains a reply to a schema, a grammar or tool calls, with llguidance."""
