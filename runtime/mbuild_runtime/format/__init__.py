"""The engine-folder format, which docs/engine-format.md describes."""
