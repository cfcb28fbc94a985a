"""Translates JSON Schema into Lark rules for llguidance.

llguidance has a translator of its own, but it fixes the order of an object's keys, and it rounds
numbers and their bounds to doubles.
"""
