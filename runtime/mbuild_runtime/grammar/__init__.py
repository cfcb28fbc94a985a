"""Structured output: constrains a reply to a schema, a grammar or tool calls, with llguidance.

llguidance can overflow its stack or run for minutes, so it runs only in worker processes, one for
each grammar. The modules here run in the engine's process, and those in `worker/` in the workers.
"""
