"""Reads either checkpoint layout into one spec and a lazy stream of canonical weights."""
