"""Holds a reply to a schema, a grammar or its tools. llguidance computes the masks."""
